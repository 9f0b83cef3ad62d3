"""The members that the trainer of release 0.1.0 had, and that now belong to its objective, engine or evaluator.

A program may still call each of them on the trainer. It may also still override those in `_METHODS` and
`_PROPERTIES`, and `totals`: each part is given the trainer's version, which is the part's own unless it is overridden.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from framework.compat.alias import Alias, resolve

_ATTRIBUTES = {
    "budget": "engine.budget",
    "compiled": "engine.load().is_compiled",
    "generator": "engine.generator",
    "halves_frozen": "engine.setup.frozen_in_half_precision",
    "initial_model": "engine.load().fingerprint",
    "loss": "objective.criterion",
    "outputs_key": "objective.values_key",
    "reference": "objective.reference",
    "scaler": "engine.scaler",
    "schedule": "engine.schedule",
    "scorer": "engine.load().packed",
    "shards": "engine.setup.traits.shards",
    "strategy": "engine.load().strategy",
}
# By its earlier signature, the method that each has become.
_METHODS = {
    "build_encoder(tokenizer)": "objective.build_encoder",
    "build_loss()": "objective.build_loss",
    "build_metric(section)": "objective.build_metric",
    "epoch_rows(epoch)": "objective.epoch_rows",
    "figure_names(data)": "objective.loss_metric_names",
    "has_loss(data)": "objective.has_loss",
    "pack(model)": "objective.pack",
    "prepare_rows(examples)": "objective.prepare_dataset",
    "reference_row(example)": "objective.reference_row",
    "scores(token_logps, batch)": "objective.scores",
    "units(examples)": "objective.units",
    "seed_step()": "engine.seed_step",
    "metrics(data)": "evaluator.metrics",
    "report_evaluation()": "evaluator.check_sets",
    "require_validation()": "evaluator.require_sets",
    "val_batches()": "evaluator.batches",
    "whole_model()": "exporter.gather_model",
    "write_model(model, folder)": "exporter.write_model",
    "started_from_this_model(checkpoint)": "checkpointer.started_from_this_model",
}
_KTO_METHODS = {"partners(examples)": "objective.partners"}
# The properties that have become methods of the objective.
_PROPERTIES = {"default_max_tokens": "default_max_tokens", "longest": "longest_sequence", "stop_tokens": "stop_tokens"}


def _method_of_class(trainer: Any, path: str) -> Any:
    """Return a part's method as its class defines it, and not the trainer's version that the part has been given."""
    part_name, name = path.split(".")
    part = getattr(trainer, part_name)
    return getattr(type(part), name).__get__(part)


class _MovedMethod:
    def __init__(self, signature: str, path: str) -> None:
        def function(trainer: Any, *args: Any) -> Any:
            return _method_of_class(trainer, path)(*args)

        names = ["self", *signature.partition("(")[2].rstrip(")").replace(",", " ").split()]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        vars(function)["__signature__"] = inspect.Signature(parameters)
        self.function, self.path = function, path

    def __get__(self, trainer: Any, owner: Any = None) -> Callable[..., Any]:
        return self.function if trainer is None else _method_of_class(trainer, self.path)


class _Adapters:
    """The members whose arguments or results have changed too. They are copied into the trainer's class."""

    def totals(self: Any, examples: Sequence[Any]) -> Any:
        self.engine.load()
        return _method_of_class(self, "objective.totals")(examples, self.engine)

    def outputs(self: Any, examples: Sequence[Any], max_tokens: int) -> Any:
        self.engine.load()
        return self.engine.forward(examples, max_tokens).values

    def fill_reference(self: Any, batches: Any, visits: int = 0, name: str = "") -> Any:
        return self.reference_pass.score(batches, visits, name)

    def prepare_ahead(self: Any, rows: Sequence[Any], pool: Any) -> None:
        self.engine.prefetch(rows)

    def reference_strategy(self: Any, source: Any) -> Any:
        loaded = self.engine.setup.load_frozen(source, self.objective.pack)
        return loaded.strategy, loaded.fingerprint

    @property
    def evaluation_tokens(self: Any) -> int:
        return self.objective.eval_max_tokens(self.engine)

    @property
    def max_tokens(self: Any) -> int:
        return self.engine.budget.plan.max_tokens

    @max_tokens.setter
    def max_tokens(self: Any, count: int) -> None:
        self.engine.budget.plan = replace(self.engine.budget.plan, max_tokens=count)

    @property
    def sizes(self: Any) -> dict[str, int]:
        return {name: getattr(self.engine.load(), name) for name in ("parameters", "trained_parameters")}

    @sizes.setter
    def sizes(self: Any, sizes: dict[str, int]) -> None:
        vars(self.engine.load()).update(sizes)


def add_released_members(trainer_class: type, kto_trainer_class: type) -> None:
    members: dict[str, Any] = {name: member for name, member in vars(_Adapters).items() if not name.startswith("_")}
    members |= {name: Alias(path) for name, path in _ATTRIBUTES.items()}
    members |= {name: property(partial(_call, f"objective.{new}")) for name, new in _PROPERTIES.items()}
    for name, member in members.items():
        setattr(trainer_class, name, member)
    for cls, methods in ((trainer_class, _METHODS), (kto_trainer_class, _KTO_METHODS)):
        for signature, path in methods.items():
            setattr(cls, signature.partition("(")[0], _MovedMethod(signature, path))


def _call(path: str, trainer: Any) -> Any:
    return _method_of_class(trainer, path)()


def connect_released_methods(trainer: Any) -> None:
    """Give each part of a new trainer the trainer's version of its methods."""
    for signature, path in (_METHODS | _KTO_METHODS).items():
        part_name, name = path.split(".")
        part = resolve(trainer, part_name)
        if hasattr(part, name) and (method := getattr(trainer, signature.partition("(")[0], None)):
            setattr(part, name, method)
    objective = trainer.objective
    for old, new in _PROPERTIES.items():
        setattr(objective, new, partial(getattr, trainer, old))
    objective.values_key = trainer.outputs_key
    objective.totals = lambda rows, engine: trainer.totals(rows)
