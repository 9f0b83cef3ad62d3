"""What a resumed run takes over still holds: best values, reference scores, and the weights of a reward model."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForSequenceClassification

from framework import METRICS, REWARDS, UserError
from framework.config.plugins import import_plugins
from framework.core import ConfigError
from framework.core.log import before_and_after
from framework.core.user_code import describe_code, describe_helpers
from framework.metrics import Metric
from framework.run.progress import stateful_parts, states_of
from tests.support import online, tiny
from tests.support.runs import KillBefore, Killed, chats, judged, logged
from tests.support.short_runs import SHORT, last_weights

EVERY_STEP = {"by_epoch": False, "interval": 1}
ONLINE = SHORT | {"train.rollout": {"num_generations": 2, "max_new_tokens": 2, "patience": None}}


@pytest.mark.slow
def test_a_corrected_reward_starts_the_search_anew(make):
    def run(reward, options):
        REWARDS.register_module(module_name="judge", module_cls=reward, force=True)
        watch = {"type": "EarlyStopHook", "metric_key": "reward", "patience": 1}
        options |= ONLINE | {"train.rewards": "judge", "train.hooks": [watch], "evaluation.period": EVERY_STEP}
        options |= {"train.checkpoint.best.metric_key": "reward"}
        trainer = make("grpo", online.prompts(8), options, eval_dataset=online.prompts(1), work_dir="run")
        trainer.train()
        return trainer

    assert run(lambda completions: [9.0] * len(completions), {}).step == 2
    resumed = run(lambda completions: [1.0] * len(completions), {"train.resume_despite": "code"})
    assert (resumed.step, logged(resumed, "value", "best")) == (4, [9, 1])


@pytest.fixture
def watching(make):
    """Trains to `steps` with a watcher of `score`, which the metric `fixed` gives, and returns that watcher."""

    @METRICS.register_module(module_name="fixed")
    class Fixed(Metric):
        def __init__(self, value: float = 5):
            self.value = value

        def add(self, outputs, inputs): ...

        def evaluate(self):
            return {"score": self.value}

    def run(steps, metrics, val=1):
        watch = {"type": "EarlyStopHook", "metric_key": "score", "rule": "max"}
        options = SHORT | {"train.max_iters": steps, "evaluation.metrics": metrics, "train.hooks": [watch]}
        trainer = make("sft", chats(8), options, eval_dataset=chats(val, seed=1), work_dir="run")
        trainer.train()
        return trainer.hooks[-2]

    return run


@pytest.mark.slow
def test_the_best_value_lasts_as_long_as_its_metric_and_rows(watching):
    watching(1, ["fixed"])
    assert watching(2, ["fixed", "ppl"]).stale == 1
    with pytest.raises(ConfigError, match="gives no 'score'"):
        watching(3, ["ppl"])
    assert Path("run/log.jsonl").read_text().count('"mode": "train"') == 2
    lower = [{"type": "fixed", "value": 1}]
    assert watching(3, lower).best == 1
    assert watching(4, lower, val=2).stale == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kto", "distill"])
def test_reference_scores_keep_their_bits_whatever_the_cache_holds(kind, make, saved):
    rows = judged(8) if kind == "kto" else chats(8)
    options = SHORT | {"train.dataloader.global_batch_size": 4, "train.max_epochs": 2}
    options |= {"teacher": saved(seed=1), "train.teacher_top_k": 4} if kind == "distill" else {}
    make(kind, rows, options, work_dir="whole").train()
    with pytest.raises(Killed):
        make(kind, rows, options, work_dir="run", callbacks=KillBefore(3)).train()
    shutil.rmtree("cache")
    if kind == "distill":  # Another run fills the cache again, in other batches.
        make(kind, rows, options | {"train.dataloader.max_tokens": 1, "train.max_epochs": 1}).train()
    make(kind, rows, options, work_dir="run").train()
    assert last_weights("run") == last_weights("whole")


@pytest.mark.slow
def test_a_reward_model_whose_weights_were_replaced_is_named(make, saved):
    def run(options):
        config = AutoConfig.from_pretrained(saved(), num_labels=1)
        AutoModelForSequenceClassification.from_config(config).save_pretrained("judge")
        tiny.tokenizer().save_pretrained("judge")
        options |= ONLINE | {"train.rewards": [{"type": "reward-model", "name_or_path": "judge"}]}
        return make("grpo", online.prompts(4), options, work_dir="run").train()

    run({"train.max_iters": 1})
    with pytest.raises(UserError, match=r"""reward model 'judge' differ\n.*resume_despite='\["train.rewards"\]'"""):
        run({})
    assert run({"train.resume_despite": ["train.rewards"]})["step"] == 2


def test_an_edit_shows_in_a_function_that_a_reward_calls_indirectly():
    def described(score):
        scope = {"__name__": "mine"}
        exec(
            f"def score(): return {score}\ndef grade(): return score()\ndef reward(): return [grade() for _ in 'a']",
            scope,
        )
        return describe_helpers(scope["reward"])

    assert described(1) == described(1) != described(2)


def test_the_state_behind_a_tools_methods_is_kept_once():
    class Shop:
        def __init__(self):
            self.stock = 3

        def buy(self): ...

        def sell(self): ...

        def state_dict(self):
            return {"stock": self.stock}

        def load_state_dict(self, state_dict): ...

    shop = Shop()
    parts = stateful_parts([shop.buy, partial(shop.sell), len])
    assert states_of(parts) == {"Shop.1": '{"stock": 3}'}
    shop.stock = {1}
    with pytest.raises(UserError, match=r"Shop\.state_dict returns what a checkpoint cannot hold"):
        states_of(parts)


@pytest.mark.slow
def test_a_reward_may_use_pydantic_models_that_refer_ahead():
    Path("orders.py").write_text("""
from __future__ import annotations
from pydantic import BaseModel
from framework import REWARDS

class Order(BaseModel):
    items: list[Item]

class Item(BaseModel):
    name: str

@REWARDS.register_module(module_name="valid-order")
def valid_order(completions):
    return [float(bool(Order.model_validate_json(text))) for text in completions]

@REWARDS.register_module(module_name="order-judge")
class Judge(BaseModel):
    later: Later | None = None
    shape: type = Order

    def __call__(self, completions):
        return [0.0] * len(completions)
""")
    import_plugins(["orders.py"])
    names = describe_code(REWARDS.get("valid-order"), REWARDS.get("order-judge")).keys()
    assert names >= {"valid_order", "Judge.__call__"}


@pytest.mark.slow
def test_a_rewards_schema_file_that_was_edited_is_named(make):
    def run(kind, options):
        Path("schema.json").write_text(json.dumps({"type": kind}))
        options |= ONLINE | {"train.rewards": [{"type": "json-schema", "schema": "schema.json"}]}
        return make("grpo", online.prompts(4), options, work_dir="run").train()

    run("object", {"train.max_iters": 1})
    with pytest.raises(UserError, match="a file that a reward reads differs"):
        run("array", {})
    assert run("object", {})["step"] == 2


def test_the_summary_compares_no_values_of_different_validation_rows():
    def evaluated(step, hashes):
        return [{"mode": "start", "val_hashes": hashes}, {"mode": "eval", "step": step, "loss": 9.0 - step}]

    assert before_and_after([*evaluated(0, ["a"]), *evaluated(2, ["a"])]) == {"loss": (9, 7)}
    assert before_and_after([*evaluated(0, ["a"]), *evaluated(2, ["b"])]) == {"loss": (None, 7)}
    assert before_and_after([*evaluated(0, None), *evaluated(2, ["b"])]) == {"loss": (9, 7)}


def test_the_counts_say_when_a_run_was_too_short_for_its_rows(make):
    data = make("sft", chats(8), {"train.dataloader.global_batch_size": 2}).data
    assert data.account_after(4) == data.counts.lines()
    assert data.account_after(1)[-1] == "up to step 1, at most 25% of the used rows have been trained"
