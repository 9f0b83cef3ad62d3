import json

import pytest
import torch

from framework.core import UserError
from framework.objectives.kto import choose_partners, mismatched
from tests.support import oracle, tiny
from tests.support.runs import ONE_STEP, assert_step_matches, judged, logged, pairs, read_log, write_jsonl

LOSS = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.5}


def by_the_paper(model, reference, rows, partners, batch, uses_kl=True):
    """The loss of the rows `batch`, its KL estimate before clamping, and their log-ratios."""

    def log_ratio(prompt_row, answer_row):
        messages = rows[prompt_row]["prompt"] + rows[answer_row]["completion"]
        ours, theirs = (oracle.last_turn_logps(one, tiny.tokenizer(), messages).sum() for one in (model, reference))
        return ours - theirs.detach()

    estimate = sum(log_ratio(row, partners[row]).item() for row in batch) / len(batch)
    kl = max(0, estimate) if uses_kl else 0
    ratios = {row: log_ratio(row, row) for row in batch}
    losses = [
        0.7 * (1 - torch.sigmoid(0.3 * (ratio - kl)))
        if rows[row]["label"]
        else 1.5 * (1 - torch.sigmoid(0.3 * (kl - ratio)))
        for row, ratio in ratios.items()
    ]
    return sum(losses) / len(batch), estimate, {row: ratio.item() for row, ratio in ratios.items()}


@pytest.mark.slow_except("True-6-apo_zero_unpaired")
@pytest.mark.parametrize("kind", ["kto", "apo_zero_unpaired"])
@pytest.mark.parametrize("size", [1, 3, 6])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_step_matches_the_formula_at_any_budget(swapped, size, kind, saved, make):
    """Swapping the models turns the KL estimate's sign, so one of the two cases is clamped."""
    folders = [saved(), saved(nudge=0.02)][:: -1 if swapped else 1]
    rows, (model, reference) = judged(6), map(oracle.load, folders)
    options = ONE_STEP | {"train.loss": {"type": kind, **LOSS}, "ref_model": folders[1]}
    for budget in (1, 10_000):
        loader = {"global_batch_size": size, "shuffle": False, "max_tokens": budget}
        trainer = make("kto", rows, options | {"train.dataloader": loader}, model=folders[0])
        partners = choose_partners(trainer.data.train.examples, trainer.cfg.train.seed)
        loss, estimate, ratios = by_the_paper(model, reference, rows, partners, range(size), kind == "kto")
        assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, model)))

        (line,) = read_log(trainer.work_dir)
        assert abs(estimate) > 0.01
        assert line["kl"] == pytest.approx(max(0, estimate) if kind == "kto" else 0, abs=1e-4)
        for name, label in (("chosen", True), ("rejected", False)):
            rewards = [0.3 * ratio for row, ratio in ratios.items() if rows[row]["label"] == label]
            expected = pytest.approx(sum(rewards) / len(rewards), abs=1e-4) if rewards else None
            assert line.get(f"rewards/{name}") == expected
        assert ("rewards/margins" in line) == (size > 1)


@pytest.mark.parametrize("loader", [{}, {"global_batch_size": 1}])
def test_evaluation_takes_the_whole_set_as_its_batch(loader, saved, make):
    rows = judged(5, seed=1)
    options = {"train.loss": LOSS, "ref_model": saved(nudge=0.05), "evaluation.dataloader": loader}
    trainer = make("kto", judged(2), options, eval_dataset=rows)
    partners = choose_partners(trainer.data.val[""].examples, trainer.cfg.train.seed)
    loss, estimate, _ = by_the_paper(oracle.load(saved()), oracle.load(saved(nudge=0.05)), rows, partners, range(5))
    results = trainer.evaluate()
    assert estimate > 0
    assert (results["loss"], results["kl"]) == pytest.approx((loss.item(), estimate), rel=1e-4)


@pytest.mark.parametrize("prompts", ["AB", "AA", "ABC", "AAB", "AABB", "AAABCD", "AABBCCDDE", "AAAAAB"])
def test_partners_are_other_rows_with_other_prompts(prompts, make):
    rows = [{"prompt": prompt, "completion": str(n), "label": True} for n, prompt in enumerate(prompts)]
    examples = make("kto", rows).data.train.examples
    for seed in range(5):
        partners = choose_partners(examples, seed)
        assert sorted(partners) == list(range(len(rows)))
        assert all(partner != row for row, partner in enumerate(partners))
        if prompts.count("A") <= len(prompts) / 2:
            assert all(prompts[partner] != prompts[row] for row, partner in enumerate(partners))


def test_partners_follow_the_seed(make):
    examples = make("kto", judged(9)).data.train.examples
    assert choose_partners(examples, 1) == choose_partners(examples, 1) != choose_partners(examples, 2)


def test_a_borrowed_answer_is_cut_to_the_models_positions(saved, make):
    rows = [{"prompt": "Q" * 30, "completion": "A", "label": True}, {"prompt": "Q", "completion": "B" * 30, "label": 0}]
    trainer = make("kto", rows, {"preprocessor.max_length": 999}, model=saved("gpt2", n_positions=56))
    assert len(mismatched(trainer.data.train.examples[0])) == 56
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([0.5], abs=1e-5)


def test_pairs_are_split_and_stay_on_one_side_of_the_hold_out(make, command):
    trainer = make("kto", pairs(8), {"dataset.val_ratio": 0.25})
    train, val = ([(row.row, *row.targets.desirable) for row in data.examples] for data in trainer.data.sets)
    assert sorted(train + val) == [(row, label) for row in range(1, 9) for label in (False, True)]
    assert not {row for row, _ in train} & {row for row, _ in val}
    trainer.train()
    assert logged(trainer, "scored", "reference") == [16]

    lines = command("preview", write_jsonl("pairs.jsonl", pairs(2)), "--json", kind="kto")[1].splitlines()
    assert [len(json.loads(line)["sequences"]) for line in lines] == [2, 2]


@pytest.mark.slow_except("labels0-*")
@pytest.mark.parametrize(
    ("labels", "loss", "advice"),
    [
        ([1, 1, 1, 1, 0], {}, "Try train.loss.undesirable_weight=4."),
        ([1, 0, 0, 0], {"undesirable_weight": 2}, "Try train.loss.desirable_weight=6."),
        ([1, 1], {}, "every row of dataset.train is desirable"),
        ([0], {}, "its KL estimate is 0"),
        ([1, 1, 1, 1, 0], {"undesirable_weight": 4}, None),
        ([1, 1, 1, 0, 0], {}, None),
    ],
)
def test_classes_out_of_balance_are_pointed_out(labels, loss, advice, make, capsys):
    rows = [row | {"label": label} for row, label in zip(judged(len(labels)), labels, strict=True)]
    trainer = make("kto", rows, {"train.loss": loss})
    trainer.train()
    said = capsys.readouterr().err
    assert advice in said if advice else "warning" not in said
    assert 0 < logged(trainer, "loss")[0] < 1


def test_changed_labels_are_another_recipe(make):
    make("kto", judged(3), work_dir="run").train()
    with pytest.raises(UserError, match=r"dataset\.train: its content differs"):
        make("kto", [row | {"label": not row["label"]} for row in judged(3)], work_dir="run").train()
