"""A setting that is idle, or may not do what was meant, is named before training. Plug-ins keep their contracts."""

import json
from pathlib import Path

import pytest
import torch

from framework import LOSSES, METRICS, UserError
from framework.config import Config, parse_overrides
from framework.core.log import before_and_after
from framework.losses import LikelihoodLoss, LossOutput, PreferenceLoss, UnpairedLoss
from framework.metrics import Metric
from tests.support import sentences
from tests.support.runs import ROWS, chats


def warnings_of(trainer, capsys):
    trainer.report()
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning:")]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"train.lr_scheduler.options.warmup.warmup_ratio": 0.03}, "and not the share of the run that warms up"),
        ({"train.lr_scheduler.options.warmup": {"warmup_ratio": 0.03, "warmup_iters": 5}}, None),
        ({"evaluation.metrics": "text-gen-metric"}, "'text-gen-metric' will not be measured"),
        ({"evaluation.metrics": "text-gen-metric", "dataset.val_ratio": 0.5}, None),
    ],
)
def test_settings_that_would_not_do_what_was_meant(options, warning, make, capsys, no_weights):
    found = warnings_of(make("sft", chats(2), options), capsys)
    assert [warning in line for line in found] == [True] * bool(warning)


def test_overrides_and_yaml_give_what_was_meant():
    assert parse_overrides(["a=False", "b=True", "c=None", 'd="False"']) == {
        "a": False,
        "b": True,
        "c": None,
        "d": "False",
    }
    Path("job.yaml").write_text("a: 016\nb: 08\nc: 0x10\nd: '016'\nref_model:\n  lora: null\n")
    cfg = Config.from_file("job.yaml")
    assert (cfg.a, cfg.b, cfg.c, cfg.d) == (16, 8, 16, "016")
    Config({"revision": "08"}).dump("again.yaml")
    assert Config.from_file("again.yaml").revision == "08"


@pytest.mark.slow
def test_a_sentence_transformers_folders_tokenizer_arguments_are_applied_or_refused(make):
    from sentence_transformers import SentenceTransformer

    def set_arguments(**arguments):
        path = Path("folder/sentence_bert_config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | arguments))

    sentences.peer(sentences.save("base")).save("folder")
    set_arguments(tokenizer_args={"model_max_length": 9, "truncation_side": "left"})
    rows, options = sentences.triples(4), {"model.name_or_path": "folder", "preprocessor.overflow": "truncate"}
    (trainer := make("embedding", rows, options)).train()
    trained = trainer.engine.forward(trainer.data.train.examples)
    peer = SentenceTransformer(f"{trainer.work_dir}/output", device="cpu")
    assert peer.tokenizer.truncation_side == "left"
    torch.testing.assert_close(peer.encode([row["query"] for row in rows], convert_to_tensor=True), trained.values[::3])
    for section, key in (("config_args", "hidden_act"), ("tokenizer_args", "vocab_file")):
        set_arguments(**{section: {key: "relu"}})
        with pytest.raises(UserError, match=f"it uses {section}.{key}"):
            make("embedding", rows, options)


def test_one_log_line_is_not_both_before_and_after():
    lines = [{"mode": "train", "step": step, "loss": 2.0} for step in (1, 7)]
    assert [before_and_after([line])["training loss"] for line in lines] == [(2.0, None), (None, 2.0)]


@pytest.mark.slow_except("*-per_token-*")
@pytest.mark.parametrize(
    ("kind", "family", "method", "body", "message"),
    [
        (
            "sft",
            LikelihoodLoss,
            "per_token",
            lambda self, x: -x.mean(),
            r"shape \(\)\. .* each label, .* shape \(\d+,\)",
        ),
        (
            "dpo",
            PreferenceLoss,
            "per_pair",
            lambda self, x, y: (y - x).mean(),
            r"each pair, as a tensor of shape \(3,\)",
        ),
        ("dpo", PreferenceLoss, "per_pair", lambda self, x, y: y[:, None] - x, r"returned a tensor of shape \(3, 3\)"),
        ("kto", UnpairedLoss, "per_row", lambda self, x: -x.sum(), r"each row, as a tensor of shape \(3,\)"),
        ("sft", LikelihoodLoss, "__call__", lambda self, x, totals: x.logps.sum(), "must return a LossOutput"),
        (
            "sft",
            LikelihoodLoss,
            "__call__",
            lambda self, x, totals: LossOutput(x.logps),
            r"'loss' as a tensor of shape",
        ),
    ],
)
def test_a_loss_that_breaks_its_contract_is_told_the_shape(kind, family, method, body, message, make):
    LOSSES.register_module(module_name="mine", module_cls=type("Mine", (family,), {method: body}))
    with pytest.raises(UserError, match=message):
        make(kind, ROWS[kind](3), {"train.loss.type": "mine"}).train()


def test_a_metric_that_returns_a_number_is_told_to_name_it(make):
    @METRICS.register_module(module_name="mine")
    class Mine(Metric):
        def add(self, outputs, inputs):
            pass

        def evaluate(self):
            return 0.5

    with pytest.raises(UserError, match=r"Mine\.evaluate returned float\. It must return a dict from names to numbers"):
        make("sft", chats(2), {"evaluation.metrics": "mine"}, eval_dataset=chats(1)).evaluate()
