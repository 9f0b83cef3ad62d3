import pytest

from framework import Registry, UserError, build_from_cfg
from framework.config.checker import Checker, Count


class Base:
    def __init__(self, size: Count = 1, name: str = "base"):
        self.size, self.name = size, name


class Derived(Base):
    def __init__(self, depth: int, **others):
        super().__init__(**others)


@pytest.fixture
def things():
    registry = Registry("THINGS")
    registry.register_module()(Base)
    registry.register_module(module_name="derived", module_cls=Derived)
    return registry


def test_the_config_wins_over_default_arguments(things):
    built = build_from_cfg({"type": "Base", "size": 2}, things, default_args={"size": 3, "name": "given"})
    assert (built.size, built.name) == (2, "given")
    with pytest.raises(UserError, match="'derivd' is not in THINGS\\. Did you mean 'derived'"):
        things.build_from_cfg({"type": "derivd"})


def test_a_name_is_taken_once_in_each_group(things):
    with pytest.raises(KeyError, match="force=True"):
        things.register_module(module_name="derived", module_cls=Base)
    things.register_module("task", "derived", Base)
    assert (things.get("derived"), things.get("derived", "task"), things.get("Base", "task")) == (Derived, Base, None)
    things.register_module(module_name="derived", module_cls=Base, force=True)
    assert things.get("derived") is Base


def test_keyword_arguments_do_not_swallow_a_misspelt_key(things):
    checker = Checker()
    filled = checker.component(things, {"type": "derived", "depth": 2, "size": 3}, "thing")
    assert (filled, checker.problems) == ({"type": "derived", "depth": 2, "size": 3, "name": "base"}, [])
    checker.component(things, {"type": "derived", "sise": 3, "name": 4}, "thing")
    assert checker.problems == [
        "thing.depth: missing. This key is required.",
        "thing.name: should be a valid string, got 4.",
        "thing.sise: unknown key. Did you mean 'size'?",
    ]
