"""Builds a run's DeepSpeed config: the user's JSON, without the settings that the run's config decides."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework.config import Config, RunConfig
from framework.core import ConfigError, UserError
from framework.core.files import read_json_file
from framework.core.runtime import distributed

# These are dropped, since the run's config decides the same things.
_OVERRULED = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("gradient_clipping", "optimizer", "scheduler"),
    *("fp16", "bf16", "bfloat16", "amp", "torch_autocast"),
)
# DeepSpeed's Adam decouples the weight decay by default.
_OPTIMIZER_NAMES = {"adam": "adamw", "fusedadam": "adamw"}
_OTHER_PARALLELISM = ("tensor_parallel", "pipeline", "expert_parallel", "sequence_parallel_size")
_FIXED_SETTINGS = {
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    "train_micro_batch_size_per_gpu": 1,
}
_DEFAULT_STAGE = 2


def zero_config(stage: int | None, config: str | dict[str, Any] | None) -> dict[str, Any]:
    """Return DeepSpeed's settings.

    Args:
        stage: The ZeRO stage, if `parallel.stage` gives one.
        config: The path of a DeepSpeed JSON file, or its content.
    """
    settings = {key: value for key, value in _without_auto(_read(config)).items() if key not in _OVERRULED}
    for key in _OTHER_PARALLELISM:
        if key in settings:
            raise ConfigError(f"parallel.config: only ZeRO is taken from DeepSpeed. Remove {key}, or use Megatron.")
    zero = settings.setdefault("zero_optimization", {})
    zero.setdefault("stage", stage or _DEFAULT_STAGE)
    if stage is not None and zero["stage"] != stage:
        raise ConfigError(
            f"parallel.stage: it is {stage}, and parallel.config has {zero['stage']}. Keep one of the two."
        )
    if zero["stage"] not in (1, 2, 3):
        raise ConfigError(f"parallel.config: ZeRO's stage is {zero['stage']!r}. Use 1, 2 or 3, or else DDP.")
    return settings | _FIXED_SETTINGS


def disagreements(config: str | dict[str, Any] | None, cfg: RunConfig) -> Iterator[str]:
    """Yield a message for each value in a DeepSpeed config that would train otherwise than the run's config does."""
    given = Config(_without_auto(_read(config)))
    optimizer = cfg.train.optimizer
    clip = optimizer.options.grad_clip
    rows = cfg.train.dataloader.global_batch_size
    # Each of DeepSpeed's keys, with the run's key for the same thing and its value.
    counterparts: dict[str, tuple[str, object]] = {
        "train_batch_size": ("train.dataloader.global_batch_size", rows),
        "gradient_clipping": ("train.optimizer.options.grad_clip.max_norm", (clip and clip.max_norm) or 0),
        **{
            f"optimizer.params.{name}": (f"train.optimizer.{name}", cfg.safe_get(f"train.optimizer.{name}"))
            for name in ("lr", "betas", "eps", "weight_decay", "momentum")
        },
    }
    for key, (own_key, own) in counterparts.items():
        if (value := given.safe_get(key)) not in (None, own):
            yield f'its {key} is {value}, but {own_key} decides that. Set that key to it, or write "auto" here.'

    factors = given.safe_get("train_micro_batch_size_per_gpu"), given.safe_get("gradient_accumulation_steps")
    if all(isinstance(factor, int) for factor in factors):
        implied = math.prod(factors) * distributed.world_size()
        if implied != rows:
            yield (
                f"its micro-batch and accumulation make {implied} rows a step, but the run has {rows}. Set "
                f'train.dataloader.global_batch_size={implied}, or write "auto" for them.'
            )
    name = str(given.safe_get("optimizer.type", optimizer["type"])).lower()
    if optimizer["type"].lower() not in (name, _OPTIMIZER_NAMES.get(name)):
        yield f"its optimizer is not the run's {optimizer['type']}. Set train.optimizer.type, or remove it here."
    if given.safe_get("scheduler.params"):
        yield "its scheduler would not be used. Move its values to train.lr_scheduler, and remove it here."
    for precision in ("fp16", "bf16"):
        if given.safe_get(f"{precision}.enabled") and cfg.train.precision not in ("auto", precision):
            yield f'it enables {precision}, but train.precision is {cfg.train.precision}. Write "auto" here.'


def _read(config: str | dict[str, Any] | None) -> dict[str, Any]:
    try:
        given = read_json_file(Path(config).expanduser()) if isinstance(config, str) else config or {}
    except UserError as error:
        raise ConfigError(f"parallel.config: {error}") from None
    if not isinstance(given, dict) or not isinstance(given.get("zero_optimization", {}), dict):
        raise ConfigError('parallel.config: expected an object such as {"zero_optimization": {"stage": 2}}.')
    return given


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Drop each "auto", which transformers' users write for what their trainer fills in, so that defaults apply."""
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
