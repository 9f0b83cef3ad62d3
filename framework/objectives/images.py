"""Prepares a run's models for the images of its rows, and refuses the settings under which those would go unseen."""

from framework.config import RunConfig
from framework.core import ConfigError
from framework.data import RowFlag, RunData
from framework.models import ModelSource
from framework.models.vision.encoding import Seeing
from framework.parallel.section import strategy_traits

_BYTES_PER_GB = 10**9


def settle_images(cfg: RunConfig, source: ModelSource, data: RunData) -> None:
    """Have the trained model loaded to see images, if any row has one."""
    if source.train_towers != "none" and data.train.examples and not data.train.examples.having(RowFlag.IMAGES).any():
        raise ConfigError("model.train_towers: no training row has an image, so they would learn nothing. Remove it.")
    if data.image_processor is None:
        if cfg.preprocessor.image and data.rows.examples:
            raise ConfigError(
                "preprocessor.image: no row has an image. Remove this key, or name the column that has them in "
                "dataset.columns.images."
            )
        return
    if not strategy_traits(cfg).supports_images:
        raise ConfigError(
            "parallel.type: Megatron cannot train rows with images. Use FullyShardedDataParallel or DeepSpeed."
        )
    if cfg.train.rollout is not None and cfg.train.rollout.engine != "local":
        raise ConfigError("train.rollout.engine: vLLM is not given the rows' images. Remove this key.")
    source.seeing = Seeing(data.image_processor, int(cfg.preprocessor.image_cache_gb * _BYTES_PER_GB))


def settle_images_of_second(cfg: RunConfig, source: ModelSource, data: RunData) -> None:
    """Have a reference or a teacher see the images through its own processor, which must give the same tokens."""
    own = data.image_processor
    if own is None:
        return
    has_same_past = {**source.earlier_image_options(), **cfg.preprocessor.image} == data.image_options
    processor = source.image_processor(data.tokenizer, cfg.preprocessor.image if has_same_past else data.image_options)
    if processor is None:
        raise ConfigError(f"{source.key}.name_or_path: the rows have images, which it cannot see. Use one that can.")
    if processor.settings == own.settings and processor.token == own.token:
        processor = own
    examples = (one.examples for one in data.sets)
    first = next(rows.first(rows.having(RowFlag.IMAGES)) for rows in examples if rows.having(RowFlag.IMAGES).any())
    for image in (*own.probe_images, *first.images):
        if processor.placed(image.picture).form.tokens != image.form.tokens or processor.token != own.token:
            raise ConfigError(
                f"{source.key}.name_or_path: its processor gives an image other tokens than the model's does. Use a "
                "model of the same family, or make their settings agree with preprocessor.image."
            )
    source.seeing = Seeing(processor, int(cfg.preprocessor.image_cache_gb * _BYTES_PER_GB))
