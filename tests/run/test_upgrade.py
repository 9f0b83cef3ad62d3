"""`upgrade` gives every stored state one form, and a run keeps the defaults that it began with unless it is removed."""

import json
import shutil

import pytest

from framework import UserError, build_trainer
from framework.run.upgrade import upgrade
from tests.released.test_checkpoints import FIXTURES
from tests.support.runs import chats

STATES = sorted(FIXTURES.glob("*/run/checkpoints/*/state.json"))


@pytest.mark.parametrize("path", STATES, ids=lambda path: path.parents[3].name)
def test_a_released_state_gets_every_entry_and_loses_only_the_hashes_of_code(path):
    stored = json.loads(path.read_text())
    state = upgrade(stored, path.parents[2])
    assert stored == json.loads(path.read_text())
    assert state.keys() >= {"budget", "dither", "identity", "keeps_small_updates", "origin", "probe"}
    assert state["identity"].keys() == stored.get("identity", {}).keys() - {"code"}
    assert (state["began_in"], state["keeps_small_updates"]) in [("fp32", False), ("bf16", False)]
    assert upgrade(state, path.parents[2]) == state


def test_a_present_state_keeps_all_that_it_holds(make):
    trainer = make("sft", chats(2))
    trainer.train()
    stored = trainer.folder.checkpoints.latest().state
    state = upgrade(stored, trainer.folder.path)
    assert {key: state[key] for key in stored} == stored
    assert state["began_in"] is state["began_compiled"] is state["users_adapter"] is None


@pytest.fixture
def continued_adapter():
    """Builds the trainer of a released run that continued an adapter at the default rate of full weights."""
    shutil.copytree(FIXTURES / "format_1" / "model", "model")
    shutil.copytree(FIXTURES / "identity_adapter", ".", dirs_exist_ok=True)
    return lambda **arguments: build_trainer(default_args={"cfg_file": "job.json", **arguments})


def test_a_run_that_overwrites_it_gets_todays_default(continued_adapter):
    resumed = continued_adapter()
    defaults = resumed.objective.defaults
    assert resumed.cfg.train.optimizer.lr == defaults.lr
    assert "train.optimizer.lr" in resumed.kept_defaults
    with pytest.raises(UserError, match=r"has taken it from the run .* overwrite=True"):
        resumed.train(overwrite=True)
    assert resumed.folder.checkpoints.latest().state["step"] == 2
    fresh = continued_adapter(overwrite=True, cfg_options={"train.max_iters": 1})
    assert fresh.cfg.train.optimizer.lr == defaults.lora_lr
    assert fresh.train()["step"] == 1


def test_a_rate_that_the_config_gives_is_not_replaced(continued_adapter):
    rate = continued_adapter().objective.defaults.lora_lr
    with pytest.raises(UserError, match=r"train\.optimizer\.lr: was"):
        continued_adapter(cfg_options={"train.optimizer.lr": rate}).train()


@pytest.mark.parametrize(
    ("key", "value"), [("preprocessor.train_turns", "last"), ("model.lora.use_rslora", True), ("dataset.max_rows", 99)]
)
def test_a_run_from_before_a_key_resumes_only_without_it(key, value):
    shutil.copytree(FIXTURES / "format_1" / "model", "model")
    shutil.copytree(FIXTURES / "format_1_lora", ".", dirs_exist_ok=True)
    with pytest.raises(UserError, match=f"{key}: was"):
        build_trainer(default_args={"cfg_file": "job.json", "cfg_options": {key: value}}).train()
