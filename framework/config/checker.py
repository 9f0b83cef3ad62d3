"""Checks config sections against the signatures that will receive them, and collects every problem.

pydantic judges each value and words the complaint. The walk from key to key is done here, because a pydantic model
of a whole section would not give three things:

- A result in spite of errors. Later checks go on with the section, so that all problems are reported together.
- The values as they were written. Even in strict mode pydantic turns 32 into 32.0 and a list into a tuple, which
  would change the saved config.
- One message for each key. pydantic reports each member of a union apart, at a location that mixes keys with the
  members' labels, and does not say which keys an unknown one could have been.
"""

import dataclasses
import json
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from typing import Annotated, Any

import pydantic

from framework.config.frozen import as_json
from framework.config.peer_keys import peer_hint
from framework.config.signature import Signature, read_signature, section_class, union_members
from framework.core import ConfigError, Registry, UserError, first_line, suggest

# Annotations for config fields and for the parameters of components.
Count = Annotated[int, pydantic.Field(ge=1)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Name = Annotated[str, pydantic.Field(min_length=1)]

# The top-level key that tells an editor where the JSON Schema is. The checks ignore it.
SCHEMA_KEY = "$schema"
MISSING_KEY = "missing. This key is required."

_ALLOW_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)
# These errors ask for an object that a config cannot hold, such as the Tensor in torch's `lr: float | Tensor`.
_NEEDS_PYTHON_OBJECT = "is_instance_of", "needs_python_object"


@dataclasses.dataclass(eq=False)
class Checker:
    """Collects the problems of a config, so that `finish` can raise them together.

    Each check returns its section with the defaults filled in. A wrong value comes back as its default.

    Attributes:
        problems: The messages so far. Each starts with its dotted key.
    """

    problems: list[str] = dataclasses.field(default_factory=list)

    def add(self, key: str, problem: str) -> None:
        """Record a problem of the dotted `key`, unless the same one is recorded already."""
        message = f"{key}: {problem}"
        if message not in self.problems:
            self.problems.append(message)

    def add_wrong_value(self, key: str, value: object, expectations: Iterable[str]) -> None:
        """Record that `value` meets none of the `expectations`, which are phrases such as "should be a number"."""
        expected = " or ".join(dict.fromkeys(expectations)).replace(" or should be ", " or ")
        self.add(key, f"{expected}, got {_show(value)}.")

    def add_unknown_key(self, name: str, known: Mapping[str, type | None], prefix: str) -> None:
        """Record an unknown key, and point to the subsection that has it, to our name for a peer's, or to a near one.

        Args:
            name: The key as the config has it.
            known: The section's keys, each with its dataclass if it is a subsection.
            prefix: The section's dotted key, with a dot at its end. It is empty for the whole config.
        """
        owners = [key for key, subsection in known.items() if subsection and name in parameter_names(subsection)]
        hint = f"Did you mean '{prefix}{owners[0]}.{name}'?" if owners else peer_hint(str(name), prefix)
        self.add(f"{prefix}{name}", f"unknown key. {hint or suggest(str(name), known)}")

    def unknown_keys(self, given: Collection[str], known: Collection[str], key: str) -> None:
        """Record each of the `given` names in the section `key` that is not `known`."""
        for name in given:
            if name not in known:
                self.add(f"{key}.{name}", f"unknown key. {suggest(str(name), known)}")

    def is_valid(self, key: str) -> bool:
        """Return whether no problem has been found at or under `key`."""
        return not any(problem.startswith((f"{key}:", f"{key}.", f"{key}[")) for problem in self.problems)

    def finish(self) -> None:
        """Raise one ConfigError with all the problems, if there are any."""
        if self.problems:
            raise ConfigError(self.problems)

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Record an error that the block raises, such as a constructor's ValueError, as a problem of `key`."""
        try:
            yield
        except ConfigError as error:
            self.problems.extend(error.problems)
        except (UserError, ValueError, TypeError) as error:
            self.add(key, first_line(error))

    def component(
        self, registry: Registry, given: object, key: str, supplied: Collection[str] = (), shared: type | None = None
    ) -> dict[str, Any]:
        """Check a section `{type, ...}` against the signature of the registered component that it names.

        Args:
            registry: Where `type` is looked up.
            given: The section as the config has it. A bare name stands for `{type: name}`.
            key: The section's dotted key.
            supplied: The arguments that the framework passes itself, and that the config therefore may not give.
            shared: A dataclass of further keys that the section takes whatever its type.

        Returns:
            The section with its defaults filled in. It always has the key `type`.
        """
        if isinstance(given, str):
            given = {"type": given}
        if not isinstance(given, Mapping):
            self.add(key, f'expected an object such as {{"type": ...}}, got {_show(given)}.')
            return {"type": None}
        arguments = {name: value for name, value in given.items() if name != "type"}
        with self.at(key):
            component = registry.require(given.get("type"), key=f"{key}.type")
            arguments = self.check_arguments(component, arguments, key, supplied, shared)
        return {"type": given.get("type"), **arguments}

    def check_arguments(
        self, component: Any, given: Mapping[str, object], key: str, supplied: Collection[str], shared: type | None
    ) -> dict[str, object]:
        """Check a section's keys other than `type`, for the `component` that the registry holds under that type."""
        return self._check_keys(section_signature(component, supplied, shared), given, key)

    def section(self, target: Callable[..., object], given: object, key: str = "") -> dict[str, Any]:
        """Check a mapping against the signature of `target`, and return it with its defaults filled in.

        Parameters that are annotated with a dataclass are nested sections. `key` is empty for the whole config.
        """
        if not isinstance(given, Mapping):
            self.add(key, f"expected an object, got {_show(given)}.")
            return Checker().section(target, {}, key)
        if not key:
            given = {name: value for name, value in given.items() if name != SCHEMA_KEY}
        return self._check_keys(read_signature(target), given, key)

    def _check_keys(self, signature: Signature, given: Mapping[str, Any], key: str) -> dict[str, Any]:
        filled = {}
        prefix = f"{key}." if key else ""
        for name, parameter in signature.parameters.items():
            if name in given:
                filled[name] = self._check_value(parameter, given[name], prefix + name)
            elif parameter.default is Parameter.empty:
                self.add(prefix + name, MISSING_KEY)
            elif dataclasses.is_dataclass(parameter.default):
                filled[name] = as_json(parameter.default)
            elif not json_problem(parameter.default):
                filled[name] = _json_copy(parameter.default)
        others = {name: value for name, value in given.items() if name not in signature.parameters}
        if signature.takes_any_key:
            return filled | others
        subsections = {name: section_class(parameter.annotation) for name, parameter in signature.parameters.items()}
        for name in others:
            self.add_unknown_key(name, subsections, prefix)
        return filled

    def _check_value(self, parameter: Parameter, value: object, key: str) -> object:
        subsection = section_class(parameter.annotation)
        is_turned_off = value is None and types.NoneType in union_members(parameter.annotation)
        if subsection is not None and not is_turned_off:
            return self.section(subsection, value, key)
        problems = json_problem(value) or _type_problems(parameter.annotation, value)
        if not problems:
            return _json_copy(value)
        if isinstance(value, float) and value.is_integer() and not _type_problems(parameter.annotation, int(value)):
            return int(value)  # Such as 3.0 or 1e4.
        self.add_wrong_value(key, value, problems)
        return None if json_problem(parameter.default) else _json_copy(parameter.default)


def section_signature(
    component: Callable[..., object], supplied: Collection[str] = (), shared: type | None = None
) -> Signature:
    """Return the keys that a component's section takes besides `type`. The arguments are `Checker.component`'s."""
    signature = read_signature(component)
    parameters = {name: parameter for name, parameter in signature.parameters.items() if name not in supplied}
    if shared is not None:
        parameters |= read_signature(shared).parameters
    return Signature(parameters, signature.takes_any_key)


def parameter_names(target: Callable[..., object]) -> set[str]:
    """Return the names of the arguments that a class or function takes."""
    return set(read_signature(target).parameters)


def defaults_of(target: Callable[..., object], supplied: Collection[str] = ()) -> tuple[list[str], dict[str, Any]]:
    """Return the keys that a section for `target` must have, and the other keys with their defaults."""
    signature = section_signature(target, supplied)
    required = [name for name, parameter in signature.parameters.items() if parameter.default is Parameter.empty]
    return required, Checker()._check_keys(signature, {}, "")


def json_problem(value: object) -> list[str]:
    """Return what a value that JSON cannot hold should be, as a list of one phrase. It is empty for any other value."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        has_function = any(map(callable, value if isinstance(value, list) else [value]))
        return [
            "should be a finite JSON value" + (", such as the name of a registered function" if has_function else "")
        ]
    return []


def _type_problems(annotation: Any, value: object) -> list[str]:
    """Return what the JSON `value` should be, or nothing if it fits `annotation`. Nothing is coerced: "8" is not 8."""
    # pydantic refuses a `config` for a dataclass or a model, but takes one for a tuple that holds it.
    adapter = pydantic.TypeAdapter(tuple[annotation], config=_ALLOW_ANY_CLASS)
    try:
        adapter.validate_json(json.dumps([value]), strict=True)
    except pydantic.ValidationError as error:
        fixable = [item for item in error.errors() if item["type"] not in _NEEDS_PYTHON_OBJECT]
        return [item["msg"].removeprefix("Input ") for item in fixable or error.errors()]
    return []


def _json_copy(value: object) -> object:
    """Return `value` as a saved config will give it back, with lists for tuples."""
    return json.loads(json.dumps(value))


def _show(value: object) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
