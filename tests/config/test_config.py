import copy
import pickle
import re
from pathlib import Path

import pytest

from framework import Config, UserError
from framework.config import parse_overrides

CONTENT = {"train": {"optimizer": {"type": "AdamW", "lr": 1e-4}, "hooks": [{"type": "A"}], "work_dir": "数据"}}
JSON = '{"train": {"optimizer": {"type": "AdamW", "lr": 1e-4},\n"hooks": [{"type": "A"}], "work_dir": "数据"}}'
YAML = "train:\n  optimizer: {type: AdamW, lr: 1e-4}\n  hooks:\n  - type: A\n  work_dir: 数据\n"


@pytest.mark.parametrize(("name", "text"), [("c.json", JSON), ("c.yaml", YAML), ("c.yml", JSON)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_reading(name, text, encoding, newline):
    Path(name).write_text(text, encoding=encoding, newline=newline)
    assert Config.from_file(name).to_dict() == CONTENT


@pytest.mark.parametrize("name", ["c.json", "c.yaml"])
def test_what_is_dumped_reads_back(name):
    content = CONTENT | {"texts": ["1e-4", "007", "no", "null"]}
    Config(content).dump(name)
    assert Config.from_file(name).to_dict() == content


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{\n"a": 1\n"b": 2}', "c.json, line 3"),
        ("c.yaml", "a: 1\n b: 2", "c.yaml, line 2"),
        ("c.json", '{"lr": 1, "lr": 2}', "'lr'"),
        ("c.yaml", "lr: 1\nlr: 2", "'lr'"),
        ("c.json", "[1]", "a config is an object"),
        ("c.json", "// note\n{}", "at '// note'"),
        ("c.yaml", "a:\n\tb: 2", "at '\\tb: 2'"),
        ("c.json", "", "a config is an object"),
        ("c.json", None, "c.json: cannot read the file"),
    ],
)
def test_a_broken_file_is_named(name, text, message):
    if text is not None:
        Path(name).write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        Config.from_file(name)


def test_a_missing_key_raises_unless_asked_for_safely():
    cfg = Config(CONTENT)
    assert cfg.train.hooks[0].type == cfg.safe_get("train.hooks[0].type") == "A"
    assert cfg.safe_get("train.hooks[1].type", 7) == cfg.safe_get("train.work_dir.x", 7) == 7
    with pytest.raises(AttributeError, match="Did you mean 'optimizer'"):
        _ = cfg.train.optimiser
    with pytest.raises(KeyError):
        cfg["model"]


def test_copies_are_independent():
    cfg = Config(CONTENT)
    for other in (copy.deepcopy(cfg), pickle.loads(pickle.dumps(cfg)), Config(cfg)):
        other.train.hooks[0].type = "B"
        assert other.train.optimizer.lr == 1e-4
    assert cfg.to_dict() == CONTENT


def test_overrides_are_json_or_else_text():
    cfg = Config(CONTENT)
    given = ["train.optimizer.lr=2e-5", "train.hooks.0.type=B", "train.work_dir=a=b", 'model.lora={"r": 4}']
    cfg.merge_from_dict(parse_overrides(given))
    assert cfg.to_dict() == {
        "train": {"optimizer": {"type": "AdamW", "lr": 2e-5}, "hooks": [{"type": "B"}], "work_dir": "a=b"},
        "model": {"lora": {"r": 4}},
    }
    with pytest.raises(UserError, match=r"dotted\.key=value"):
        parse_overrides(["train.seed"])
    with pytest.raises(UserError, match="cannot set 'x'"):
        cfg.merge_from_dict({"train.work_dir.x": 1})


def test_a_section_is_merged_unless_it_names_another_type():
    cfg = Config(CONTENT)
    cfg.merge_from_dict({"train.optimizer": {"eps": 1.0}})
    assert cfg.train.optimizer == {"type": "AdamW", "lr": 1e-4, "eps": 1.0}
    cfg.merge_from_dict({"train.optimizer": {"type": "SGD"}})
    assert cfg.train.optimizer == {"type": "SGD"}
