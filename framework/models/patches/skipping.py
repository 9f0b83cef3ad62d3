"""Leaves out one part of a stock model's forward pass for a single call, so that a head can do that part itself."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor, nn

from framework.core import BaseModel
from framework.models.patches.replace import replacing


def input_of_output_layer(model: nn.Module, inputs: Mapping[str, Tensor], layer: nn.Module, vocabulary: int) -> Tensor:
    """Run `model` with its output `layer` switched off, and return that layer's input: (batch, tokens, width)."""
    captured = []

    def capture(hidden: Tensor) -> Tensor:
        captured.append(hidden)
        return hidden.new_empty(len(hidden), 0, vocabulary)

    with replacing(layer, "forward", capture):
        model(**inputs, use_cache=False)
    return captured.pop()


@contextmanager
def without_pooler(encoder: BaseModel) -> Iterator[None]:
    """Inside the block, an encoder such as BERT has no pooler, which would take a token tree for one text."""
    pooler = getattr(encoder, "pooler", None)
    if pooler is None:
        yield
        return
    encoder.pooler = None
    try:
        yield
    finally:
        encoder.pooler = pooler


def returning(module: nn.Module, output: object) -> AbstractContextManager[None]:
    """Inside the block, `module` computes nothing and returns `output`."""
    return replacing(module, "forward", lambda *arguments, **options: output)
