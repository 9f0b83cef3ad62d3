"""Which edits of a plug-in count as another recipe."""

import functools
import itertools
import sys
from pathlib import Path

import pytest

from framework.config.plugins import import_plugin
from framework.core.user_code import describe_code

PLUGIN = '''
import functools

from framework.losses import PreferenceLoss

EPOCHS = 3


class Base(PreferenceLoss):
    def scale(self):
        text = """
not indented"""
        return 4


class Mine(Base):
    weight = 0.5
    tiers = [1.0, 2.0]

    def per_pair(self, chosen, rejected):
        """A docstring."""
        return self.scale() * (rejected - chosen)  # A comment.

    @functools.cached_property
    def limit(self):
        return 6

    def evaluate(self):
        return 1


def unrelated():
    return EPOCHS


@functools.cache
async def reward(completions, bonus=7):
    return [bonus for _ in completions]


Mine.extra = 8
options = {"max_iters": 10, "lr_lambda": lambda step: 0.9**step}
'''


@pytest.fixture
def described():
    numbers = itertools.count()

    def describe(old="", new=""):
        path = Path(f"plugin{next(numbers)}.py")
        path.write_text(PLUGIN.replace(old, new))
        before = set(sys.modules)
        import_plugin(str(path))
        (name,) = (name for name in sys.modules.keys() - before if name.startswith("espalier_plugin_"))
        plugin = vars(sys.modules[name])
        return describe_code(plugin["Mine"], plugin["reward"], plugin["options"]["lr_lambda"])

    return describe


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("rejected - chosen", "chosen - rejected", "Mine.per_pair"),
        ("weight = 0.5", "weight = 0.6", "Mine"),
        ("[1.0, 2.0]", "[1.0, 3.0]", "Mine"),
        ("extra = 8", "extra = 80", "Mine"),
        ("return 4", "return 5", "Base.scale"),
        ("return 6", "return 7", "Mine.limit"),
        ("bonus=7", "bonus=8", "reward"),
        ("0.9**step", "0.8**step", "<lambda>"),
        ("A docstring.", "Another.", None),
        ("  # A comment.", "\n\n", None),
        ("EPOCHS = 3", "EPOCHS = 4", None),
        ('"max_iters": 10', '"max_iters": 20', None),
        ("return 1", "return 2", None),
    ],
)
def test_only_what_shapes_the_result_counts(old, new, changed, described):
    before = described()
    after = described(old, new)
    assert after.keys() == before.keys()
    assert [name for name in after if after[name] != before[name]] == [changed] * bool(changed)


def test_code_without_a_source_file_counts_by_its_instructions():
    functions = [eval(f"lambda step: {factor} ** step") for factor in (0.5, 0.5, 0.6)]
    first, same, other = map(describe_code, functions)
    assert first == same != other


def test_the_numbers_of_a_partial_function_count():
    def decay(step, rate):
        return rate**step

    first, same, other = (describe_code(functools.partial(decay, rate=rate)) for rate in (0.5, 0.5, 0.6))
    assert first == same != other
