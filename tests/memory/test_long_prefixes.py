"""A system prompt is computed once even where it is longer than a micro-batch's budget."""

import pytest

from framework.core.runtime.device import Runtime
from tests.memory.test_memory import short_of_memory
from tests.support import oracle
from tests.support.runs import assistant, user, weights

SGD = {"train.optimizer": {"type": "SGD", "lr": 0.1}, "train.max_iters": 1, "train.dataloader.global_batch_size": 12}


def rows(prompt_length):
    system = {"role": "system", "content": "x" * prompt_length}
    return [{"messages": [system, user(f"{number}?"), assistant(f"{number}!")]} for number in range(12)]


def tokens_of_each_pass(trainer):
    sizes = []
    embeddings = trainer.engine.load().packed.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, arguments, output: sizes.append(output.shape[1]))
    trainer.train()
    return sizes


@pytest.mark.slow_except("300-128")
@pytest.mark.parametrize(("prompt_length", "max_tokens"), [(300, 128), (900, "auto"), (1100, "auto")])
def test_it_is_computed_once(prompt_length, max_tokens, make):
    trainer = make("sft", rows(prompt_length), SGD | {"train.dataloader.max_tokens": max_tokens})
    roomy = make("sft", rows(prompt_length), SGD | {"train.dataloader.max_tokens": 10_000})
    assert tokens_of_each_pass(trainer) == tokens_of_each_pass(roomy)


@pytest.mark.usefixtures("no_probe")
def test_a_budget_that_the_rows_fit_in_is_kept(make):
    sizes = tokens_of_each_pass(make("sft", rows(300), SGD | {"train.dataloader.max_tokens": 400}))
    assert 300 < min(sizes) <= max(sizes) <= 400


def test_memory_sets_the_limit(make, monkeypatch):
    options = SGD | {"train.dataloader.max_tokens": 128, "train.activation_checkpointing": False}
    footprint = make("sft", rows(400), options).engine.budget.footprint
    free = footprint.fixed + footprint.activations(1000, False)
    monkeypatch.setattr(Runtime, "free_memory", lambda self: free)
    sizes = tokens_of_each_pass(make("sft", rows(400), options))
    assert 1 < len(sizes) < 12
    assert max(sizes) <= 512


@pytest.mark.slow
def test_running_out_of_memory_gives_the_sharing_up(make, capsys):
    roomy, tight = (make("sft", rows(300), SGD | {"train.dataloader.max_tokens": 128}) for _ in range(2))
    short_of_memory(tight, 400)
    roomy.train()
    tight.train()
    assert "step 1 ran out of memory, and is taken again in micro-batches" in capsys.readouterr().err
    oracle.assert_tensors_match(weights(tight.model), weights(roomy.model))
