"""The memory estimate of models whose layers differ, against the tensors of a real step."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from framework.memory.activations import measure_activations
from framework.memory.size import ModelSize
from framework.models.towers import freeze_towers
from tests.support import families, tiny
from tests.support.memory import PeakMemory

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6}
EXPERTS = {"r": 4, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = [
    ("llama", None, "bf16", False),
    ("gpt_oss", EXPERTS, "fp32", False),
    ("gpt_oss", {"r": 4}, "fp32", True),
    ("gpt_oss", EXPERTS, "bf16", False),
    ("deepseek_v3", None, "bf16", True),
    ("qwen3_next", None, "fp32", False),
    ("nemotron_h", {"r": 4}, "bf16", False),
    ("nemotron_h", None, "bf16", True),
    ("gemma4", None, "fp32", True),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, saved):
    of_family = functools.cache(lambda family: families.save(tmp_path_factory.mktemp(family), family, hidden_size=128))
    return lambda family: saved(**WIDE) if family == "llama" else of_family(family)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora", "precision", "recompute"), CASES)
def test_the_estimate_is_within_15_percent_of_a_step(family, lora, precision, recompute, make, folder):
    rows = [{"text": f"{letter} {'north plan ' * 40}"} for letter in "abcdefgh"]
    options = {
        "model": {"name_or_path": folder(family), "lora": lora},
        "preprocessor": {"max_length": 128, "overflow": "truncate"},
        "train.precision": precision,
        "train.activation_checkpointing": recompute,
        "train.dataloader.max_tokens": 4 * 128,
        "train.optimizer": {"type": "SGD", "lr": 0.01},
    }
    trainer, memory = make("sft", rows, options), PeakMemory()
    engine = trainer.engine
    train_batch = engine.train_batch

    def watched(*arguments):
        with memory:
            return train_batch(*arguments)

    engine.train_batch, trainer.export = watched, lambda folder: None
    trainer.train()
    estimate = engine.budget.footprint
    assert estimate.size.trained_parameters == engine.loaded.trained_parameters
    assert estimate.weights == pytest.approx(sum(p.nbytes for p in trainer.model.parameters()), rel=0.15)
    expected = estimate.fixed - estimate.weights + estimate.activations(4 * 128, recompute)
    assert expected == pytest.approx(memory.peak, rel=0.15)


def test_a_model_that_needs_values_is_not_measured():
    model = tiny.model("llama")
    model.model.norm.register_forward_hook(lambda module, arguments, output: output[output.nonzero(as_tuple=True)])
    assert measure_activations(model, torch.float32, frozen_in_half=False, fused_scans=False) is None


@pytest.mark.parametrize(
    ("family", "width"), [("gemma4", 3 * 32 + 3 * 64), ("nemotron_h", 32), ("qwen3_next", 2 * 32), ("mamba2", 0)]
)
def test_only_layers_with_attention_are_charged_for_it(family, width):
    model = families.model(family)
    if family in families.MULTIMODAL:
        freeze_towers(model)
    assert ModelSize.of(model, None).attention_width == width


def test_a_token_is_charged_for_its_own_experts_only():
    model = families.model("gpt_oss")
    model.set_experts_implementation("eager")
    size, ids = ModelSize.of(model, None), torch.arange(3, 13)[None]
    with FlopCounterMode(display=False) as counter:
        model.model(input_ids=ids)
    counts = counter.get_flop_counts()["Global"]
    assert 2 * size.multiplied * ids.numel() == counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
