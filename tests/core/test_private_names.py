"""Each private name of torch and transformers that the package uses is still there, and still means the same."""

import ast
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import framework
from framework.core.private import torch_names, transformers_names
from tests.support import tiny


@pytest.mark.parametrize("name", torch_names.NAMES)
def test_torch_has_the_name(name):
    assert getattr(torch_names, name) is not None


def test_a_name_that_torch_lacks_is_named(monkeypatch):
    monkeypatch.setitem(torch_names.NAMES, "gone", "torch:_C._gone")
    with pytest.raises(ImportError, match=r"lacks torch:_C\._gone"):
        _ = torch_names.gone


def test_a_modules_own_members_are_found():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert torch_names.forward_hooks(module) == [print, repr]
    assert list(torch_names.own_modules(module)) == ["0"]
    assert list(torch_names.own_parameters(module[0])) == ["weight", "bias"]
    assert "running_mean" in torch_names.own_buffers(module[0])


@pytest.fixture
def model(saved):
    return AutoModelForCausalLM.from_pretrained(saved("mixtral"), attn_implementation="eager")


def test_the_implementations_are_read_and_set(model):
    assert transformers_names.attention_implementation(model.config) == "eager"
    model.set_experts_implementation("batched_mm")
    assert transformers_names.experts_implementation(model.config) == "batched_mm"
    transformers_names.set_experts_implementation(model.config, "eager")
    assert transformers_names.experts_implementation(model.config) == "eager"


def test_a_models_declarations_are_found(model):
    assert "MixtralDecoderLayer" in transformers_names.layer_class_names(model)
    assert "router_logits" in transformers_names.recordable_outputs(model)
    assert transformers_names.weight_conversions(model)
    assert transformers_names.modules_kept_in_fp32(tiny.model("gpt_oss"))
    assert transformers_names.default_generation_settings()["top_k"] == 50


def test_the_function_of_checkpointing_is_found(model):
    layer = model.model.layers[0]
    assert transformers_names.checkpointing_function(layer) is None
    model.gradient_checkpointing_enable()
    assert callable(transformers_names.checkpointing_function(layer))


def test_the_experts_parts_are_found(model):
    gate, up = torch.randn(2, 3, 8)
    joined = transformers_names.expert_gate(model.model.layers[0].mlp.experts)(torch.cat([gate, up], -1))
    torch.testing.assert_close(joined, torch.nn.functional.silu(gate) * up)
    matrices = torch.randn(1, 8, 8)
    product = transformers_names.grouped_mm(up, matrices, torch.tensor([3], dtype=torch.int32))
    torch.testing.assert_close(product, up @ matrices[0])


@pytest.mark.slow
def test_no_other_file_reaches_into_torch_or_transformers():
    root = Path(framework.__file__).parent
    private = re.compile(r"(torch|transformers)(\.\w+)*\._[A-Za-z]")
    found = []
    for path in sorted(set(root.rglob("*.py")) - set(root.glob("core/private/*.py"))):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
            found += [f"{path.relative_to(root)}: {name}" for name in names if private.match(name)]
    assert not found
