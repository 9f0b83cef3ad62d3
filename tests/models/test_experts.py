"""Fused experts in half precision, against transformers' own loop over them and plain peft."""

import copy
import math
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from framework.models.layers import GROUPED_EXPERTS, uses_experts_interface
from framework.models.patches.experts import enable_grouped_experts
from framework.ops.grouped import grouped_low_rank_product
from tests.support import families, oracle
from tests.support.runs import logged, pairs

GATED = ["experts.gate_up_proj", "experts.down_proj"]


class Products(TorchDispatchMode):
    """Records the dtype and the number of matrices of each grouped product."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "grouped_mm" in operation.__name__:
            self.seen.append((args[1].dtype, len(args[1])))
        return operation(*args, **(kwargs or {}))


def mixtures(family, targets=None, dtype=torch.bfloat16, **settings):
    """Return a layer's router and experts twice: with transformers' loop, and with the grouped product."""
    plain = families.model(family, **settings)
    name = next(name for name, module in plain.named_modules() if uses_experts_interface(module)).rpartition(".")[0]
    if targets:
        get_peft_model(plain, LoraConfig(r=3, target_modules=[], target_parameters=targets, init_lora_weights=False))
    ours = copy.deepcopy(plain)
    plain.set_experts_implementation("eager")
    enable_grouped_experts(ours, dtype)
    assert ours.config._experts_implementation == GROUPED_EXPERTS
    return plain.get_submodule(name), ours.get_submodule(name)


def output_and_gradients(module, call, tokens, dtype):
    generator = torch.Generator().manual_seed(0)
    states, upstream = (torch.randn(tokens, 32, generator=generator).requires_grad_() for _ in range(2))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        output = call(states)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [output, *torch.autograd.grad(output, [states, *trained], upstream.view_as(output))]


def routed(experts, tokens, dtype):
    scores = torch.rand(tokens, 4, generator=torch.Generator().manual_seed(1))
    shares, chosen = scores.topk(2)
    return output_and_gradients(experts, lambda states: experts(states, chosen, shares), tokens, dtype)


def assert_close(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == other.dtype
        assert (one - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize(
    ("family", "targets", "settings", "tokens"),
    [
        ("gpt_oss", None, {}, 9),
        ("gpt_oss", GATED, {}, 9),
        ("nemotron_h", None, {"moe_intermediate_size": 12}, 9),  # Its rows are not aligned in bf16.
        ("deepseek_v3", GATED, {}, 1),
    ],
)
def test_experts_compute_in_bf16_what_their_own_code_computes(family, targets, settings, tokens):
    plain, ours = mixtures(family, targets, **settings)
    expected = routed(plain.experts, tokens, torch.float32)
    assert_close(routed(ours.experts, tokens, torch.float32), expected, 1e-5)
    with Products() as products:
        assert_close(routed(ours.experts, tokens, torch.bfloat16), expected, 2**-6)
    assert {dtype for dtype, _ in products.seen} == {torch.bfloat16}
    assert products.seen[0][1] == min(4, 2 * tokens)  # One token casts only its own two experts.


def test_experts_that_do_something_unknown_keep_their_implementation(capsys):
    model = families.model("gpt_oss")
    for module in filter(uses_experts_interface, model.modules()):
        module.has_bias = False
        torch.nn.init.ones_(module.down_proj_bias)
    enable_grouped_experts(model, torch.bfloat16)
    assert model.config._experts_implementation != GROUPED_EXPERTS
    assert "experts compute in the dtype of their weights" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_adapters_on_experts_and_their_router_trace_as_one_graph():
    torch._dynamo.reset()
    plain, ours = mixtures("gpt_oss", [*GATED, "router.weight"])
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")

    def results(module, call, dtype):
        return output_and_gradients(module, lambda states: call(states[None])[0], 9, dtype)

    assert_close(results(ours, ours, torch.float32), results(plain, plain, torch.float32), 1e-5)
    assert_close(results(ours, compiled, torch.bfloat16), results(ours, ours, torch.bfloat16), 2**-7)


@pytest.mark.slow
def test_frozen_experts_in_half_precision_change_no_bit(make):
    options = {
        "model": {"name_or_path": families.save("model", "gpt_oss"), "lora": {"r": 2, "target_parameters": GATED}},
        "train.precision": "bf16",
        "train.optimizer.lr": 1e-2,
    }
    halved, whole = make("dpo", pairs(16), options), make("dpo", pairs(16), options, model=oracle.load("model"))
    for trainer in (halved, whole):
        trainer.train()
    for trainer, dtype in ((halved, torch.bfloat16), (whole, torch.float32)):
        assert {p.dtype for p in trainer.model.parameters() if p.ndim == 3} == {dtype}
    assert logged(halved, "loss") == logged(whole, "loss")
    assert logged(halved, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    exports = (load_file(f"{trainer.work_dir}/output/model.safetensors") for trainer in (halved, whole))
    torch.testing.assert_close(*exports, rtol=0, atol=0)


@pytest.mark.slow
def test_generated_code_gives_the_adapters_matrices_a_layout_that_the_grouped_product_takes(monkeypatch):
    def product(rows, down, up):  # They are laid out as peft stacks them.
        down, up = down.unflatten(0, (4, -1)).transpose(1, 2), up.unflatten(1, (-1, 4)).permute(2, 1, 0)
        return grouped_low_rank_product(rows, down, up, 2.0, torch.tensor([2, 2, 5, 9], dtype=torch.int32))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("compiled").absolute()))
    torch.manual_seed(0)
    inputs = [
        tensor.requires_grad_() for tensor in (torch.randn(9, 32).bfloat16(), torch.randn(64, 32), torch.randn(32, 64))
    ]
    outputs = [function(*inputs) for function in (torch.compile(product, fullgraph=True), product)]
    assert_close(*([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in outputs), 2**-7)
