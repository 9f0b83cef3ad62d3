"""Tests the Triton head in the interpreter, in the compiler and on a GPU. `pytest -m triton` needs no GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from framework.ops import head_cuda, head_kernels
from framework.ops.head import check_head, choose_head
from framework.ops.head_tiled import TiledHead
from tests.ops.triton_cases import INTERPRETED, cases
from tests.support.ranks import ROOT

GPU_CASES = cases([torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """The interpreter must be chosen before Triton is imported, so it gets a process of its own."""
    path = tmp_path_factory.mktemp("triton") / "failures.json"
    command = [sys.executable, "-m", "tests.ops.triton_cases", path]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, check=True, timeout=600)
    return json.loads(path.read_text())


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("name", INTERPRETED)
def test_in_the_interpreter(name, failures):
    assert failures[name] is None, failures[name]


@pytest.mark.slow_except("bf16-False-*-90")
@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["softmax_kernel", "gradient_kernel"])
@pytest.mark.parametrize(("dtype", "options"), [("bf16", False), ("fp16", True), ("fp32", True)])
def test_a_kernel_compiles(name, capability, dtype, options, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, constants = getattr(head_kernels, name), {"HAS_BIAS": options, "HAS_CAP": options, "BLOCK": head_cuda.BLOCK}
    types = {
        "products": f"*{dtype}",
        "labels": "*i64",
        "vocab_size": "i32",
        "vocab_offset": "i32",
        "scale": "fp32",
        "softcap": "fp32",
    }
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": head_cuda.WARPS})
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


def test_the_start_up_check_tells_a_right_head_from_a_wrong_one():
    class WithoutBiasGradient(TiledHead):
        def add_local_gradients(self, softmax, upstream, gradients):
            super().add_local_gradients(softmax, upstream, (*gradients[:2], None))

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        check_head(TiledHead, torch.device("cpu"), dtype)
    with pytest.raises(ValueError, match="differs from the reference"):
        check_head(WithoutBiasGradient, torch.device("cpu"), torch.float32)


@pytest.mark.cuda
@pytest.mark.parametrize("name", GPU_CASES)
def test_on_a_gpu(name):
    GPU_CASES[name]("cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_gpu_gets_the_triton_head(dtype):
    assert choose_head(torch.device("cuda", 0), dtype).name == "triton"
