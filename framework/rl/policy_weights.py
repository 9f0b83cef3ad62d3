"""The present weights of the trained model as its published files would hold them, made a layer at a time."""

import copy
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from framework.checkpoint.state import TrainingState, named_tensors
from framework.core import Tokenizer
from framework.core.runtime.device import DTYPES
from framework.engine import Engine
from framework.models import base_model_of
from framework.models.lora import meta_copy, plain_name
from framework.models.patches.quantized import QuantizedMatrix
from framework.models.quantization.formats import dequantize
from framework.models.saving.older_readers import save_tokenizer
from framework.models.saving.published import save_processor
from framework.ops.rounding import round_keeping_updates
from framework.parallel.sharded import ShardedStrategy

NamedTensor = tuple[str, Tensor]
_LAYER = re.compile(r".*?\.\d+\.")


class PolicyWeights:
    """Iterates over each tensor: unsharded, dequantized, with any adapter merged, and rounded without bias.

    All ranks iterate together and to the end, and each gets every tensor on its own device. No rank holds more than a
    layer of them. A tensor may be the trained one itself, so it must not be changed or kept.

    Args:
        engine: The engine, whose model is loaded.
        dtype: The dtype of the parameters that are yielded.
    """

    def __init__(self, engine: Engine, dtype: torch.dtype) -> None:
        self.engine = engine
        self.dtype = dtype
        strategy = engine.strategy
        model = engine.setup.model
        self._outline = meta_copy(strategy.meta_model if isinstance(strategy, ShardedStrategy) else model)
        self._quantized: dict[str, tuple[str, QuantizedMatrix]] = {}
        for path, module in model.named_modules():
            if isinstance(module, QuantizedMatrix):
                self._note_quantized(path, module)
        self._names = {tensor: name for name, tensor in named_tensors(self._outline).items()}
        self._base = base_model_of(self._outline)
        embeddings = self._base.get_input_embeddings()
        head = self._base.get_output_embeddings()
        # Merging one layer's adapter must not change the other layer.
        has_adapter = hasattr(embeddings, "base_layer") or hasattr(head, "base_layer")
        is_tied = not has_adapter and embeddings.weight is head.weight
        self._tied_name = None
        if is_tied:
            self._tied_name = next(f"{path}.weight" for path, one in self._base.named_modules() if one is head)

    def describe(self, tokenizer: Tokenizer, folder: Path) -> None:
        """Write all files of the model that the tensors make up, apart from its weights."""
        config = copy.deepcopy(self._base.config)
        config.architectures = [type(self._base).__name__]
        for part in (config, config.get_text_config()):
            part.tie_word_embeddings = self._tied_name is not None
            if hasattr(part, "quantization_config"):
                del part.quantization_config
        config.save_pretrained(folder)
        save_tokenizer(tokenizer, folder)
        save_processor(self._base, tokenizer, [folder])

    def _note_quantized(self, path: str, matrix: QuantizedMatrix) -> None:
        """Give the outline the plain module, into which peft can merge, and note where its matrix is held."""
        owner, _, child = path.rpartition(".")
        parameter = "weight" if child == "quantized" else child.removeprefix("quantized_")
        self._quantized[f"{owner}.{parameter}"] = f"{path}.packed", matrix
        plain = self.engine.setup.source.meta_model.get_submodule(plain_name(owner))
        self._outline.set_submodule(owner, meta_copy(plain).requires_grad_(False))

    @torch.no_grad()
    def __iter__(self) -> Iterator[NamedTensor]:
        from transformers.core_model_loading import revert_weight_conversion

        self.engine.dither.repair()
        state = self.engine.strategy.state(self.engine.setup.model)
        tensors = (named for named in self._tensors(self._base, "", state) if named[0] != self._tied_name)
        # The files may split or join a layer's tensors, as they do those of fused experts.
        for _, of_layer in itertools.groupby(tensors, lambda named: _layer_of(named[0])):
            yield from revert_weight_conversion(self._base, dict(of_layer)).items()

    def _tensors(self, module: nn.Module, prefix: str, state: TrainingState) -> Iterator[NamedTensor]:
        """Yield the tensors in one of the outline's modules, under the names of a model without an adapter."""
        if hasattr(module, "base_layer") or hasattr(module, "original_module"):
            for name, tensor in self._merged(module, state).state_dict(prefix=prefix, keep_vars=True).items():
                yield name, self._rounded(name, tensor) if isinstance(tensor, nn.Parameter) else tensor
            return
        for name, tensor in module.state_dict(keep_vars=True).items():
            if "." in name:
                continue
            value = self._read(tensor, state)
            if isinstance(tensor, nn.Parameter):
                value = self._rounded(prefix + name, value)
            yield prefix + name, value
        for name, child in module.named_children():
            yield from self._tensors(child, f"{prefix}{name}.", state)

    def _merged(self, adapted: nn.Module, state: TrainingState) -> nn.Module:
        """Return the plain module that a copy of one of peft's becomes when it is merged, in fp32."""
        values: dict[int, object] = {id(buffer): self._read(buffer, state) for buffer in adapted.buffers()}
        for parameter in adapted.parameters():
            values[id(parameter)] = nn.Parameter(self._read(parameter, state).to(torch.float32, copy=True))
        layer: Any = copy.deepcopy(adapted, values)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        layer.merge()
        return layer.get_base_layer()

    def _read(self, outlined: Tensor, state: TrainingState) -> Tensor:
        """Return the whole value of one of the outline's tensors, as the passes compute with it."""
        name = self._names[outlined]
        if name in self._quantized:
            packed, matrix = self._quantized[name]
            value = dequantize(state.read(packed), *matrix.layout, torch.float32, None)
            is_transposed = not isinstance(self._outline.get_submodule(name.rpartition(".")[0]), nn.Linear)
            return value.t() if is_transposed and value.ndim == 2 else value
        value = state.read(name).to(self.engine.runtime.device)
        rounding = self.engine.loaded.rounding
        if rounding.dither is not None and name in rounding.names:
            return round_keeping_updates(value, DTYPES[rounding.dither], plain_name(name))
        return value

    def _rounded(self, name: str, parameter: Tensor) -> Tensor:
        if not parameter.is_floating_point():
            return parameter.detach()
        return round_keeping_updates(parameter, self.dtype, name)


def _layer_of(name: str) -> str:
    """Return the prefix of the layer that holds this tensor, or its own name if it is in none."""
    match = _LAYER.match(name)
    return match[0] if match else name
