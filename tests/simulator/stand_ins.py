"""What runs in place of the code that is compiled for a GPU: Inductor's graphs, flex attention and Triton kernels.

Each gives real values. A compiled function is still traced by Dynamo and split by AOTAutograd, and its graphs then run
one operation at a time. `real_compiler` hands them to Inductor instead.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import torch

from tests.simulator import flex_stand_in, triton_stand_ins
from tests.simulator.cards import Card, current_card
from tests.simulator.import_hooks import after_import

_uses_real_compiler = False


@contextmanager
def real_compiler() -> Iterator[None]:
    """Inside the block, let `torch.compile` reach Inductor, for flex attention too. Triton kernels stay emulated."""
    global _uses_real_compiler
    before = _uses_real_compiler
    _uses_real_compiler = True
    try:
        yield
    finally:
        _uses_real_compiler = before


def install(card: Card) -> None:
    """Arrange for the stand-ins."""
    after_import("torch._inductor.compile_fx", _replace_inductor)
    after_import("framework.doctor.kernels", _shrink_timed_calls)
    if card.kind == "cuda":
        after_import("framework.ops.attention_flex", _replace_compiled_flex)
        after_import("framework.ops.head_kernels", triton_stand_ins.replace_head_kernels)
        # Without its CUDA kernels, bitsandbytes uses those that it has in plain torch.
        sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("bitsandbytes.backends.cuda.ops")


def _shrink_timed_calls(module: ModuleType) -> None:
    """The doctor times kernels at sizes that take a CPU many minutes. Its comparisons keep their own sizes."""
    module.TIMED_LENGTH = 64
    module.TIMED_HEAD = 64, 64, 4096


def _replace_inductor(module: ModuleType) -> None:
    inductor = module.compile_fx

    @functools.wraps(inductor)
    def compile_fx(graph, inputs, *arguments, **options):
        kinds = {value.device.type for value in inputs if isinstance(value, torch.Tensor)}
        if _uses_real_compiler or current_card().kind not in kinds:
            return inductor(graph, inputs, *arguments, **options)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module.compile_fx = compile_fx


def _replace_compiled_flex(module: ModuleType) -> None:
    """Tracing flex attention takes seconds for each shape and option, so the function around it is not traced."""
    compiled = module._compiled

    def attend(*arguments):
        with mock.patch.object(module.flex, "flex_attention", flex_stand_in.flex_attention):
            return module._attend(*arguments)

    module._compiled = lambda: compiled() if _uses_real_compiler else attend
