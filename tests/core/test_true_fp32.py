"""The start-up checks pass while TF32 is on, and leave it as the user set it."""

import contextlib
from operator import attrgetter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from framework.core.runtime.device import pick_runtime
from framework.core.runtime.true_fp32 import true_fp32
from framework.generation.generator import Generator
from framework.generation.tree_decoder import TreeDecoder
from framework.models.forward.probe import pack_language_model
from framework.ops.attention import AttentionFeatures, check_kernel
from framework.ops.attention_plain import blockwise_attention
from framework.ops.kernel_choice import KernelChoice, first_that_passes
from tests.support import tiny

CPU = torch.device("cpu")
LEVELS = "", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.", "mkldnn.matmul.", "mkldnn.conv."
WAYS = {
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "matmul": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "everything": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for level in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        level.fp32_precision = "none"


def settings():
    """Every switch. One whose reading raises, because torch's two interfaces disagree, is left out."""
    found = {}
    for name in [*(f"{level}fp32_precision" for level in LEVELS), "cuda.matmul.allow_tf32", "cudnn.allow_tf32"]:
        with contextlib.suppress(RuntimeError):
            found[name] = attrgetter(name)(torch.backends)
    with contextlib.suppress(RuntimeError):
        found["matmul_precision"] = torch.get_float32_matmul_precision()
    return found


class EmulatedTf32(TorchDispatchMode):
    """While CUDA's switch is on, gives each product an error of TF32's size. On a GPU it varies with the shapes."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        is_product = operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm)
        if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return result * (1 + 2**-10 * torch.randn_like(result))
        return result


@pytest.mark.parametrize("way", [*WAYS, None])
def test_every_switch_is_off_inside_and_as_before_afterwards(way):
    WAYS.get(way, dict)()
    before, inside = settings(), {}
    with contextlib.suppress(KeyError), true_fp32():
        inside = settings()
        raise KeyError
    assert {inside[f"{level}fp32_precision"] for level in LEVELS} == {"ieee"}
    assert (inside["cuda.matmul.allow_tf32"], inside["matmul_precision"]) == (False, "highest")
    assert settings() == before


@pytest.mark.parametrize("way", ["everything", None])
def test_a_switch_that_followed_its_parent_still_does(way):
    WAYS.get(way, dict)()
    with true_fp32():
        pass
    for precision in ("ieee", "tf32"):
        torch.backends.fp32_precision = precision
        assert torch.backends.cuda.matmul.fp32_precision == precision


@pytest.mark.parametrize("way", ["allow_tf32", "matmul"])
def test_tf32_turns_off_neither_the_tree_nor_a_kernel(way):
    def check(kernel):
        check_kernel(kernel, CPU, torch.float32, AttentionFeatures(8, 8, softcap=True))

    WAYS[way]()
    fast, plain = KernelChoice("fast", "", blockwise_attention), KernelChoice("plain", "", None)
    with EmulatedTf32():
        with pytest.raises(ValueError, match="differs"):
            check(blockwise_attention)
        assert first_that_passes([fast], plain, check, CPU) is fast
        scorer = pack_language_model(tiny.model(), pick_runtime("cpu", "fp32"), 64)
        assert scorer.packing == "tree"
        generator = Generator(scorer, [2], 64)
        assert generator.sampler.decoder is TreeDecoder
        assert generator._test_left_padding()
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
