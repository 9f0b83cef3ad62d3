"""oneDNN in place of MKL. The kernels last for a whole process, so the tests that replace them have their own."""

import subprocess
import sys

import pytest
import torch

from framework.core.runtime.device import pick_runtime
from framework.models.patches import cpu_products
from tests.support import tiny

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LAYOUTS = {
    "rows": lambda matrix: matrix,
    "columns": lambda matrix: matrix.T.contiguous().T,
    "gaps": lambda matrix: matrix.repeat(1, 2)[:, : matrix.shape[1]],
    "one row": lambda matrix: matrix[:1].expand_as(matrix),
}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("rows", [1, 7, 300])
@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", ["rows", "columns"])
def test_products_are_exact_to_fp32(rows, left_layout, right_layout):
    left = LAYOUTS[left_layout](random(rows, 260))
    right = LAYOUTS[right_layout](random(260, 270))
    bias = random(540)[::2]
    addend = random(rows, 270)
    exact = left.double() @ right.double()
    total = addend.clone()
    out = torch.empty(270, rows).T
    results = [
        (cpu_products._mm(left, right), exact),
        (cpu_products._mm(left, right, out=out), exact),
        (cpu_products._addmm(bias, left, right), exact + bias),
        (cpu_products._addmm(addend, left, right), exact + addend),
        (cpu_products._addmm_in_place(total, left, right), exact + addend),
    ]
    for actual, expected in results:
        assert (actual - expected).abs().max() < 1e-4  # In bf16 or TF32 it would be over 1e-2.
    assert results[1][0] is out
    assert results[4][0] is total
    assert addend.equal(random(rows, 270))


def test_what_onednn_does_slowly_or_otherwise_is_left_to_torch():
    left = random(300, 260)
    right = random(260, 270)
    assert cpu_products._mm(left, LAYOUTS["gaps"](right)) is None
    assert cpu_products._mm(left, LAYOUTS["one row"](right)) is None
    assert cpu_products._mm(left[:8, :8], right[:8, :8].clone()) is None
    assert cpu_products._mm(left[:0], right) is None
    assert cpu_products._mm(left.double(), right.double()) is None
    assert cpu_products._mm(left, right.T) is None
    assert cpu_products._mm(left, right, out=torch.empty(0)) is None
    assert cpu_products._addmm(random(270), left, right, beta=0) is None
    assert cpu_products._addmm(random(270), left, right, alpha=2) is None
    assert cpu_products._addmm(random(300, 1), left, right) is None


@pytest.mark.parametrize(("width", "is_mkl_slow", "count"), [(256, True, 1), (256, False, 0), (32, True, 0)])
def test_kernels_are_replaced_only_where_that_gains(width, is_mkl_slow, count, monkeypatch):
    calls = []
    monkeypatch.setattr(cpu_products, "replace_products", lambda: calls.append(1))
    monkeypatch.setattr(cpu_products, "is_mkl_slow", lambda: is_mkl_slow)
    cpu_products.speed_up_products(tiny.model(hidden_size=width), pick_runtime("cpu", "fp32"))
    assert len(calls) == count


IN_A_PROCESS = """
import warnings
import torch
from torch import nn
from framework.models.patches import cpu_products

def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 300), nn.Tanh(), nn.Linear(300, 256, bias=False), nn.Linear(256, 2))
    output = model(torch.randn(3, 50, 256))
    output.square().sum().backward()
    return [output, *(weight.grad for weight in model.parameters())]

expected = run()
calls = []
product = cpu_products._product
cpu_products._product = lambda *arguments: calls.append(1) or product(*arguments)
warnings.simplefilter("error")
cpu_products.replace_products()
for actual, wanted in zip(run(), expected):
    assert (actual - wanted).norm() < 1e-5 * wanted.norm()
assert len(calls) == 5, calls
try:
    torch.mm(torch.ones(300, 260), torch.ones(270, 260))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_layers_and_their_gradients_go_through_the_new_kernels():
    done = subprocess.run([sys.executable, "-c", IN_A_PROCESS], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "shapes cannot be multiplied" in done.stdout
    assert "Overriding" not in done.stderr
