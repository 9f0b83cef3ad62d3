"""Scripts and configs that were written for ModelScope."""

import json
import math
from pathlib import Path

import pytest
import torch

from framework import TRAINERS, build_parallel, build_trainer
from framework.core import ConfigError
from framework.trainers import SftTrainer
from tests.support import tiny
from tests.support.gpt3 import write_gpt3
from tests.support.runs import chats, logged, write_jsonl

CONFIGURATION = {
    "framework": "pytorch",
    "task": "text-generation",
    "preprocessor": {"type": "text-gen-tokenizer", "sequence_length": 200},
    "model": {"type": "llama2"},
    "pipeline": {"type": "text-generation"},
    "train": {
        "work_dir": "theirs",
        "max_epochs": 3,
        "dataloader": {"batch_size_per_gpu": 1, "workers_per_gpu": 1},
        "optimizer": {"type": "SGD", "lr": 0.01},
        "lr_scheduler": {"type": "StepLR", "step_size": 1, "options": {"lr_strategy": "by_epoch"}},
        "hooks": [
            {"type": "CheckpointHook", "save_strategy": "by_step", "interval": 2, "max_checkpoint_num": 5},
            {"type": "TextLoggerHook", "interval": 2, "by_epoch": True},
            {"type": "IterTimerHook"},
            {"type": "EvaluationHook", "by_epoch": False, "interval": 3},
            {"type": "BestCkptSaverHook", "metric_key": "ppl", "rule": "min", "max_checkpoint_num": 1},
            {"type": "OptimizerHook", "cumulative_iters": 2, "grad_clip": {"max_norm": 2.0}},
            {
                "type": "EarlyStopHook",
                "metric_key": "ppl",
                "rule": "min",
                "early_stop_strategy": "by_step",
                "interval": 3,
            },
        ],
    },
    "evaluation": {"dataloader": {"batch_size_per_gpu": 2, "workers_per_gpu": 1, "shuffle": False}},
}


def folder_with(configuration, folder="model"):
    Path(tiny.save(folder), "configuration.json").write_text(json.dumps(configuration))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", ["command", "model"])
def test_a_configuration_json_with_its_hooks(way, espalier):
    folder, data = folder_with(CONFIGURATION), write_jsonl("chats.jsonl", chats(4))
    if way == "command":
        overrides = f"dataset.train={data}", f"dataset.val={data}", "train.work_dir=run"
        status, _, err = espalier("train", "model/configuration.json", *overrides)
        assert status == 0
        assert "not needed here: IterTimerHook, train.dataloader.workers_per_gpu" in err
    else:
        arguments = {"model": folder, "train_dataset": data, "eval_dataset": data, "work_dir": "run"}
        build_trainer("text-generation-trainer", arguments).train()
    again = build_trainer(default_args={"cfg_file": "run/config.json", "train_dataset": data, "eval_dataset": data})
    assert logged(again, "step") == [2, 4, 6]
    assert logged(again, "lr") == pytest.approx([0.01, 0.001, 0.0001])
    assert logged(again, "step", "eval") == [3, 6]
    assert [path.name[-1] for path in again.folder.checkpoints.paths()] == ["2", "4", "6"]
    assert again.folder.output_best.is_dir()
    assert (again.cfg.preprocessor.max_length, again.cfg.train.optimizer.options.grad_clip.max_norm) == (200, 2.0)


def test_the_script_of_a_gpt3_model_card(hubs, monkeypatch):
    monkeypatch.setenv("ESPALIER_HUB", "modelscope")
    folder = Path(write_gpt3("gpt3"))
    (folder / "configuration.json").write_text(json.dumps({"framework": "pytorch", "model": {"type": "gpt3"}}))
    hubs.publish("modelscope", "damo/gpt3", folder, "v1.3.0")

    def inverse_root(step):
        return (step + 1) ** -0.5

    def modify(cfg):
        cfg.train.lr_scheduler = {"type": "LambdaLR", "lr_lambda": inverse_root, "options": {"by_epoch": False}}
        cfg.train.optimizer = {"type": "AdamW", "lr": 3e-4}
        cfg.train.dataloader = {"batch_size_per_gpu": 2, "workers_per_gpu": 1}
        cfg.train.hooks.append({"type": "MegatronHook"})
        cfg.preprocessor.sequence_length = 16
        cfg.model.checkpoint_model_parallel_size = 1
        cfg.evaluation.metrics = "ppl"
        return cfg

    rows = [{"src_txt": "a b c"}, {"src_txt": "b c"}]
    arguments = {"model": "damo/gpt3", "model_revision": "v1.3.0", "train_dataset": rows, "eval_dataset": rows}
    arguments |= {"max_epochs": 3, "work_dir": "run", "cfg_modify_fn": modify, "device": "gpu", "launcher": None}
    trainer = build_trainer(name="nlp-gpt3-trainer", default_args=arguments)
    trainer.train()
    assert logged(trainer, "lr") == pytest.approx([3e-4 / math.sqrt(step) for step in (1, 2, 3)])


def test_a_models_own_configuration_runs_no_code_and_chooses_no_folder():
    Path("evil.py").write_text("open('ran', 'w')")
    theirs = {"plugins": ["evil.py"], "model": {"trust_remote_code": True}, "train": {"work_dir": "elsewhere"}}
    trainer = build_trainer("trainer", {"model": folder_with(theirs), "train_dataset": chats(2)})
    assert (trainer.work_dir, trainer.source.trust_remote_code, Path("ran").exists()) == ("work_dir", False, False)


def test_a_subclass_overrides_the_wrapper_and_the_evaluation_step(make):
    @TRAINERS.register_module(module_name="echo-trainer")
    class Echo(SftTrainer):
        def to_parallel(self, model):
            return build_parallel({"type": "SingleProcess", "module": torch.nn.Sequential(model)})

        def evaluation_step(self, data):
            outputs = super().evaluation_step(data)
            return {**outputs, "preds": outputs["tgts"]}

    options = {"evaluation.metrics": "text-gen-metric", "evaluation.generation.max_new_tokens": 1}
    trainer = make("echo", chats(2), options, eval_dataset=chats(2))
    trainer.train()
    assert logged(trainer, "rouge-l", "eval") == [1.0]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"train.hooks": [{"type": "CheckpointHook", "push_to_hub": True}]}, {}, r"period\.push_to_hub: unknown key"),
        ({"train.hooks": [{"type": "SparsityHook"}]}, {}, "'SparsityHook' is not in HOOKS"),
        ({"train.dataloader.drop_last": True}, {}, r"drop_last: unknown key"),
        ({"train.lr_scheduler.type": "LambdaLR"}, {}, "LambdaLR needs a function"),
        ({}, {"max_epoch": 2}, "max_epoch: a trainer takes no such argument. Did you mean 'max_epochs'"),
    ],
)
def test_what_has_no_counterpart_is_refused(options, arguments, message, make):
    with pytest.raises(ConfigError, match=message):
        make("sft", chats(2), options, **arguments)


@pytest.mark.parametrize("sign", [{"train.hooks": ["IterTimerHook"]}, {"framework": "pytorch"}])
def test_a_scheduler_whose_pace_would_differ_is_refused(sign, make):
    options = {**sign, "train.lr_scheduler": {"type": "StepLR", "step_size": 2}}
    with pytest.raises(ConfigError, match=r"options\.by_epoch: missing\. .* once an epoch in ModelScope"):
        make("sft", chats(2), options)
    make("sft", chats(2), options | {"train.lr_scheduler.options.by_epoch": True})


@pytest.mark.parametrize(("hook", "last"), [({"patience": 1, "interval": 2}, 4), ({"check_finite": True}, 5)])
def test_early_stopping_at_an_interval_and_at_a_value_that_is_not_finite(hook, last, make):
    @TRAINERS.register_module(module_name="scripted-trainer")
    class Scripted(SftTrainer):
        def evaluate(self):
            return {"score": [0, 9, 5, 10, 4, math.nan, 11, 12][self.step]}

    stopping = {"type": "EarlyStopHook", "metric_key": "score", "rule": "max", **hook}
    options = {"train.max_epochs": 7, "train.hooks": [stopping]}
    trainer = make("scripted", chats(1), options, eval_dataset=chats(1))
    trainer.train()
    assert trainer.step == last
