"""What a checkpoint holds besides tensors: how far the run has come, and the states of hooks, rewards and tools."""

import functools
import inspect
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from torch import nn

from framework.core import UserError, first_line

T = TypeVar("T")


@dataclass
class Progress:
    """Which of the calls that follow a step have been made, so that a resumed run makes exactly the others.

    Attributes:
        epochs_begun: For how many epochs `before_train_epoch` has been called.
        epochs_ended: For how many epochs `after_train_epoch` has been called.
        stage: What is under way after the latest step: `after_train_iter`, then `closing`, which ends the epoch or
            the run if they are over, and then None.
        turns: The calls of hooks that have been made since that step.
        acted: The hooks whose `acted_at` is that step.
        is_stopped: Whether a hook has made that step the last.
        results: The trainer's `train_outputs`, `metric_values` and `evaluated_step`.
    """

    epochs_begun: int = 0
    epochs_ended: int = 0
    stage: Literal["after_train_iter", "closing"] | None = None
    turns: list[str] = field(default_factory=list)
    acted: list[str] = field(default_factory=list)
    is_stopped: bool = False
    results: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The run at one moment between two calls of hooks. It shares nothing with the objects that it describes.

    Attributes:
        step: The number of steps done.
        progress: The `Progress`, as JSON.
        hooks: Each hook's state as JSON, by its key.
        components: The same for rewards and tools.
        log_size: The length of the log, in bytes.
    """

    step: int
    progress: str
    hooks: Mapping[str, str]
    components: Mapping[str, str]
    log_size: int

    def entries(self) -> dict[str, Any]:
        """Return its entries of a checkpoint's `state.json`."""
        return {
            "progress": json.loads(self.progress),
            "hooks": {key: state for key, text in self.hooks.items() if (state := json.loads(text))},
            "components": {key: json.loads(text) for key, text in self.components.items()},
            "log_size": self.log_size,
        }


class Stateful(Protocol):
    """A hook, a reward or a tool whose state is kept in checkpoints."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


def by_key(parts: Iterable[T]) -> dict[str, T]:
    """Key each object as checkpoints do, such as `EarlyStopHook.1`. Renaming its class therefore loses its state."""
    counts: Counter[str] = Counter()
    keyed = {}
    for part in parts:
        name = type(part).__name__
        counts[name] += 1
        keyed[f"{name}.{counts[name]}"] = part
    return keyed


def stateful_parts(components: Iterable[object]) -> dict[str, Stateful]:
    """Return the objects with a `state_dict` behind some functions, methods or callable objects, each once."""
    owners: dict[int, Any] = {}
    for component in components:
        while isinstance(component, functools.partial):
            component = component.func
        owner = component.__self__ if inspect.ismethod(component) else component
        # A module's own method gives its weights, which no run changes.
        is_module = getattr(type(owner), "state_dict", None) is nn.Module.state_dict
        if hasattr(owner, "state_dict") and not is_module:
            if not hasattr(owner, "load_state_dict"):
                raise UserError(f"{type(owner).__name__} has a state_dict and no load_state_dict. Add that method.")
            owners[id(owner)] = owner
    return by_key(owners.values())


def states_of(parts: Mapping[str, Stateful]) -> dict[str, str]:
    """Return each part's present state as JSON."""
    states = {}
    for key, part in parts.items():
        state = part.state_dict()
        try:
            states[key] = json.dumps(state)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{type(part).__name__}.state_dict returns what a checkpoint cannot hold ({first_line(error)}). "
                "Return only numbers, text, lists and dicts."
            ) from None
    return states
