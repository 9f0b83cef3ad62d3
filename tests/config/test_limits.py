"""A config that is too large, too deep or half written is refused at once."""

import json
import time
from pathlib import Path

import pytest

from framework import Config, UserError, build_trainer
from framework.config import parse_overrides
from framework.config.parsing import read_mapping


def doubled(line):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.format(n)}\n" for n in range(40))


PAST_A_LIMIT = {
    "aliases.yaml": (doubled("[*a{0}, *a{0}]"), "20,000 keys and values"),
    "merges.yaml": (doubled("{{<<: [*a{0}, *a{0}]}}"), "20,000 keys and values"),
    "text.yaml": (f"a: &a {'x' * 10**4}\nb: [{'*a, ' * 200}]", "1,048,576 characters"),
    "itself.yaml": ("a: &a [*a]", "64 levels"),
    "merges_itself.yaml": ("a: &a {<<: *a}", "64 levels"),
    "deep.yaml": ("a:\n" + "- " * 10**5, "64 levels"),
    "chain.yaml": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70)), "64 levels"),
    "wide.yaml": (f"a: [{'1,' * 400_000}]", "20,000 keys and values"),
    "number.yaml": ("a: 0x" + "f" * 10**4, "1,000 digits"),
    "deep.json": ('{"a":' * 10**5, "64 levels"),
    "wide.json": (json.dumps({"a": [0] * 100_001}), "100,000 values"),
    "long.json": (" " * 2**20 + "{}", "1,048,576 characters"),
    "twice.json": ("{" + "".join(f'"{n}":0,' for n in range(90_000)) + '"7":0}', "'7' is given twice"),
}


@pytest.mark.slow_except("*.json")
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit(name):
    text, limit = PAST_A_LIMIT[name]
    Path(name).write_text(text)
    started = time.process_time()
    with pytest.raises(UserError, match=f"^{name}: .*{limit}"):
        Config.from_file(name)
    assert time.process_time() - started < 5


def test_aliases_and_long_lists_within_the_limits():
    Path("c.yaml").write_text("a: &a {r: 4, alpha: 8}\nb: {<<: *a, r: 2}\nc: [*a, *a]\nat: 12:30\n")
    cfg = Config.from_file("c.yaml")
    assert (cfg.b, cfg.c, cfg.at) == ({"r": 2, "alpha": 8}, [cfg.a, cfg.a], "12:30")
    Config({"new_tokens": [f"<{number}>" for number in range(2**16)]}).dump("c.json")
    assert len(Config.from_file("c.json").new_tokens) == 2**16


@pytest.mark.parametrize(
    ("override", "limit"),
    [
        ("a=" + "[" * 10**5, "64 levels"),
        ("a=" + "[" * 70 + "]" * 70, "64 levels"),
        ("a." * 5000 + "a=1", "64 levels"),
        ("a=" + "x" * 2**21, "1,048,576 characters"),
        ('a={"r": 1, "r": 2}', "'r' is given twice"),
    ],
    ids=range(5),
)
def test_an_override_past_a_limit(override, limit):
    with pytest.raises(UserError, match=limit):
        Config().merge_from_dict(parse_overrides([override]))


def test_a_mapping_that_holds_itself():
    given = {}
    given["train"] = given
    with pytest.raises(UserError, match=r"cfg_file: .* 64 levels"):
        build_trainer(default_args={"cfg_file": given})


@pytest.mark.parametrize(
    ("text", "key", "line"),
    [
        ("model:\n  lora:\n  r: 8\n", "lora", 2),
        ("train:\n  optimizer:\n    options:\n      grad_clip:  # max_norm: 1\n", "grad_clip", 4),
        ("model: {name_or_path: a, quantization}\n", "quantization", 1),
        ("ref_model:\n", "ref_model", 1),
    ],
)
def test_a_yaml_key_without_a_value(text, key, line):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=f"c.yaml, line {line}: '{key}' has no value.* `{key}: {{}}`.* `{key}: null`"):
        Config.from_file("c.yaml")
    assert f'"{key}": null' in json.dumps(read_mapping(Path("c.yaml"), allows_empty_values=True))


def test_null_that_is_written_out_is_a_value():
    Path("c.yaml").write_text("a: null\nb: ~\nc: {}\nd: ''\n")
    assert Config.from_file("c.yaml") == {"a": None, "b": None, "c": {}, "d": ""}
