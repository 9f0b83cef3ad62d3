import numpy as np
import pytest
import torch

from framework.core import ConfigError
from framework.core.runtime.device import Runtime
from framework.data import Batch, Example, TokenSequence
from framework.models import pack_language_model
from framework.models.forward.closeness import TOLERANCE
from tests.support import tiny
from tests.support.memory import PeakMemory

CPU = Runtime(torch.device("cpu"), "fp32")


def batch(*sequences, prompt=1):
    parts = [TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) >= prompt) for ids in sequences]
    return Batch([Example(number, "test", [[part]]) for number, part in enumerate(parts, 1)])


def plain(model, *sequences):
    ids = [torch.tensor([sequence]) for sequence in sequences]
    return torch.cat([model(row).logits[0, :-1].log_softmax(-1).gather(1, row[0, 1:, None])[:, 0] for row in ids])


SEQUENCES = list(range(10, 40)), [*range(10, 25), 90, 91], list(range(50, 62))


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "lfm2", "bloom"])
def test_changing_one_row_changes_no_other(family):
    scorer = pack_language_model(tiny.model(family), CPU, 100)
    before, after = (scorer(batch([5, 6, 7, 8], [5, 6, *tail], [30, 31, 32])) for tail in ([9, 10, 11], [20, 21, 22]))
    # Row 2 shares its first label with row 1, and its other three have changed.
    assert (before != after).tolist() == [False] * 4 + [True] * 3 + [False] * 2


def test_a_shared_prompt_is_computed_once_and_nothing_is_padded():
    model = tiny.model()
    scorer, shapes = pack_language_model(model, CPU, 200), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    prompt = list(range(100))
    scorer(batch([*prompt, 200, 201, 202], [*prompt, 210, 211], [220, 221] * 51, prompt=100))
    assert shapes == [(1, 100 + 2 + 1 + 101)]


@pytest.mark.slow
def test_a_long_prompt_gets_no_logits():
    scorer = pack_language_model(tiny.model(vocab_size=150_000), CPU, 3000)
    with PeakMemory() as memory:
        scorer(batch(range(2010), prompt=2000)).sum().backward()
    assert memory.peak < 2010 * 150_000 * 4 / 10


def test_the_model_still_works_without_a_tree():
    ids = torch.tensor([[0, 0, 7, 8, 9], [5, 6, 7, 8, 9]])
    given = {"input_ids": ids, "attention_mask": (ids > 0).long(), "max_new_tokens": 8, "do_sample": False}
    wrapped = pack_language_model(tiny.model("mistral"), CPU, 100).model
    assert wrapped.generate(**given).equal(tiny.model("mistral").generate(**given))


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 20,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
CHUNKED = {"attention_chunk_size": 12, "intermediate_size_mlp": 48, "head_dim": 8, "num_local_experts": 2}


@pytest.mark.parametrize(
    ("family", "settings", "packing", "reason"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20}, "single", "over 20 tokens"),
        ("llama4_text", CHUNKED, "tree", ""),
    ],
)
def test_what_a_short_probe_would_miss_or_trip_over(family, settings, packing, reason, capsys):
    scorer = pack_language_model(tiny.model(family, **settings), CPU, 30)
    assert scorer.packing == packing
    assert reason in capsys.readouterr().err
    torch.testing.assert_close(scorer(batch(*SEQUENCES)), plain(tiny.model(family, **settings), *SEQUENCES))


def test_dynamic_rope_does_not_stretch_for_a_tree_longer_than_the_models_positions():
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
    settings = {"rope_parameters": rope, "max_position_embeddings": 30}
    scorer = pack_language_model(tiny.model(**settings), CPU, 30)
    assert scorer.packing == "tree"
    torch.testing.assert_close(scorer(batch(*SEQUENCES)), plain(tiny.model(**settings), *SEQUENCES))


def test_an_argument_that_tree_attention_would_ignore_rules_out_the_tree(capsys):
    model = tiny.model()
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "indices": torch.zeros(1)}), with_kwargs=True
    )
    assert pack_language_model(model, CPU, 30).packing == "padded"
    assert "its attention takes indices" in capsys.readouterr().err


def test_a_model_whose_own_forward_pass_fails_is_refused():
    with pytest.raises(ConfigError, match=r"llama model's own forward pass fails on text alone \(RuntimeError"):
        pack_language_model(tiny.model(num_key_value_heads=3), CPU, 30)


def test_a_leak_below_the_tolerance_is_still_found(capsys):
    model = tiny.model()
    faint = TOLERANCE / 1000
    model.model.layers[0].register_forward_hook(lambda _, inputs, output: output + faint * output.cumsum(1))
    assert pack_language_model(model, CPU, 30).packing == "padded"
    assert "one sequence affected another" in capsys.readouterr().err


def test_an_encoder_that_would_read_its_labels_is_refused():
    with pytest.raises(ConfigError, match="in this bert model a token sees the tokens after it"):
        pack_language_model(tiny.model("bert"), CPU, 30)
    decoder = tiny.model("bert", is_decoder=True)
    torch.testing.assert_close(pack_language_model(decoder, CPU, 30)(batch(*SEQUENCES)), plain(decoder, *SEQUENCES))


def test_a_head_that_is_not_linear_keeps_its_own_logits(capsys):
    model = tiny.model()
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Softplus())
    expected = plain(model, *SEQUENCES)
    torch.testing.assert_close(pack_language_model(model, CPU, 30)(batch(*SEQUENCES)), expected)
    assert "all logits are computed" in capsys.readouterr().err
