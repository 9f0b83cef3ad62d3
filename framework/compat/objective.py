"""In release 0.1.0, a trainer class had a record of settings as its `objective`, which a subclass could replace."""

from dataclasses import dataclass, fields, replace
from typing import Any

from framework.compat.alias import Alias, resolve


@dataclass(frozen=True)
class Objective:
    rows: str
    loss_family: type
    dropout: bool
    loss: str
    metrics: tuple[str, ...]
    lr: float
    lora_lr: float
    global_batch_size: int = 8
    max_epochs: int = 1
    unit_size: str = "tokens"
    model: str = "causal-lm"
    gives: str = "logps"


# The record's fields that are class attributes of `framework.objectives.Objective`. The others are in its `defaults`.
_CLASS_ATTRIBUTES = {
    "rows": "layouts",
    "loss_family": "loss_family",
    "dropout": "uses_dropout",
    "unit_size": "unit_size",
    "gives": "metric_input",
}
_DEFAULTS = [field.name for field in fields(Objective) if field.name not in _CLASS_ATTRIBUTES]
_PATHS = _CLASS_ATTRIBUTES | {name: f"defaults.{name}" for name in _DEFAULTS}


class _RecordOfClass:
    """`SomeTrainer.objective`. On an instance, the objective itself hides it."""

    def __get__(self, instance: Any, owner: Any) -> Objective:
        return _record(owner.objective_class)


def _record(objective_class: type) -> Objective:
    return Objective(**{name: resolve(objective_class, path) for name, path in _PATHS.items()})


def add_released_members(trainer_class: Any, objective_class: type) -> None:
    trainer_class.objective = _RecordOfClass()
    for name, path in _PATHS.items():
        if not hasattr(objective_class, name) and name != path:
            setattr(objective_class, name, Alias(path))


def objective_class_of(trainer: Any) -> Any:
    """Return the trainer's `objective_class`, with the settings of an `objective` record applied."""
    base, record = trainer.objective_class, type(trainer).objective
    if record == _record(base):
        return base
    attributes = {new: getattr(record, old) for old, new in _CLASS_ATTRIBUTES.items()}
    defaults = replace(base.defaults, **{name: getattr(record, name) for name in _DEFAULTS})
    return type(base.__name__, (base,), {**attributes, "defaults": defaults})
