"""LoRA's layers in half precision give peft's result in fp32, gradients included, and keep a small adapter's term."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from framework.models.patches.lora_products import keep_adapter_outputs
from framework.ops.kernel_choice import require_close

LAYERS = {
    "linear": (lambda: nn.Linear(96, 160, bias=False), {}),
    "bias": (lambda: nn.Linear(96, 160), {"bias": "all"}),
    "conv1d": (lambda: Conv1D(160, 96), {"fan_in_fan_out": True}),
    "rslora": (lambda: nn.Linear(96, 160), {"use_rslora": True}),
    "dora": (lambda: nn.Linear(96, 160, bias=False), {"use_dora": True}),
    "dora_conv1d": (lambda: Conv1D(160, 96), {"use_dora": True, "fan_in_fan_out": True}),
    "dora_dropout": (lambda: nn.Linear(96, 160), {"use_dora": True, "lora_dropout": 0.3}),
    "dropout": (lambda: nn.Linear(96, 160), {"lora_dropout": 0.3}),
    "adapter_bias": (lambda: nn.Linear(96, 160), {"lora_bias": True}),
}
CASES = pytest.mark.parametrize("kind", LAYERS)
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def adapted(kind, dtype, size):
    torch.manual_seed(0)
    build, options = LAYERS[kind]
    model = nn.Sequential(build()).to(dtype).float()
    inject_adapter_in_model(LoraConfig(r=8, lora_alpha=24, target_modules=["0"], **options), model)
    if options.get("lora_bias"):
        nn.init.zeros_(model[0].lora_B["default"].bias)
    nn.init.normal_(model[0].lora_B["default"].weight, std=size)
    return model


def run(model, inputs, dtype):
    torch.manual_seed(2)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        return model(inputs)


@CASES
@HALVES
def test_outputs_and_gradients_are_those_of_peft_in_fp32(kind, dtype):
    stock = adapted(kind, dtype, 0.1)
    stock[0].base_layer.weight.requires_grad_(kind == "conv1d")
    ours = copy.deepcopy(stock)
    keep_adapter_outputs(ours)
    inputs = torch.randn(3, 20, 96, requires_grad=True)
    upstream = torch.randn(3, 20, 160)
    results = []
    for model, output in ((ours, run(ours, inputs, dtype)), (stock, run(stock, inputs, torch.float32))):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        results.append([output, *torch.autograd.grad(output, [inputs, *trained], upstream.to(output.dtype))])
    assert results[0][0].dtype == dtype
    require_close(*results, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "is_compiled"),
    [
        *(
            (kind, dtype, False)
            for kind in LAYERS
            if kind != "dora_dropout"
            for dtype in (torch.bfloat16, torch.float16)
        ),
        pytest.param("linear", torch.bfloat16, True, marks=pytest.mark.slow),
    ],
)
def test_a_term_far_below_the_outputs_last_place_is_kept(kind, dtype, is_compiled):
    inputs = torch.randn(2000, 96, generator=torch.Generator().manual_seed(1)).to(dtype).float()
    before, after = (adapted(kind, dtype, size) for size in (0, torch.finfo(dtype).eps / 1000))
    with torch.no_grad():
        term = run(after, inputs, torch.float32).double() - run(before, inputs, torch.float32)

    @torch.no_grad()
    def kept():
        change = run(after, inputs, dtype).double() - run(before, inputs, dtype)
        return float((change * term).sum() / term.square().sum())

    assert kept() < 0.3, "peft's own sum would do"
    keep_adapter_outputs(before)
    keep_adapter_outputs(after)
    if is_compiled:
        before.compile(fullgraph=True)
        after.compile(fullgraph=True)
    assert kept() == pytest.approx(1, abs=0.1)


def test_a_new_dora_changes_nothing_when_its_input_is_in_bf16():
    """So is the input of every output projection."""
    model = adapted("dora", torch.bfloat16, 0)
    model[0].cast_input_dtype_enabled = False
    keep_adapter_outputs(model)
    inputs = torch.randn(50, 96).bfloat16()
    differs = run(model, inputs, torch.bfloat16) != run(model[0].base_layer, inputs, torch.bfloat16)
    assert differs.float().mean() < 1e-3
