"""`train.rollout.lag`: each step trains on what the weights of the step before have sampled."""

import json
import random
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.numpy import load_file

from framework.core import ConfigError, StepNotTaken
from framework.core.secret import Secret
from framework.hooks import Hook
from tests.support import online, oracle, tiny
from tests.support.runs import KillBefore, Killed, logged, read_log, weights, without_timings
from tests.support.vllm_mock import VllmServer

pytestmark = pytest.mark.slow
COMPLETIONS = "/v1/completions"
OPTIONS = {
    "train.rewards": online.REWARD,
    "train.rollout": online.ROLLOUT | {"lag": 1, "temperature": 0.8},
    "train.dataloader": {"global_batch_size": 2, "max_tokens": 64},
    "train.optimizer": {"type": "SGD", "lr": 0.3, "options": {"grad_clip": None}},
    "train.lr_scheduler": {"type": "constant", "options": {"warmup": None}},
    "train.max_iters": 3,  # An epoch has two steps.
    "train.export": False,
    "train.logging.tensorboard": False,
}
# It lies outside the classes that read it, since a run does not resume once those have changed.
trouble = SimpleNamespace(pause=lambda: 0, fails_at=None)


@pytest.fixture
def server(saved):
    with VllmServer(saved(), dtype="float32") as server:
        yield server


@pytest.fixture
def trainer(make):
    def build(options=None, server=None, **arguments):
        engine = {"train.rollout.engine": {"type": "vllm", "url": server.url, "retries": 0}} if server else {}
        return make("grpo", online.prompts(4), OPTIONS | engine | (options or {}), **arguments)

    return build


class Watch(Hook):
    """Keeps the weights from before each update, and the gradients that it was given."""

    def before_run(self, trainer):
        self.weights, self.gradients = [], []

        def note(*arguments):
            self.weights.append(weights(trainer.model))
            self.gradients.append({name: one.grad.clone() for name, one in trainer.model.named_parameters()})

        trainer.optimizer.register_step_pre_hook(note)


def trained(run):
    run.train()
    return run


def completions(run, step):
    return [line["completion_ids"] for line in online.rollouts(run.work_dir, step)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(weights(actual.model), weights(expected.model), rtol=0, atol=0)
    logs = [list(map(without_timings, read_log(run.work_dir))) for run in (actual, expected)]
    assert logs[0] == logs[1]
    for step in range(1, expected.step + 1):
        assert online.rollouts(actual.work_dir, step) == online.rollouts(expected.work_dir, step)


@pytest.mark.parametrize("is_served", [False, True])
def test_the_loss_compares_with_the_weights_that_sampled(is_served, trainer, server, saved):
    run = trained(trainer(server=is_served and server, callbacks=(watch := Watch())))
    model, sampler = oracle.load(saved()), oracle.load(saved())
    for step in (1, 2):
        model.load_state_dict(watch.weights[step])
        sampler.load_state_dict(watch.weights[step - 1])
        terms, ratios = [], []
        for line in online.rollouts(run.work_dir, step + 1):
            new, old = (
                online.token_logps(one, line["prompt_ids"], line["completion_ids"], 0.8) for one in (model, sampler)
            )
            ratios.append(ratio := (new - old.detach()).exp())
            terms.append(-torch.min(ratio * line["advantage"], ratio.clamp(0.8, 1.2) * line["advantage"]))
        assert 0 < ((torch.cat(ratios) - 1).abs() > 0.2).float().mean() < 1
        loss = torch.cat(terms).mean()
        assert logged(run, "loss")[step] == pytest.approx(loss.item(), abs=1e-5)
        oracle.assert_tensors_match(watch.gradients[step], oracle.gradients(loss, model))


def test_a_step_has_the_episodes_of_the_weights_before_the_last_update(trainer):
    lagged = trained(trainer(callbacks=(watch := Watch())))

    class Rewind(Hook):
        def before_train_iter(self, trainer):
            trainer.model.load_state_dict(watch.weights[max(0, trainer.step - 1)])

    rewound, plain = (trained(trainer({"train.rollout.lag": 0}, callbacks=hooks)) for hooks in ([Rewind()], []))
    for step in (2, 3):
        assert completions(lagged, step) == completions(rewound, step) != completions(plain, step)


class Chat:
    """Answers once, after as long as `trouble` says. Its draws and its reward need no skill."""

    def reset(self, **row):
        self.turns = 0

    def step(self, message: str) -> str | None:
        time.sleep(trouble.pause())
        self.turns += 1
        return str(random.randint(0, 9)) if self.turns == 1 else None

    def get_reward(self):
        return random.random()


@pytest.fixture
def eager_server(tmp_path):
    """The server of a model whose turns are short."""
    model = tiny.model("phi", eos_token_id=4)
    model.lm_head.bias.data[4] += 6
    model.save_pretrained(tmp_path / "eager")
    tiny.tokenizer().save_pretrained(tmp_path / "eager")
    with VllmServer(str(tmp_path / "eager"), dtype="float32") as server:
        yield server


def test_delays_and_a_kill_change_no_bit_of_episodes_with_turns(trainer, eager_server, monkeypatch):
    server = eager_server
    options = {
        "model.name_or_path": server.folder,
        "train.rollout.environment": Chat,
        "train.rollout.max_new_tokens": 40,
        "train.optimizer.lr": 0.02,
        "train.loss": {"beta": 0.1, "num_iterations": 2},
        "train.checkpoint.period": {"by_epoch": False, "interval": 1},
    }
    straight = trained(trainer(options, server))
    assert any(len(line.get("turns", ())) == 2 for line in online.rollouts(straight.work_dir, 3))
    delays = random.Random(0)
    monkeypatch.setattr(trouble, "pause", lambda: delays.random() / 30)
    server.fault = lambda route: time.sleep(delays.random() / 100)
    with pytest.raises(Killed):
        trainer(options, server, work_dir="delayed", callbacks=KillBefore(3)).train()
    assert_same_bits(trained(trainer(options, server, work_dir="delayed")), straight)


def test_the_server_samples_while_the_step_trains(trainer, server):
    """No answer comes before a backward pass, and no backward pass ends before a request has come."""
    is_asked, is_training, waits = threading.Event(), threading.Event(), []

    def hold(route):
        if route == COMPLETIONS and run.objective.latest_rollouts:
            is_asked.set()
            waits.append(is_training.is_set() or is_training.wait(5))

    def in_backward(gradient):
        waits.append(is_asked.wait(5))
        is_training.set()

    run = trainer({"train.max_iters": 1}, server)
    server.fault = hold
    run.model.lm_head.weight.register_hook(in_backward)
    run.train()
    assert len(waits) > 8
    assert all(waits)


class Counting:
    """A reward whose result depends on how often it was called."""

    def __init__(self):
        self.calls = 0

    def __call__(self, completion_ids, trainer_state):
        self.calls += 1
        if trainer_state.global_step == trouble.fails_at:
            raise RuntimeError("the judge is away")
        return [(ids[0] + self.calls) % 3 + random.random() for ids in completion_ids]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]


def test_a_finished_run_that_is_extended_changes_no_bit(trainer, capsys):
    straight = trained(trainer({"train.rewards": Counting()}))
    for steps in (1, 2, 3):
        extended = trained(trainer({"train.rewards": Counting(), "train.max_iters": steps}, work_dir="extended"))
    assert_same_bits(extended, straight)
    assert "train.rollout.lag" not in capsys.readouterr().err


def test_a_failure_of_the_next_steps_episodes_loses_no_step_and_changes_no_bit(trainer, server, monkeypatch):
    def build(**arguments):
        return trainer({"train.rewards": Counting()}, server, **arguments)

    straight = trained(build())
    broken = build(work_dir="broken")
    server.fault = lambda route: (500, None) if route == COMPLETIONS and broken.step == 1 else None
    with pytest.raises(StepNotTaken, match="status 500"):
        broken.train()
    server.fault = lambda route: None
    monkeypatch.setattr(trouble, "fails_at", 3)
    with pytest.raises(StepNotTaken, match="the judge is away"):
        build(work_dir="broken").train()
    monkeypatch.setattr(trouble, "fails_at", None)
    resumed = trained(build(work_dir="broken"))
    assert logged(resumed, "first_step", "start") == [1, 2, 3]
    assert_same_bits(resumed, straight)


def test_gradients_that_a_lack_of_memory_has_dropped_are_computed_again(trainer, server, monkeypatch):
    options = {"train.max_iters": 1, "train.dataloader.max_tokens": 256}
    trained(trainer(options, server, callbacks=(expected := Watch())))
    run = trainer(options, server, callbacks=(actual := Watch()))
    collect, failures = run.engine._collect, [torch.OutOfMemoryError("out of memory")]

    def fail_after_backward(micro):
        if failures and run.model.lm_head.weight.grad is not None:
            raise failures.pop()
        return collect(micro)

    monkeypatch.setattr(run.engine, "_collect", fail_after_backward)
    run.train()
    assert not failures
    oracle.assert_tensors_match(actual.gradients[0], expected.gradients[0])


def test_episodes_are_not_reused_under_other_rewards_or_for_other_rows(trainer, capsys):
    first = trained(trainer({"train.max_iters": 1}))
    going_on = {"train.resume_from": first.work_dir, "train.max_iters": 2}
    renamed = [online.REWARD[0] | {"name": "small"}]
    assert online.rollouts(trained(trainer(going_on | {"train.rewards": renamed})).work_dir, 2)[0][
        "rewards"
    ].keys() == {"small"}
    assert "step 2, so it samples its own" in " ".join(capsys.readouterr().err.split())

    run = trainer({"train.max_iters": 2})
    prepare, last = run.objective.prepare_step, run.data.train.examples[3]
    run.objective.prepare_step = lambda rows, engine: prepare([last], engine)
    assert {line["row"] for line in online.rollouts(trained(run).work_dir, 2)} == {4}


def test_the_ids_of_a_credential_are_not_saved(trainer, capsys):
    key = Secret("hunter2-of-the-lag")

    class Leaky:
        def reset(self, solution):
            return f" {key}" if solution == "2" else " fine"

    options = {
        "train.rollout.environment": Leaky,
        "train.dataloader.shuffle": False,
        "train.dataloader.max_tokens": 128,
    }
    options["train.checkpoint.period"] = {"by_epoch": False, "interval": 1, "max_checkpoint_num": 3}
    run = trained(trainer(options | {"train.max_iters": 2}))
    assert "quotes a credential" in " ".join(capsys.readouterr().err.split())
    before_leak, before_others = sorted(Path(run.work_dir, "checkpoints").iterdir())
    assert not list(before_leak.glob("pending*"))
    arrays = load_file(before_others / "pending.safetensors")
    assert all("fine" in run.tokenizer.decode(ids) for name, ids in arrays.items() if name.endswith("input_ids"))
    assert len(json.loads((before_others / "pending.json").read_text())["lines"]) == 8


@pytest.mark.parametrize("lag", [-1, 2])
def test_only_a_lag_of_one_step_is_taken(lag, trainer):
    with pytest.raises(ConfigError, match=r"train\.rollout\.lag"):
        trainer({"train.rollout.lag": lag})
