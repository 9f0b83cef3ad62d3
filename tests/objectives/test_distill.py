"""Distillation against TRL's divergence on the whole logits of plain transformers."""

import os

import pytest
import torch

from framework.core import ConfigError
from framework.core.errors import DataError, UserError
from framework.ops import divergence
from tests.support import online, oracle, tiny
from tests.support.runs import ONE_STEP, KillBefore, Killed, assert_step_matches, chats, first_step, logged, weights

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
from trl.experimental.gkd import GKDTrainer

ROWS = chats(5)
WIDER = {"hidden_size": 48, "vocab_size": tiny.VOCABULARY + 19}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(divergence, "CPU_TILE", 7 * tiny.VOCABULARY)


def expected_step(student, teacher, rows, beta, temperature=1.0, top_k=None):
    """`rows` are examples, whose tokens other tests have checked."""
    models, losses, label_weights = [oracle.load(student), oracle.load(teacher).requires_grad_(False)], [], []
    size = min(model.config.vocab_size for model in models)
    for row in rows:
        for one in row.sequences:
            ids = torch.tensor(one.input_ids[None, :-1]).long()
            ours, theirs = (model(ids).logits[0, one.trained[1:], :size] / temperature for model in models)
            if top_k:
                order = theirs.argsort(descending=True)
                ours, theirs = (logits.gather(1, order) for logits in (ours, theirs))
                ours, theirs = (
                    torch.cat([x[:, :top_k], x[:, top_k:].logsumexp(1, keepdim=True)], 1) for x in (ours, theirs)
                )
            losses.append(GKDTrainer.generalized_jsd_loss(ours, theirs, beta=beta, reduction="none").sum(1))
            label_weights.append(row.weight * torch.tensor(one.label_weights))
    loss = torch.cat(losses) @ torch.cat(label_weights) / torch.cat(label_weights).sum()
    return loss.item(), oracle.gradients(loss, models[0])


CASES = [
    ("llama", {}, "llama", WIDER, 0.5, 1.0, None),
    ("phi", WIDER, "gemma2", {}, 0.3, 2.0, 5),
    ("qwen3", {}, "cohere", {}, 0.0, 1.0, None),
    ("gemma2", {}, "phi", {}, 1.0, 0.7, None),
    ("cohere", {}, "llama", {}, 0.0, 1.0, 5),
    ("bloom", {}, "qwen3_5_text", {}, 1.0, 1.0, 5),
]


@pytest.mark.slow_except("0-cpu-False")
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_loss_and_the_gradient_are_trls(number, device, is_weighted, make, saved):
    family, settings, teacher_family, teacher_settings, beta, temperature, top_k = CASES[number]
    student, teacher = saved(family, **settings), saved(teacher_family, 1, **teacher_settings)
    rows = [row | {"weight": 1 + at % 2 * is_weighted} for at, row in enumerate([*ROWS, ROWS[0]])]
    options = {"model.name_or_path": student, "teacher": teacher, "train.teacher_top_k": top_k, "device": device}
    options |= {
        "train.loss": {"beta": beta, "temperature": temperature},
        "train.dataloader.max_tokens": 4096 if number % 2 else 1,
    }
    trainer = make("distill", rows, ONE_STEP | options, eval_dataset=rows)
    expected = expected_step(student, teacher, trainer.data.train.examples, beta, temperature, top_k)
    assert_step_matches(trainer, expected)
    assert logged(trainer, "loss", "baseline") == pytest.approx([expected[0]], rel=1e-4)
    assert (trainer.objective.teacher is None) == bool(top_k)
    plain = make("sft", None, {"model.name_or_path": student}, eval_dataset=rows).evaluate()
    assert logged(trainer, "ppl", "baseline") == pytest.approx([plain["ppl"]], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 1])
def test_the_students_own_answers_are_trained(share, make, saved):
    rows = chats(8) if share < 1 else online.prompts(8)
    options = {"teacher": saved("llama", 1), "train.on_policy": share, "train.rollout.max_new_tokens": 4}
    loss, gradients = first_step(trainer := make("distill", rows, ONE_STEP | options, eval_dataset=rows[:2]))
    trained, given = trainer.engine.latest_rows, {row.row: row.sequences[-1] for row in trainer.data.train.examples}
    own = [row for row in trained if row.sequences[-1].input_ids.tolist() != given[row.row].input_ids.tolist()]
    assert len(own) == 8 if share == 1 else 0 < len(own) < 8
    for row in own:
        (sequence,), original = row.sequences, given[row.row]
        assert sequence.input_ids[~sequence.trained].tolist() == original.input_ids[: original.last_answer].tolist()
    expected = expected_step(saved(), saved("llama", 1), trained, 0.5)
    assert loss == pytest.approx(expected[0], rel=1e-4)
    oracle.assert_tensors_match(gradients, expected[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"train.on_policy": 0.5, "train.rollout.max_new_tokens": 4}, {"train.teacher_top_k": 4}]
)
def test_a_killed_run_resumes_bit_for_bit_with_its_own_teacher(options, make, saved):
    options = options | {"teacher": saved("llama", 1), "model.lora": {"r": 2}, "train.max_epochs": 3}
    (whole := make("distill", ROWS, options)).train()
    options["train.work_dir"] = "killed"
    with pytest.raises(Killed):
        make("distill", ROWS, options, callbacks=KillBefore(3)).train()
    with pytest.raises(UserError, match=r"teacher.name_or_path: its content differs"):
        make("distill", ROWS, options | {"teacher": saved("llama", 2)}).train()
    (resumed := make("distill", ROWS, options)).train()
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


def test_mistakes_are_named_before_weights_load(make, saved, no_weights):
    other = tiny.save("other", tokens=tiny.tokenizer(merges=tiny.MERGES[:1] + tiny.MERGES[4:]))
    for options, message in [
        ({}, "teacher.name_or_path: missing"),
        ({"teacher": other}, "teacher.name_or_path: its tokenizer differs"),
        ({"teacher": saved(), "train.on_policy": 0.5, "train.teacher_top_k": 4}, "need the teacher itself"),
        ({"teacher": saved(), "train.on_policy": 0.5, "train.rollout.num_generations": 2}, "only grpo-trainer"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make("distill", ROWS, options)
    with pytest.raises(DataError, match=r"Rows without answers need train.on_policy=1"):
        make("distill", [{"prompt": "Why?"}], {"teacher": saved()})
    with pytest.raises(ConfigError, match="no row has a prompt"):
        make("distill", [{"text": "the plan"}], {"teacher": saved(), "train.on_policy": 0.5}).train()
    with pytest.raises(ConfigError, match="teacher: sft-trainer does not use it"):
        make("sft", ROWS, {"teacher": saved()})
