"""Loads a checkpoint that was saved quantized as a plain model, with its weights dequantized in host memory."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from framework.core import BaseModel, ModelConfig, UserError, first_line, install_advice
from framework.models.patches.hub_kernels import import_bitsandbytes
from framework.models.quantization.formats import QuantizedTensor
from framework.models.quantization.marks import DEQUANTIZED_FROM

_USE_UNQUANTIZED = "Use its unquantized weights, with model.quantization if memory is short."


def saved_settings(config: ModelConfig) -> dict[str, Any] | None:
    """Return the `quantization_config` of a transformers config, or None if its weights are not quantized."""
    outer = getattr(config, "quantization_config", None)
    return outer or getattr(config.get_text_config(), "quantization_config", None) or None


def bitsandbytes_kind(config: ModelConfig) -> str | None:
    """Return `nf4`, `fp4` or `int8` if the weights are in that format of bitsandbytes."""
    settings = saved_settings(config) or {}
    if settings.get("load_in_8bit"):
        return "int8"
    return settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else None


def check_saved_format(config: ModelConfig) -> None:
    """Raise a UserError if the weights are quantized in a way that cannot be undone."""
    if (settings := saved_settings(config)) is None:
        return
    if bitsandbytes_kind(config):
        if find_spec("bitsandbytes") is None:
            raise UserError(f"it is in bitsandbytes' format, which needs an extra. {install_advice('quantization')}")
        import_bitsandbytes()
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    method = settings.get("quant_method")
    settings_class = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    if settings_class is None or "dequantize" not in inspect.signature(settings_class).parameters:
        raise UserError(f"it is quantized with {method}, which transformers cannot dequantize. {_USE_UNQUANTIZED}")


def load_dequantized(
    load: Callable[..., tuple[BaseModel, dict[str, Any]]],
    config: ModelConfig,
    dtype: torch.dtype,
    build: Callable[[], nn.Module],
) -> tuple[BaseModel, dict[str, Any]]:
    """Return a plain model on the CPU, and transformers' report of loading it.

    Args:
        load: `from_pretrained`, with the arguments that it takes for any model.
        config: The model's config, with its `quantization_config`.
        dtype: The dtype of the model before it was quantized.
        build: Builds the unquantized model from its config alone.
    """
    is_bitsandbytes = bitsandbytes_kind(config) is not None
    config = copy.deepcopy(config)
    settings = saved_settings(config) or {}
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
        with suppress(AttributeError):
            del holder.quantization_config
    expected = {name: parameter.shape for name, parameter in plain.named_parameters(remove_duplicate=False)}
    for name, parameter in model.named_parameters():
        if expected.get(name) != parameter.shape or parameter.element_size() == 1:
            raise UserError(f"transformers leaves {name} quantized. {_USE_UNQUANTIZED}")
    return model.requires_grad_(), report


def _replace_bitsandbytes_modules(model: BaseModel, plain: nn.Module, dtype: torch.dtype) -> None:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    plain_modules = dict(plain.named_modules())
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear4bit | Linear8bitLt) and name in plain_modules:
            stored = _stored_tensor(name, module.weight)
            replacement = copy.deepcopy(plain_modules[name])
            weight = stored.dequantized(dtype)
            replacement.weight = nn.Parameter(weight if isinstance(replacement, nn.Linear) else weight.t().contiguous())
            replacement.bias = module.bias
            DEQUANTIZED_FROM.set(replacement.weight, stored)
            model.set_submodule(name, replacement.train(module.training))
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False  # peft would choose bitsandbytes' layers by these.


def _stored_tensor(name: str, weight: nn.Parameter) -> QuantizedTensor:
    from bitsandbytes.functional import dequantize_blockwise

    if (row_scales := getattr(weight, "SCB", None)) is not None:
        return QuantizedTensor.of(weight.data, row_scales, "int8", weight.shape[1], weight.shape)
    if (state := getattr(weight, "quant_state", None)) is None:
        raise UserError(f"its config says that {name} is quantized, and its files have no scales. {_USE_UNQUANTIZED}")
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    return QuantizedTensor.of(weight.data, scales, state.quant_type, state.blocksize, state.shape)
