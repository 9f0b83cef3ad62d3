"""Builds the parts of a run for sampling alone, apart from the config's work folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from framework.config import Config
from framework.config.plugins import import_plugins
from framework.config.schema import Train
from framework.core import ConfigError, UserError, say
from framework.core.partial_output import PartialOutput
from framework.objectives.grpo import GrpoObjective
from framework.run.identity import nested_values
from framework.run.overwriting import paths_read
from framework.trainers import TRAINERS, EpochBasedTrainer, build_trainer

_READING_KEYS = "model", "dataset", "preprocessor", "plugins", "train.rewards", "train.rollout", "train.resume_from"


def build_quiet_trainer(cfg: Config, output: Path, first_day: str | None) -> EpochBasedTrainer:
    """Return the config's trainer, which will never train, and whose work folder does not exist.

    Args:
        cfg: The config, which is changed.
        output: The file that the command writes.
        first_day: The date that templates were given for a partial output, if there is one.
    """
    import_plugins(cfg.get("plugins") or [])
    name = cfg.safe_get("train.type", Train.type)
    if not issubclass(TRAINERS.require(name, key="train.type").objective_class, GrpoObjective):
        raise ConfigError(
            f"train.type: {name} has no rewards to sample with. Use a config of grpo-trainer, or `espalier infer` to "
            "answer rows without scoring them."
        )
    # Nothing can lie inside a file. The reference model serves only the loss.
    cfg.merge_from_dict({"train.work_dir": str(output / "unused"), "train.loss": None, "ref_model": None})
    if cfg.safe_get("train.rollout.engine.type") == "vllm":
        say("sampling in these processes, as validation does, and not with vLLM, so that a server keeps its weights")
        cfg.train.rollout.engine = "local"
    if first_day and cfg.safe_get("preprocessor.date", "auto") == "auto":
        cfg.merge_from_dict({"preprocessor.date": first_day})
    return build_trainer(default_args={"cfg_file": cfg})


def require_no_input(output: PartialOutput, cfg: Config, files: Sequence[Path | None]) -> None:
    """Refuse to write over one of the `files`, or over any that the config reads, under whatever name."""
    existing = [path for path in (output.path, output.lines) if path.exists()]
    for read in filter(Path.exists, _inputs(cfg, files) if existing else ()):
        for path in existing:
            if path.samefile(read) or (path == output.path and output.may_overwrite and path.parent.samefile(read)):
                raise UserError(f"--output: '{path}' is among the files that this command reads. Name another.")


def _inputs(cfg: Config, files: Sequence[Path | None]) -> Iterator[Path]:
    yield from filter(None, files)
    for key in _READING_KEYS:
        for value in nested_values(cfg.safe_get(key)):
            if isinstance(value, str):
                yield from paths_read(value)
