"""Checks a model's quantization, before any weights are loaded."""

from importlib.util import find_spec
from typing import Any

from framework.core.console import warn
from framework.core.errors import ConfigError, install_advice
from framework.models.manifest import read_manifest
from framework.models.quantization.checkpoints import check_saved_format
from framework.models.quantization.targets import quantizable_experts, quantizable_linears


def check_quantization(source: Any) -> None:
    """Raise a ConfigError if a `ModelSource` cannot be loaded from its files' format, or quantized as it asks."""
    if source.loaded is None:
        with source.files.loading():
            check_saved_format(source.config)
    if source.quantization is None:
        return
    key = f"{source.key}.quantization"
    if source.loaded is not None:
        raise ConfigError(f"{key}: a model that was passed as an object is never rounded. Pass its folder or hub id.")
    if source.key == "model" and source.lora is None and source.files.adapter is None:
        raise ConfigError(f"{key}: quantized weights cannot be trained. Add model.lora={{}}, or remove this key.")
    trained = read_manifest(source.files.own_file).get("quantization") if source.files.adapter is not None else None
    if trained not in (None, source.quantization):
        warn(
            f"{key}: the adapter was trained on {trained}, and now gets {source.quantization}."
            " Remove this key to keep its format."
        )
    if find_spec("bitsandbytes") is None:
        raise ConfigError(f"{key}: {source.quantization} needs an extra. {install_advice('quantization')}")
    if not (quantizable_linears(source.meta_model) or quantizable_experts(source.meta_model)):
        raise ConfigError(f"{key}: this model marks no layers with plain matrices to quantize. Remove this key.")
