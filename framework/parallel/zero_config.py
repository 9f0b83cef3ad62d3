"""Builds a run's DeepSpeed config: the user's JSON, without the settings that the run's config decides."""

from pathlib import Path
from typing import Any

from framework.core import ConfigError, UserError
from framework.core.files import read_json_file

# Each DeepSpeed key that is dropped, and the key of the run's config that decides the same thing.
_OVERRULED_BY = {
    "train_batch_size": "train.dataloader.global_batch_size",
    "train_micro_batch_size_per_gpu": "train.dataloader.max_tokens",
    "gradient_accumulation_steps": "train.dataloader.global_batch_size",
    "gradient_clipping": "train.optimizer.options.grad_clip",
    "optimizer": "train.optimizer",
    "scheduler": "train.lr_scheduler",
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast"), "train.precision"),
}
_OTHER_PARALLELISM = ("tensor_parallel", "pipeline", "expert_parallel", "sequence_parallel_size")
_FIXED_SETTINGS = {
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    "train_micro_batch_size_per_gpu": 1,
}
_DEFAULT_STAGE = 2


def zero_config(stage: int | None, config: str | dict[str, Any] | None) -> tuple[dict[str, Any], list[str]]:
    """Return DeepSpeed's settings, and a warning for each of the user's settings that is overruled.

    Args:
        stage: The ZeRO stage, if `parallel.stage` gives one.
        config: The path of a DeepSpeed JSON file, or its content.
    """
    settings = _without_auto(_read(config))
    notes = []
    for key, config_key in _OVERRULED_BY.items():
        if _is_in_use(settings.pop(key, None)):
            notes.append(f"parallel.config: its {key} is not used. {config_key} decides that.")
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
    return settings | _FIXED_SETTINGS, notes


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


def _is_in_use(setting: object) -> bool:
    if isinstance(setting, dict):
        return bool(setting.get("enabled", setting.get("type")))
    return setting is not None
