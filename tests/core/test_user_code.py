"""Which edits of a plug-in count as another recipe."""

import itertools
import sys
from pathlib import Path

import pytest

from framework.config.plugins import import_plugin
from framework.core.user_code import describe_code

PLUGIN = """
import os
import constants
from constants import OFFSET
from framework.losses import PreferenceLoss

EPOCHS = 3
BASE = 2.0
SCALE = BASE * 1.5
RANK = int(os.environ.get("SOME_RANK", 0))

BIG = False
if BIG:
    LIMIT = 5
else:
    LIMIT = 1
TABLE = {}
TABLE['k'] = 7

def helper(x):
    from lazy import late
    return late(LIMIT) + TABLE['k'] + SCALE * x + OFFSET + constants.POWER + 0 * RANK

def unrelated():
    return EPOCHS

class Mine(PreferenceLoss):
    weight = 0.5

    def per_pair(self, chosen, rejected):
        '''A docstring.'''
        return helper(rejected - chosen)  # A comment.

    def evaluate(self):
        return 1

Mine.extra = 8
"""
CONSTANTS = "OFFSET = 1\nPOWER = 2\nOTHER = 3\n"


@pytest.fixture
def described(monkeypatch):
    numbers = itertools.count()
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def describe(old="", new=""):
        (folder := Path(f"copy{next(numbers)}")).mkdir()
        (folder / "constants.py").write_text(CONSTANTS.replace(old, new))
        (folder / "lazy.py").write_text("def late(x):\n    return x + 9\n".replace(old, new))
        (folder / "plugin.py").write_text(PLUGIN.replace(old, new))
        monkeypatch.syspath_prepend(folder.absolute())
        before = set(sys.modules)
        import_plugin(str(folder / "plugin.py"))
        (name,) = (name for name in sys.modules.keys() - before if name.startswith("espalier_plugin_"))
        found = describe_code(sys.modules[name].Mine)
        del sys.modules["constants"], sys.modules["lazy"]
        return found

    return describe


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("rejected - chosen", "chosen - rejected", "Mine.per_pair"),
        ("weight = 0.5", "weight = 0.6", "Mine"),
        ("SCALE * x", "SCALE / x", "helper"),
        ("BASE = 2.0", "BASE = 3.0", "BASE"),
        ("OFFSET = 1", "OFFSET = 5", "OFFSET"),
        ("POWER = 2", "POWER = 5", "POWER"),
        ("BIG = False", "BIG = True", "BIG"),
        ("= 7", "= 70", "TABLE"),
        ("extra = 8", "extra = 80", "Mine"),
        ("x + 9", "x + 90", "late"),
        ("A docstring.", "Another.", None),
        ("  # A comment.", "\n\n", None),
        ("EPOCHS = 3", "EPOCHS = 4", None),
        ("OTHER = 3", "OTHER = 4", None),
        ("return 1", "return 2", None),
    ],
)
def test_only_what_shapes_the_result_counts(old, new, changed, described, monkeypatch):
    before = described()
    monkeypatch.setenv("SOME_RANK", "1")
    after = described(old, new)
    assert after.keys() == before.keys()
    assert [name for name in after if after[name] != before[name]] == [changed] * bool(changed)


def test_code_without_a_source_file_counts_by_its_instructions():
    functions = [eval(f"lambda step: {factor} ** step") for factor in (0.5, 0.5, 0.6)]
    first, same, other = map(describe_code, functions)
    assert first == same != other
