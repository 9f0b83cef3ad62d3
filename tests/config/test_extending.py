"""The key `extends`, and the section `unconverted`."""

import json
from pathlib import Path

import pytest

from framework.config import Config, parse_overrides
from framework.core import ConfigError
from tests.support.runs import chats, write_jsonl


def write(name, config):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(config))
    return name


@pytest.mark.parametrize(
    ("key", "base", "own", "expected"),
    [
        ("train", {"type": "a", "seed": 1}, {"type": "b"}, {"type": "b", "seed": 1}),
        ("train.loss", "simpo", {"beta": 2}, {"type": "simpo", "beta": 2}),
        ("train.loss", {"type": "simpo", "beta": 2}, "simpo", {"type": "simpo", "beta": 2}),
        ("train.loss", {"type": "simpo", "gamma": 2}, "ipo", "ipo"),
        ("train.loss", {"type": "simpo", "gamma": 2}, {"type": "ipo"}, {"type": "ipo"}),
        ("train.export", False, {"dtype": "fp32"}, {"enabled": False, "dtype": "fp32"}),
        ("train.export", {"dtype": "fp32"}, False, {"enabled": False, "dtype": "fp32"}),
        ("train.hooks", ["a"], ["b"], ["b"]),
        ("model", "a", {"lora": {}}, {"name_or_path": "a", "lora": {}}),
        ("model", {"name_or_path": "a", "lora": {"r": 4}}, "b", {"name_or_path": "b", "lora": {"r": 4}}),
        ("model.lora", {"r": 4}, None, None),
        ("dataset.train", {"name_or_path": "a", "max_rows": 9}, {"name_or_path": "b"}, {"name_or_path": "b"}),
    ],
)
def test_what_both_files_have(key, base, own, expected):
    def nested(value):
        for name in reversed(key.split(".")):
            value = {name: value}
        return value

    write("base.json", nested(base))
    assert Config.from_file(write("own.json", {"extends": "base.json", **nested(own)})).to_dict() == nested(expected)


def test_each_base_is_found_from_the_file_that_names_it_and_later_ones_win():
    write("shared/root.json", {"a": 1, "b": 1, "c": 1})
    write("shared/first.json", {"extends": "root.json", "b": 2, "c": 2})
    Path("second.yaml").write_text("c: 3\n")
    own = write("jobs/own.json", {"extends": ["../shared/first.json", "../second.yaml"], "d": 4})
    assert Config.from_file(own) == {"a": 1, "b": 2, "c": 3, "d": 4}


@pytest.mark.parametrize(
    ("extends", "message"),
    [
        ("other.json", "extend one another: own.json > other.json > own.json"),
        ("absent.json", "own.json: extends: there is no file 'absent.json'"),
        ({"file": "other.json"}, "expected the path"),
        (["empty.json"] * 33, "32 files in all"),
    ],
)
def test_a_wrong_base_is_named(extends, message):
    write("other.json", {"extends": "own.json"})
    write("empty.json", {})
    with pytest.raises(ConfigError, match=message):
        Config.from_file(write("own.json", {"extends": extends}))


def test_it_is_no_override():
    with pytest.raises(ConfigError, match="cannot be an override"):
        parse_overrides(["extends=base.json"])


def test_a_mapping_extends_a_file_too(make, saved):
    write("base.json", {"model": str(saved()), "train": {"optimizer": {"lr": 0.25}}})
    trainer = make("sft", chats(2), cfg_file={"extends": "base.json", "train": {"seed": 7}})
    assert (trainer.cfg.train.optimizer["lr"], trainer.cfg.train.seed) == (0.25, 7)
    assert "extends" not in trainer.cfg.to_dict()


def test_a_config_with_unconverted_settings_does_not_train(command, no_weights):
    unconverted = json.dumps({"neftune_noise_alpha": "5: there is no noise on embeddings."})
    status, _, error = command(
        "train", write_jsonl(Path("rows.jsonl"), chats(2)), f"unconverted={unconverted}", kind="sft"
    )
    assert status == 2
    assert "unconverted.neftune_noise_alpha" in error
    assert "no noise on embeddings" in error
