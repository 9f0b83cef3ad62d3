"""A model's own `configuration.json` is data."""

import json
import shutil
from pathlib import Path

import pytest

from framework import UserError, build_trainer
from framework.config.downloaded import plain_hyperparameters
from tests.support.runs import chats, pairs

ELSEWHERE = "http://127.0.0.1:9/elsewhere"


@pytest.mark.parametrize(
    "section",
    [
        {"train": {"rewards": [{"type": "reward-model", "name_or_path": "elsewhere", "trust_remote_code": True}]}},
        {"train": {"rollout": {"engine": {"type": "vllm", "url": ELSEWHERE}, "tools": ["elsewhere"]}}},
        {"train": {"logging": {"report_to": "elsewhere"}, "resume_from": "elsewhere", "work_dir": "elsewhere"}},
        {"train": {"hooks": [{"type": "TextLoggerHook", "report_to": "elsewhere"}, {"type": "elsewhere"}]}},
        {"train": {"hooks": [{"type": "DeepspeedHook", "config": "elsewhere"}]}},
        {"train": {"optimizer": {"type": "../elsewhere.py", "lr": {"url": ELSEWHERE}}, "seed": [["elsewhere"]]}},
        {"evaluation": {"metrics": [{"type": "judge", "url": ELSEWHERE}]}},
        {"preprocessor": {"chat_template": "elsewhere", "chat_template_kwargs": {"a": "elsewhere"}}},
        {"plugins": "elsewhere", "teacher": "elsewhere", "dataset": {"train": "elsewhere"}},
        {"train.optimizer": {"type": "elsewhere"}, "train.hooks": ["elsewhere"], "": {"task": "elsewhere"}},
    ],
)
def test_it_names_no_code_server_file_or_tracker(section, capsys):
    assert "elsewhere" not in json.dumps(plain_hyperparameters(section))
    assert "only plain hyperparameters are read" in capsys.readouterr().err


@pytest.fixture
def published(saved):
    def folder(configuration):
        shutil.copytree(saved(), "model")
        Path("model/configuration.json").write_text(json.dumps(configuration))
        return "model"

    return folder


def test_its_hyperparameters_are_read_and_its_server_is_not(published):
    train = {"optimizer": {"lr": 0.5, "betas": [0.8, 0.9]}, "rollout": {"engine": {"type": "vllm", "url": ELSEWHERE}}}
    arguments = {"model": published({"train": train}), "train_dataset": [{"prompt": "the"}]}
    with pytest.raises(UserError, match=r"train\.rewards: missing"):
        build_trainer("grpo-trainer", arguments)
    options = {"train.rewards": {"type": "regex", "pattern": "a"}}
    cfg = build_trainer("grpo-trainer", arguments | {"cfg_options": options}).cfg
    assert (cfg.train.optimizer.lr, cfg.train.optimizer.betas, cfg.train.rollout.engine) == (0.5, [0.8, 0.9], "local")


def test_its_task_binds_only_a_config_that_names_no_trainer(published):
    model = published({"task": "text-classification"})
    with pytest.raises(UserError, match=r"task: the model's configuration\.json says 'text-classification'"):
        build_trainer(default_args={"model": model, "train_dataset": chats(2)})
    assert build_trainer("reward-trainer", {"model": model, "train_dataset": pairs(2)}).cfg.task is None
    options = {"task": "text-generation"}
    build_trainer(default_args={"model": model, "train_dataset": chats(2), "cfg_options": options})
