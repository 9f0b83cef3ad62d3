"""The memory estimate of generation, against the tensors of a real batch."""

import numpy as np
import pytest
import torch

from framework.core.runtime.device import pick_runtime
from framework.generation.generator import Generator
from framework.generation.memory_estimate import GenerationMemory
from framework.models import PackedModel
from framework.models.forward.heads import FullLogitsHead
from framework.models.patches.experts import enable_grouped_experts
from tests.support import families, tiny
from tests.support.memory import PeakMemory

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6}


def generator_for(family, precision="fp32"):
    model = (tiny.model(family, **WIDE) if family == "llama" else families.model(family, hidden_size=128)).eval()
    runtime = pick_runtime("cpu", precision)
    model.generation_config.eos_token_id = None
    memory = GenerationMemory(model, runtime.dtype, None)
    generator = Generator(PackedModel(model, runtime, "padded", FullLogitsHead()), [], None, memory=memory)
    generator.check_model()
    enable_grouped_experts(model, runtime.dtype)
    return generator


def prompts(count, width):
    return [np.random.RandomState(row).randint(3, 200, width - row % 2).astype(np.int32) for row in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision", "width", "new_tokens"),
    [
        ("llama", "fp32", 32, 160),
        ("llama", "bf16", 160, 2),
        ("gpt_oss", "fp32", 160, 2),
        ("deepseek_v3", "bf16", 160, 2),
        ("qwen3_next", "fp32", 160, 2),
        ("nemotron_h", "fp32", 160, 2),
    ],
)
def test_the_estimate_is_within_15_percent_of_a_batch(family, precision, width, new_tokens):
    generator = generator_for(family, precision)
    with PeakMemory() as memory:
        generator(prompts(4, width), new_tokens, 1024)
    per_row, constant = generator.sampler.memory.of_batch(width, new_tokens)
    assert 4 * per_row + constant == pytest.approx(memory.peak, rel=0.15)


@pytest.mark.slow
def test_batches_stay_within_the_free_memory_and_give_the_same_answers():
    generator, batches = generator_for("llama"), []
    per_row, _ = generator.sampler.memory.of_batch(32, 3)

    def note(module, given):
        batches.append((len(given[0]), torch.backends.cuda.cudnn_sdp_enabled()))

    expected = generator(prompts(7, 32), 3, 1024, free=2**40)
    generator.model.get_input_embeddings().register_forward_pre_hook(note)
    with PeakMemory() as memory:
        assert generator(prompts(7, 32), 3, 1024, free=4 * per_row) == expected
    assert memory.peak < 4 * per_row
    assert batches[::3] == [(2, False), (2, False), (3, False)]
    assert torch.backends.cuda.cudnn_sdp_enabled()
