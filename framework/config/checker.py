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
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from typing import Annotated, Any

import pydantic

from framework.config.frozen import as_json
from framework.config.peer_keys import peer_hint
from framework.config.signature import Signature, read_signature, section_class, union_members
from framework.core import ConfigError, Registry, UserError, first_line, suggest
from framework.core.errors import MAX_PROBLEMS_SHOWN
from framework.core.registry import GivenName
from framework.core.secret import PLACEHOLDER, Secret, hidden, marked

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
        self.add(key, f"{expected}, got {_show(value, key)}.")

    def add_unknown_key(self, name: str, known: Mapping[str, type | None], prefix: str) -> None:
        """Record an unknown key, and point to the subsection that has it, to our name for a peer's, or to a near one.

        Args:
            name: The key as the config has it.
            known: The section's keys, each with its dataclass if it is a subsection.
            prefix: The section's dotted key, with a dot at its end. It is empty for the whole config.
        """
        owners = [key for key, subsection in known.items() if subsection and name in parameter_names(subsection)]
        hint = f"Did you mean '{prefix}{owners[0]}.{name}'?" if owners else peer_hint(str(name), prefix)
        if prefix.endswith(".lora."):  # The peers write these keys with the section's name before them.
            hint = hint or peer_hint(f"lora_{name}", prefix)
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
            self.add(key, f'expected an object such as {{"type": ...}}, got {_show(given, key)}.')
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

    def section(
        self, target: Callable[..., object], given: object, key: str = "", may_be_null: bool = False
    ) -> dict[str, Any]:
        """Check a mapping against the signature of `target`, and return it with its defaults filled in.

        Parameters that are annotated with a dataclass are nested sections. `key` is empty for the whole config.
        `may_be_null` says that null turns the section off, which the message for a wrong value then offers.
        """
        if not isinstance(given, Mapping):
            advice = "Write {} for its defaults" + (", or null to turn it off." if may_be_null else ".")
            self.add(key, f"expected an object, got {_show(given, key)}. {advice}")
            return Checker().section(target, {}, key)
        if not key:
            given = {name: value for name, value in given.items() if name != SCHEMA_KEY}
            self._refuse_placeholders(given, key)
        return self._check_keys(read_signature(target), given, key)

    def _refuse_placeholders(self, value: object, key: str) -> None:
        """Record each key that has the text which a stored config holds in place of a secret."""
        if isinstance(value, Mapping):
            for name, item in value.items():
                self._refuse_placeholders(item, f"{key}.{name}" if key else name)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                self._refuse_placeholders(item, f"{key}[{index}]")
        elif isinstance(value, str) and PLACEHOLDER in value:
            self.add(key, f"it had a secret, which no stored config holds. Give its value again, as '{key}=VALUE'.")

    def _check_keys(self, signature: Signature, given: Mapping[str, Any], key: str) -> dict[str, Any]:
        filled = {}
        prefix = f"{key}." if key else ""
        for name, parameter in signature.parameters.items():
            if name in given:
                filled[name] = self._check_value(parameter, given[name], prefix + name)
            elif parameter.default is Parameter.empty:
                self.add(prefix + name, MISSING_KEY)
            elif dataclasses.is_dataclass(parameter.default):
                filled[name] = _section_defaults(parameter.default)
            elif not json_problem(parameter.default):
                filled[name] = _checked_copy(parameter, parameter.default)
        others = {name: value for name, value in given.items() if name not in signature.parameters}
        if signature.takes_any_key:
            return filled | others
        subsections = {name: section_class(parameter.annotation) for name, parameter in signature.parameters.items()}
        for name in list(others)[:MAX_PROBLEMS_SHOWN]:
            self.add_unknown_key(name, subsections, prefix)
        return filled

    def _check_value(self, parameter: Parameter, value: object, key: str) -> object:
        subsection = section_class(parameter.annotation)
        may_be_null = types.NoneType in union_members(parameter.annotation)
        if subsection is not None and not (value is None and may_be_null):
            return self.section(subsection, _over_default(value, parameter.default), key, may_be_null)
        problems = json_problem(value) or _type_problems(parameter.annotation, value)
        if not problems:
            return _checked_copy(parameter, value)
        if isinstance(value, float) and value.is_integer() and not _type_problems(parameter.annotation, int(value)):
            return int(value)  # Such as 3.0 or 1e4.
        self.add_wrong_value(key, PLACEHOLDER if _declares_secret(parameter.annotation) else value, problems)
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


def with_declared_secrets(target: Callable[..., object], given: Mapping[str, object]) -> dict[str, Any]:
    """Return a section that is not checked against `target`, with a `Secret` for each argument that is declared one."""
    parameters = read_signature(target).parameters
    declared = {name for name, parameter in parameters.items() if _declares_secret(parameter.annotation)}
    return {name: marked(value, name, name in declared) for name, value in given.items()}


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
    if isinstance(value, list | tuple):
        return [_json_copy(item) for item in value]
    if isinstance(value, dict):
        return {key if isinstance(key, str) else json.dumps(key): _json_copy(item) for key, item in value.items()}
    return value if isinstance(value, GivenName) else json.loads(json.dumps(value))


def _over_default(given: object, default: object) -> object:
    """Lay a section over the key's own default, whose values may be others than those of its class."""
    if not (isinstance(given, Mapping) and dataclasses.is_dataclass(default)):
        return given
    parameters = read_signature(type(default)).parameters
    own = {name: getattr(default, name) for name in parameters if getattr(default, name) != parameters[name].default}
    return as_json(own) | {name: _over_default(value, own.get(name)) for name, value in given.items()}


def _section_defaults(section: object) -> dict[str, object]:
    """Return the values of a dataclass that is a key's default, as the checked config holds them."""
    values = {}
    for name, parameter in read_signature(type(section)).parameters.items():
        value = getattr(section, name)
        is_section = dataclasses.is_dataclass(value)
        values[name] = _section_defaults(value) if is_section else _checked_copy(parameter, as_json(value))
    return values


def _checked_copy(parameter: Parameter, value: object) -> object:
    """Return the value of a key as the checked config holds it, with each of its credentials as a `Secret`."""
    return marked(_json_copy(value), parameter.name, _declares_secret(parameter.annotation))


def _declares_secret(annotation: object) -> bool:
    return annotation is Secret or any(map(_declares_secret, typing.get_args(annotation)))


def _show(value: object, key: str) -> str:
    text = json.dumps(hidden(value, key.rpartition(".")[2]), default=repr, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
