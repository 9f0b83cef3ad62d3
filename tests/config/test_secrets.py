"""A secret reaches its component, and nothing that is stored, shown, tracked or compared."""

import copy
import json
import pickle
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from framework import HOOKS, LOSSES, REWARDS, Config, UserError, build_trainer
from framework.cli import main
from framework.config import Checker, Secret, VllmEngine
from framework.config.frozen import as_json
from framework.config.recipe import differences
from framework.core.owned import Record
from framework.core.secret import PLACEHOLDER, hidden, marked, without_secrets
from framework.hooks import Hook, tracker_clients
from framework.losses import LikelihoodLoss
from framework.rl.vllm import VllmClient
from framework.trainers import SftTrainer
from tests.support.online import ROLLOUT, prompts
from tests.support.runs import KillBefore, Killed, chats, write_jsonl
from tests.support.vllm_mock import VllmServer

HOLDERS = [
    *({name: "{}"} for name in ("api_key", "apiKey", "OPENAI_API_KEY", "api_key_2", "hub_token", "token", "key")),
    *({name: "{}"} for name in ("password", "client_secret", "aws_secret_access_key", "judge_token", "judge_key")),
    *({name: "{}"} for name in ("pass", "db_pass", "github_pat", "smtp_pw")),
    {"proxy": "me:{}@proxy.example:3128"},
    {"command": "curl -u me:{} judge.example"},
    {"options": '{"model": "a", "api_key": "{}"}'},
    {"url": "postgresql://me:p@ss/{}#9@db.example/rows"},
    {"notify": "https://chat.example/bot123:AA0123456789{}/send"},
    {"api_keys": ["{}", "{}"]},
    {"auth": {"user": "me", "pass": "{}"}},
    {"client": {"default_headers": {"X-Tenant": "{}"}}},
    {"headers": [["Authorization", "Bearer {}"]]},
    {"headers": ["X-Api-Key: {}"]},
    {"env": [{"name": "API_KEY", "value": "{}"}]},
    {"url": "https://me:{}@judge.example/v1"},
    {"url": "https://{}@judge.example/v1"},
    {"url": "redis://:a/b@{}@cache.example:6379/0"},
    {"url": "https://judge.example/v1?model=a&access_token={}&n=1"},
    {"urls": ["https://files.example/a?X-Amz-Signature={}", "https://files.example/b?sig={}"]},
    {"dsn": "host=db;user=me;password={};port=5"},
    {"command": ["serve", "--api-key", "{}", "--port", "80"]},
    {"command": "serve --token {} --port 80"},
    {"notify": "https://hooks.slack.com/services/T0/B0/{}"},
    {"anything": "sk-proj-0123456789{}"},
]
PLAIN = {
    **{"max_tokens": 8, "max_token": 8, "new_tokens": ["<a>", "abcdefgh12"], "eos_token": "endoftext", "token": "yes"},
    **{"metric_key": "val_ndcg@10", "answer_key": "A1", "key": "final_answer", "call_token": "<|tool_call|>"},
    **{"api_key_env": "OPENAI_API_KEY", "token_file": "token.txt", "use_auth_token": True, "api_key": None},
    **{"password": "", "secret_word": "crane", "tokenizer": "acme/tiny-2024", "rank_pattern": {"self.key": 4}},
    **{"url": "http://host:8000/v1?model=a", "data": "hf://datasets/acme/set@v2", "val": {"auth": "auth.jsonl"}},
    **{"reward_key": "ScoreV2", "judge_key": "rm_v2_score", "sets_key": "gsm8k_top5", "first_pass": "draft"},
    **{"image": "python:3.12@sha256:0a1b", "mail": "mailto:me", "example": '{"answer": "12"}'},
    "headers": {"Content-Type": "application/json"},
    "chat_template": "{% set api_key=messages0 %}",
    "schema": {"properties": {"password": {"type": "string"}}},
}


def holding(holder, secret):
    return json.loads(json.dumps(holder).replace("{}", secret))


def files_with(text, folder="."):
    return [str(path) for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize("holder", HOLDERS, ids=json.dumps)
def test_a_secret_is_hidden_and_not_compared(holder):
    old = holding(holder, "Zq7x4Jw91Lm")
    new = marked(holding(holder, "Vt3b8Hc52Rn"))
    assert "Zq7x" not in json.dumps([hidden(old), without_secrets(old)])
    assert PLACEHOLDER not in json.dumps(without_secrets(old))
    assert hidden(hidden(old)) == hidden(old)
    for kept in (new, copy.deepcopy(new), pickle.loads(pickle.dumps(new))):
        assert kept == holding(holder, "Vt3b8Hc52Rn")
        assert "Vt3b" not in repr(kept)
    for stored in (old, hidden(old)):
        assert differences([stored], [new], "train.rewards") == []
        (change,) = differences([stored | {"weight": 1}], [new | {"weight": 2}], "train.rewards")
        assert "Zq7x" not in str(change)
        assert "Vt3b" not in str(change)


def test_other_settings_are_kept():
    assert hidden(PLAIN) == without_secrets(PLAIN) == PLAIN


@pytest.mark.parametrize(
    ("before", "now", "is_change"),
    [
        ({"url": "http://a/v1"}, {"url": "http://me:pw@a/v1?token=t"}, False),
        ({"url": "http://me:pw@a/v1"}, {"url": "http://me:pw@b/v1"}, True),
        ({"url": "http://a?token=t&model=x"}, {"url": "http://a?token=t&model=y"}, True),
        ({"api_key": None}, {"api_key": "k"}, False),
        ({"n": 1}, {"n": 1, "password": 1234}, False),
        ({"options": {"api_key": "k"}}, {"options": {"n": 1}}, True),
    ],
)
def test_what_is_around_a_secret_is_compared(before, now, is_change):
    assert bool(differences([before], [now], "train.rewards")) == is_change


@dataclass(frozen=True)
class Licence:
    code: Secret = "default-9Kd02Lq"


@dataclass(frozen=True)
class Keys:
    licence: Licence = field(default_factory=Licence)


class Licensed(SftTrainer):
    extra_keys = Keys


@pytest.fixture
def job(saved):
    """Returns the config of a run whose loss and hook hold `secret`, and notes what these are given."""

    @LOSSES.register_module(module_name="remote")
    class Remote(LikelihoodLoss):
        def __init__(self, api_key: str, url: str, ticket: Secret | None = None):
            config.received = [api_key, url, ticket]

        def per_token(self, logps):
            return -logps

    @HOOKS.register_module(module_name="Notify")
    class Notify(Hook):
        def __init__(self, headers: dict[str, str]):
            self.headers = headers

    def config(secret):
        loss = {"type": "remote", "api_key": secret, "url": f"https://me:{secret}@a.example"}
        train = {"loss": loss, "hooks": [{"type": "Notify", "headers": {"X-Login": secret}}], "max_iters": 2}
        data = {"train": write_jsonl("chats.jsonl", chats(2))}
        return Config({"device": "cpu", "model": saved(), "dataset": data, "train": train | {"work_dir": "run"}})

    return config


@pytest.mark.slow
def test_a_run_writes_no_secret_and_resumes_with_another(job, espalier, monkeypatch, capsys):
    tracked = []

    class Tracker(tracker_clients.TrackedRun):
        id = "one"

        def __init__(self, folder, config, run_id):
            tracked.append(config)

    monkeypatch.setitem(tracker_clients.CLIENTS, "mlflow", Tracker)
    options = {"train.logging.report_to": "mlflow", "train.loss.ticket": "Old5ticket"}
    with pytest.raises(Killed):
        Licensed(cfg_file=job("Old5Xk29Pq"), cfg_options=options, callbacks=KillBefore(2)).train()
    assert job.received == ["Old5Xk29Pq", "https://me:Old5Xk29Pq@a.example", "Old5ticket"]
    trainer = Licensed(cfg_file=job("New7Bd41Ws"), cfg_options=options | {"train.loss.ticket": "New7ticket"})
    trainer.train()
    assert trainer.cfg.train.licence.code == "default-9Kd02Lq"
    assert trainer.cfg.safe_get("train.loss.api_key") == "New7Bd41Ws"
    shown = [capsys.readouterr().err, repr(trainer.cfg), json.dumps(tracked)]
    assert "resuming from" in shown[0]
    assert espalier("report", "run")[0] == espalier("export", "run", "exported")[0] == 0
    assert len(tracked) == 2
    for secret in ("Old5", "New7", "9Kd02Lq"):
        assert files_with(secret) == [text for text in shown if secret in text] == []

    assert as_json(Licensed(cfg_file=trainer.cfg).cfg) == as_json(trainer.cfg)
    with pytest.raises(UserError, match=r"train\.hooks\[0\]\.headers\.X-Login: it had a secret") as caught:
        Licensed(cfg_file="run/config.json")
    keys = [problem.partition(":")[0] for problem in caught.value.problems]
    Licensed(cfg_file="run/config.json", cfg_options=dict.fromkeys(keys, "Third"))
    assert job.received == ["Third"] * 3


@pytest.mark.slow
def test_a_run_that_stored_its_secret_resumes_with_another_and_passes_it_on_to_nothing(job, espalier):
    with pytest.raises(Killed):
        build_trainer(default_args={"cfg_file": job("Old5Xk29Pq"), "callbacks": KillBefore(2)}).train()
    trainer = build_trainer(default_args={"cfg_file": job("New7Bd41Ws")})
    checkpoint = trainer.folder.checkpoints.latest()
    state = checkpoint.state | {
        "config": json.loads(json.dumps(checkpoint.state["config"]).replace(PLACEHOLDER, "Was3"))
    }
    shutil.move(checkpoint.path, "tensors")

    def copy_tensors(folder):
        shutil.copytree("tensors", folder, ignore=shutil.ignore_patterns("state.json"), dirs_exist_ok=True)

    trainer.folder.checkpoints.save(1, state, copy_tensors, None)
    for name in ("config.json", "identity.json"):
        Record.read(Path("run")).write(name, Path("run", name).read_text().replace(PLACEHOLDER, "Was3"))
    assert espalier("report", "run", "-o", "page.html")[0] == espalier("export", "run", "exported")[0] == 0
    assert "Was3" not in Path("page.html").read_text()
    assert trainer.train()["step"] == 2
    assert files_with("Was3", "exported") == []
    assert files_with("Was3", "run") == ["run/checkpoints/step-00000001/state.json"]


@pytest.mark.slow
def test_a_reward_function_may_declare_a_secret(make):
    @REWARDS.register_module(module_name="judge")
    def judge(completions, ticket: Secret):
        return [1.0] * len(completions)

    trainer = make("grpo", [{"prompt": "the"}], {"train.rewards": {"type": "judge", "ticket": "Rw8ticket"}})
    assert trainer.cfg.train.rewards[0]["ticket"] == "Rw8ticket"
    assert "Rw8" not in json.dumps(trainer.cfg.to_dict())


@pytest.mark.slow
def test_a_rewards_key_may_be_rotated(make):
    received = set()

    @REWARDS.register_module(module_name="judge")
    def judge(completions, api_key):
        received.add(api_key)
        return [float(index % 2) for index in range(len(completions))]

    for steps, key in enumerate(("Rk1Gh62Tm", "Rk2Uy75Xe"), start=1):
        options = {"train.rewards": {"type": "judge", "api_key": key}, "train.rollout": ROLLOUT}
        make("grpo", prompts(2), options | {"train.max_iters": steps}, work_dir="run").train()
    assert received == {"Rk1Gh62Tm", "Rk2Uy75Xe"}
    assert [files_with(key) for key in received] == [[], []]


def test_a_components_error_does_not_show_its_secret():
    def connect(login: Secret):
        raise ValueError(f"{login} is refused by http://a.example/?key=q1")

    checker = Checker()
    with checker.at("judge"):
        connect(**checker.section(connect, {"login": "Er6Lk20Vb"}, "judge"))
    assert checker.problems == [f"judge: {PLACEHOLDER} is refused by http://a.example/?key={PLACEHOLDER}"]


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("c.json", '{"train": {"hooks": {"api_key": "Ms4a"}}}', []),
        ("c.json", '{"train": {"api_key": "Ms4b-0123456789" "seed": 1}}', []),
        ("c.json", '{"train": {"api_key" "Ms4c"}}', []),
        ("c.yaml", "train:\n  password: *Ms4d0123456\n", []),
        ("c.yaml", "train: {rollout: {engine: 'ftp://me:Ms4e@a'}}", []),
        ("c.json", '{"train": {"loss": {"api_key": "Ms4f"}}}', ["train.loss.api_key.x=1"]),
        ("c.json", "{}", ["--hub_token", "Ms4g"]),
        ("c.json", "{}", ["--api-key=Ms4h"]),
    ],
)
def test_a_mistake_beside_a_secret_does_not_show_it(name, text, arguments, capsys):
    Path(name).write_text(text)
    try:
        status = main(["train", name, *arguments])
    except SystemExit as error:
        status = error.code
    assert status == 2
    assert "Ms4" not in capsys.readouterr().err


def test_an_unexpected_error_is_printed_without_secrets(monkeypatch, capsys):
    def fail(arguments):
        raise RuntimeError(f"wrong key {Secret('Tb2Nn83Zc')}")

    monkeypatch.setattr("framework.cli.examples.run", fail)
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(RuntimeError) as caught:
        main(["examples"])
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert capsys.readouterr().err.endswith(f"RuntimeError: wrong key {PLACEHOLDER}\n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.sh", "swift sft --model acme/tiny --dataset a.jsonl --hub_token Cv1a --swanlab_token 'Cv1$b'"),
        ("job.sh", "trl sft --model_name_or_path acme/tiny --hub_token $HF_TOKEN --server http://me:Cv1c@a.example"),
        ("job.yaml", "model_name_or_path: acme/tiny\nstage: sft\nhf_hub_token: Cv1d\nswanlab_api_key: 91234\nseed:\n"),
    ],
)
def test_convert_prints_no_secret(name, text, espalier):
    Path(name).write_text(text)
    status, out, err = espalier("convert", name)
    assert (status, "hub_token" in err) == (0, True)
    assert "Cv1" not in out + err
    assert "91234" not in err


def test_a_servers_token_is_sent_and_not_shown(saved):
    server = VllmServer(saved())
    server.fault = lambda route: (403, {"error": route})
    try:
        with pytest.raises(Exception, match="status 403") as caught:
            VllmClient(VllmEngine("vllm", server.url.replace("//", "//me:Sv9a@") + "/v1?token=Sv9b")).check()
    finally:
        server.shutdown()
        server.server_close()
    assert server.routes == ["/reset_prefix_cache?token=Sv9b"]
    assert "Sv9" not in str(caught.value)
