"""The type of a component's section, and the marks that the fields of the config's dataclasses can carry."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import FrozenInstanceError
from typing import Any, ClassVar, Literal, NoReturn

import pydantic

from framework.core.secret import hidden

Auto = Literal["auto"]
MAY_CHANGE_ON_RESUME = "may_change_on_resume"
# The default of a key that a config may leave out, and to which the check then gives a value.
FILLED_IN: Any = None


def _refuse_change(*arguments: object, **options: object) -> NoReturn:
    raise FrozenInstanceError("the checked config is frozen. Change it in cfg_modify_fn or rebuild_config.")


class FrozenList(list[Any]):
    """A list in a checked config. A copy of it is a plain list."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(dict[str, Any]):
    """A dict in a checked config. A copy of it is a plain dict."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Component(Mapping[str, Any]):
    """A checked section `{type, ...}`, whose other keys are the arguments of the registered class that it names.

    It cannot be changed. `section["lora"]` gives a copy of a value, and `section.lora.r` reads through nested ones.

    Attributes:
        subsections: The dataclasses of the keys that are sections themselves. Any other mapping in it is one value.
    """

    subsections: ClassVar[Mapping[str, type]] = {}
    _values: dict[str, Any]
    __setattr__ = _refuse_change

    def __init__(self, values: Mapping[str, Any]) -> None:
        object.__setattr__(self, "_values", copy.deepcopy(dict(values)))

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._values[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._values:
            raise AttributeError(f"this section of the config has no key '{key}'")
        value = self._values[key]
        return Component(value) if isinstance(value, dict) else frozen_json(value)

    def __repr__(self) -> str:
        return repr(hidden(self._values))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: pydantic.GetCoreSchemaHandler) -> object:
        """Let any value pass. It is checked against the signature of the class that it names."""
        return handler(Any)


def frozen_json(value: object) -> object:
    """Return a JSON value with its lists and dicts, at every depth, replaced by ones that cannot be changed."""
    if isinstance(value, dict):
        return FrozenDict({key: frozen_json(item) for key, item in value.items()})
    return FrozenList(map(frozen_json, value)) if isinstance(value, list) else value


def written_as(annotation: object) -> pydantic.GetPydanticSchema:
    """Return the mark for `Annotated` of a key that a config writes as `annotation`, and that the check converts."""
    return pydantic.GetPydanticSchema(lambda source, handler: handler(annotation))


def may_change_on_resume(*subkeys: str) -> dict[str, tuple[str, ...]]:
    """Return field metadata that lets a key, with all that is under it, differ when a run resumes.

    A component's section has no fields to mark, so its field names the dotted `subkeys` that alone may differ.
    """
    return {MAY_CHANGE_ON_RESUME: subkeys}
