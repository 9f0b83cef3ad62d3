"""Loads a checkpoint that was saved quantized as a plain model, with its weights dequantized in host memory."""

import copy
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from framework.core.errors import UserError, first_line, install_advice
from framework.models.quantization.marks import remember_stored

_USE_UNQUANTIZED = "Use its unquantized weights, with model.quantization if memory is short."


def saved_settings(config: Any) -> dict[str, Any] | None:
    """Return the `quantization_config` of a transformers config, or None if its weights are not quantized."""
    holders = config, config.get_text_config()
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)


def bitsandbytes_kind(config: Any) -> str | None:
    """Return `nf4`, `fp4` or `int8` if the weights are in that format of bitsandbytes."""
    settings = saved_settings(config) or {}
    if settings.get("load_in_8bit"):
        return "int8"
    return settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else None


def check_saved_format(config: Any) -> None:
    """Raise a UserError if the weights are quantized in a way that cannot be undone."""
    if (settings := saved_settings(config)) is None:
        return
    if bitsandbytes_kind(config):
        if find_spec("bitsandbytes") is None:
            raise UserError(f"it is in bitsandbytes' format, which needs an extra. {install_advice('quantization')}")
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    method = settings.get("quant_method")
    settings_class = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    if settings_class is None or "dequantize" not in inspect.signature(settings_class).parameters:
        raise UserError(f"it is quantized with {method}, which transformers cannot dequantize. {_USE_UNQUANTIZED}")


def load_dequantized(
    load: Callable[..., Any], config: Any, dtype: torch.dtype, build: Callable[[], nn.Module]
) -> tuple[Any, Any]:
    """Return a plain model on the CPU, and transformers' report of loading it.

    Args:
        load: `from_pretrained`, with the arguments that it takes for any model.
        config: The model's config, with its `quantization_config`.
        dtype: The dtype of the model before it was quantized.
        build: Builds the unquantized model from its config alone.
    """
    config, is_bitsandbytes = copy.deepcopy(config), bitsandbytes_kind(config) is not None
    settings = saved_settings(config)
    assert settings is not None
    config.quantization_config = settings if is_bitsandbytes else {**settings, "dequantize": True}
    try:
        model, report = load(config=config, dtype=dtype, device_map={"": "cpu"})
    except RuntimeError as error:  # For instance if experts that are fused today were quantized one by one.
        raise UserError(
            f"transformers fails on its quantized weights ({first_line(error)}) {_USE_UNQUANTIZED}"
        ) from None
    with torch.device("meta"):
        plain = build()
    if is_bitsandbytes:
        _replace_bitsandbytes_modules(model, plain, dtype)
    for holder in (model.config, model.config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    expected = {name: parameter.shape for name, parameter in plain.named_parameters(remove_duplicate=False)}
    for name, parameter in model.named_parameters():
        if expected.get(name) != parameter.shape or parameter.element_size() == 1:
            raise UserError(f"transformers leaves {name} quantized. {_USE_UNQUANTIZED}")
    return model.requires_grad_(), report


def _replace_bitsandbytes_modules(model: Any, plain: nn.Module, dtype: torch.dtype) -> None:
    """Put the modules of `plain` in their place, with weights that remember their codes and scales."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    plain_modules = dict(plain.named_modules())
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear4bit | Linear8bitLt) and name in plain_modules:
            packed, replacement = _packed(name, module), copy.deepcopy(plain_modules[name])
            weight = packed.dequantized(dtype)
            replacement.weight = nn.Parameter(weight if isinstance(replacement, nn.Linear) else weight.t().contiguous())
            replacement.bias = module.bias
            remember_stored(replacement.weight, packed)
            model.set_submodule(name, replacement.train(module.training))
    model.hf_quantizer.remove_quantization_config(model)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # peft would choose bitsandbytes' layers by these.
        vars(model).pop(flag, None)


def _packed(name: str, module: Any) -> Any:
    from bitsandbytes.functional import dequantize_blockwise

    from framework.models.quantization.formats import Packed

    weight = module.weight
    if (row_scales := getattr(weight, "SCB", None)) is not None:
        return Packed.of(weight.data, row_scales, "int8", weight.shape[1], weight.shape)
    if (state := getattr(weight, "quant_state", None)) is None:
        raise UserError(f"its config says that {name} is quantized, and its files have no scales. {_USE_UNQUANTIZED}")
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    return Packed.of(weight.data, scales, state.quant_type, state.blocksize, state.shape)
