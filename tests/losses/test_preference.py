"""Compares each pairwise loss and its gradients with TRL or with its paper's formula, through the trainer."""

import json
import re
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.functional import logsigmoid

from framework.core import ConfigError, UserError
from framework.losses import AnswerScores, Totals, build_loss
from tests.support import oracle, tiny
from tests.support.runs import ONE_STEP, assert_step_matches, pairs, read_log, without_timings

ROWS = pairs(6)
FAMILY = (
    "sigmoid robust hinge ipo nca_pair bco_pair sppo_hard aot aot_unpaired apo_zero apo_down discopop sigmoid_norm sft"
)
AS_IN_TRL = [
    *({"type": name} for name in FAMILY.split()),
    *({"type": name, "label_smoothing": 0.2} for name in ("robust", "exo_pair", "aot", "aot_unpaired")),
    *({"type": "sigmoid", "f_divergence_type": kind} for kind in ("forward_kl", "js_divergence", "alpha_divergence")),
    *({"type": "ipo", "f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": c} for c in (1.0, 1.7)),
    *({"type": name, "ld_alpha": 0.3} for name in ("sigmoid", "ipo", "aot")),
    {"type": "discopop", "discopop_tau": 0.5},
    {"type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0], "ld_alpha": 0.0},
    {"type": ["hinge", "nca_pair", "aot"], "label_smoothing": 0.1},
    {"type": ["hinge", "sft"], "f_divergence_type": "js_divergence"},
]
# These change only the formula of one pair's loss, so the cases without them show how a batch is split.
OPTIONS_OF_A_PAIR = {"label_smoothing", "f_divergence_type", "discopop_tau"}


def check(loss, expected, make, reference=None):
    """Check one step against `expected`, row by row and as a single micro-batch, and return its log line."""
    options = ONE_STEP | {"train.loss": loss, "ref_model": reference, "train.checkpoint": False, "train.export": False}
    lines = []
    budgets = [1] if OPTIONS_OF_A_PAIR & loss.keys() else [1, 10_000]
    for budget in budgets:
        trainer = make("dpo", ROWS, options | {"train.dataloader.max_tokens": budget})
        assert_step_matches(trainer, expected)
        assert len(read_log(trainer.work_dir, "reference")) == (reference is not None)
        lines.append({k: v for k, v in without_timings(read_log(trainer.work_dir)[0]).items() if k != "mode"})
    assert lines[0] == pytest.approx(lines[-1], rel=1e-4, abs=1e-5)
    return lines[0]


@pytest.mark.slow
@pytest.mark.parametrize("loss", AS_IN_TRL, ids=lambda loss: "-".join(map(str, loss.values())))
def test_the_dpo_family_matches_trl(loss, saved, make):
    loss, reference = loss | {"beta": 0.4}, saved(nudge=0.01)
    settings = {"loss_type" if key == "type" else key: value for key, value in loss.items()}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_length": None, "report_to": []}
    peer = trl.DPOTrainer(
        oracle.load(saved()),
        oracle.load(reference),
        trl.DPOConfig("trl", **settings, **plain),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=tiny.tokenizer(),
    )
    value = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.train_dataset)))
    line = check(loss, (value.item(), oracle.gradients(value, peer.model)), make, reference)
    metrics = {name: line[name] for name in line if "/" in name}
    assert len(metrics) == 6
    assert metrics == pytest.approx({name: peer._metrics["train"][name][0] for name in metrics}, rel=1e-4, abs=1e-5)
    assert ("nll_loss" in line) == ("sft" in loss["type"])


def log_odds(mean_logps):
    return (mean_logps.exp() / (1 - mean_logps.exp())).log()


# Each formula takes the margin of the log-ratios (m), the two answers' summed (s) and average (a) log-probabilities,
# and the mean NLL of the chosen tokens.
BY_FORMULA = [
    ({"label_smoothing": 0.2}, lambda m, s, a, nll: -0.8 * logsigmoid(0.1 * m) - 0.2 * logsigmoid(-0.1 * m)),
    ({"rpo_alpha": 0.5}, lambda m, s, a, nll: 0.5 * nll - logsigmoid(0.1 * m)),
    (
        {"type": ["sigmoid", "hinge"], "loss_weights": [2, 3], "rpo_alpha": 0.5},
        lambda m, s, a, nll: 0.5 * nll - 2 * logsigmoid(0.1 * m) + 3 * (1 - 0.1 * m).relu(),
    ),
    ({"reference_free": True}, lambda m, s, a, nll: -logsigmoid(0.1 * (s[0] - s[1]))),
    ({"type": "simpo"}, lambda m, s, a, nll: -logsigmoid(2 * a[0] - 2 * a[1] - 0.5)),
    ({"type": "simpo", "beta": 3, "simpo_gamma": 1}, lambda m, s, a, nll: -logsigmoid(3 * a[0] - 3 * a[1] - 1)),
    ({"type": "orpo", "beta": 0.7}, lambda m, s, a, nll: nll - 0.7 * logsigmoid(log_odds(a[0]) - log_odds(a[1]))),
    ({"type": "cpo"}, lambda m, s, a, nll: nll - logsigmoid(0.1 * (s[0] - s[1]))),
]


@pytest.mark.slow_except("{'type': 'simpo'}")
@pytest.mark.parametrize(("loss", "formula"), BY_FORMULA, ids=[str(loss) for loss, _ in BY_FORMULA])
def test_the_rest_match_their_formulas(loss, formula, saved, make):
    model, tokenizer = oracle.load(saved()), tiny.tokenizer()
    sums = oracle.pair_logps(model, tokenizer, ROWS)
    ratios = sums - oracle.pair_logps(oracle.load(saved(nudge=0.01)), tokenizer, ROWS).detach()
    answers = [[row[side][0]["content"] + "<|im_end|>\n" for side in ("chosen", "rejected")] for row in ROWS]
    lengths = torch.tensor([[len(tokenizer.encode(answer)) for answer in row] for row in answers])
    nll = -sums[:, 0].sum() / lengths[:, 0].sum()
    value = formula(ratios[:, 0] - ratios[:, 1], sums.T, (sums / lengths).T, nll).mean()

    is_free = loss.get("reference_free") or loss.get("type") in ("simpo", "orpo", "cpo")
    line = check(loss, (value.item(), oracle.gradients(value, model)), make, None if is_free else saved(nudge=0.01))
    uses_nll = "rpo_alpha" in loss or loss.get("type") in ("orpo", "cpo")
    assert line.get("nll_loss") == (pytest.approx(nll.item(), rel=1e-5) if uses_nll else None)


def test_aot_evaluates_the_same_in_any_batches(saved, make):
    options = {"train.loss.type": "aot", "ref_model": saved(nudge=0.01)}
    one_batch, row_by_row = (
        make("dpo", ROWS, options | {"evaluation.dataloader.global_batch_size": size}, eval_dataset=ROWS).evaluate()
        for size in (6, 1)
    )
    assert row_by_row == pytest.approx(one_batch, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    "section",
    [{"type": name} for name in (*FAMILY.split(), "exo_pair", "simpo", "orpo", "cpo")]
    + [{"type": "sigmoid", "f_divergence_type": kind} for kind in ("forward_kl", "alpha_divergence")],
    ids=str,
)
def test_certain_and_impossible_answers_stay_finite(section):
    logps = torch.tensor([0.0, -3000.0, -3000.0, 0.0], requires_grad=True)
    scores = AnswerScores(logps, [[1, 1], [1, 1]], torch.full((4,), -5.0))
    loss = build_loss(section)(scores, Totals(2, (2, 2))).loss
    assert loss.isfinite()
    assert torch.autograd.grad(loss, logps)[0].isfinite().all()


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"type": "hinge", "label_smoothing": 0.1}, "train.loss.label_smoothing: it means nothing for hinge"),
        (
            {"type": "apo_zero", "f_divergence_type": "js_divergence"},
            "f_divergence_type: it means nothing for apo_zero",
        ),
        ({"type": "simpo", "ld_alpha": 0.5}, "train.loss.ld_alpha: it means nothing for simpo"),
        ({"type": "sft", "ld_alpha": 0.5}, "train.loss.ld_alpha: it means nothing for sft"),
        ({"desirable_weight": 2}, "train.loss.desirable_weight: it means nothing for sigmoid"),
        ({"f_alpha_divergence_coef": 0.3}, "f_alpha_divergence_coef needs f_divergence_type"),
        ({"type": "robust", "label_smoothing": 0.5}, "train.loss.label_smoothing: should be less than 0.5"),
        ({"type": "exo_pair", "label_smoothing": 0}, "exo_pair is infinite with label_smoothing 0"),
        ({"loss_weights": [1, 2]}, "train.loss.loss_weights: it weighs a list of types"),
        ({"type": ["ipo", "hinge"], "label_smoothing": 0.1}, "it means nothing for ipo or hinge"),
        ({"type": ["ipo", "hinge"], "loss_weights": [1]}, "one weight for each of the 2 types"),
        ({"type": ["ipo", "hinge"], "loss_weights": [1, -1]}, "loss_weights: should be greater than or equal to 0"),
        ({"type": ["ipo", "hinge"], "betta": 1}, "train.loss.betta: unknown key. Did you mean 'beta'?"),
        ({"type": ["ipo", "hing"]}, "'hing' is not in LOSSES. Did you mean 'hinge'?"),
        ({"type": ["ipo", "aot"], "f_divergence_type": "forward_kl"}, "f_divergence_type: it means nothing for aot"),
        ({"type": ["ipo", "ipo"]}, "a loss is listed twice"),
        ({"type": ["ipo", "simpo"]}, "'simpo' cannot be mixed"),
        ({"type": ["ipo", "kto"]}, "'kto' cannot be mixed"),
        ({"type": []}, "train.loss.type: missing"),
        ({"type": "kto"}, "'kto' is no PreferenceLoss"),
    ],
)
def test_a_combination_that_means_nothing_is_refused(loss, message, make):
    with pytest.raises(ConfigError, match=re.escape(message)):
        make("dpo", ROWS, {"train.loss": loss})


@pytest.mark.parametrize("loss", [{"type": "orpo"}, {"reference_free": True}])
def test_a_reference_that_would_not_be_used_is_refused(loss, saved, make):
    with pytest.raises(ConfigError, match=r"ref_model: the loss .* uses no reference"):
        make("dpo", ROWS, {"train.loss": loss, "ref_model": saved()})


def test_options_that_ask_for_nothing_are_accepted(make):
    loss = {"type": "apo_zero", "label_smoothing": 0.0, "f_divergence_type": "reverse_kl", "loss_weights": None}
    assert make("dpo", ROWS, {"train.loss": loss}).cfg.train.loss.keys() == {
        *("type", "beta", "reference_free", "rpo_alpha", "ld_alpha", "nll_average")
    }


def test_the_written_config_of_a_mix_keeps_each_losss_own_default(make):
    first = make("dpo", ROWS, {"train.loss.type": ["sigmoid", "exo_pair"]}, work_dir="run")
    first.train()
    second = make("dpo", ROWS, {"train.loss": json.loads(Path("run/config.json").read_text())["train"]["loss"]})
    assert [member.label_smoothing for member in second.objective.criterion.members] == [0, 1e-3]
    assert second.cfg.train.loss == first.cfg.train.loss
    with pytest.raises(UserError, match=r"train\.loss\.label_smoothing: was null, now 0\.1"):
        make("dpo", ROWS, {"train.loss": dict(first.cfg.train.loss) | {"label_smoothing": 0.1}}, work_dir="run").train()
