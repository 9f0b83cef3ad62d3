"""The earlier names of exported classes and of their attributes and arguments."""

import functools
import inspect
import sys
from importlib import import_module
from typing import Any

from framework.compat import objective, trainer, tree
from framework.compat.alias import Alias
from framework.compat.modules import register_old_path

# Each table is by package, and maps an earlier name to the present one.
_EXPORTS = {name: {"Layout": "ParallelLayout"} for name in ("framework.parallel", "framework.parallel.megatron")}
_ATTRIBUTES = {
    "framework.losses": {"Loss.figure_names": "metric_names", "LossOutput.figures": "metrics"},
    "framework.models": {
        "ModelSource.outline": "meta_model",
        "ModelSource.place": "location",
        "ModelSource.base_place": "base_location",
    },
    "framework.parallel": {
        f"{strategy}.outline": "meta_model" for strategy in ("DeepSpeed", "FullyShardedDataParallel", "Megatron")
    },
}
_ARGUMENTS = {"framework.losses": {"LossOutput.figures": "metrics"}}


def add_released_names(package_name: str) -> None:
    """Give a package its earlier names. Its `__init__.py` calls this last."""
    package: Any = sys.modules[package_name]
    for old, new in _EXPORTS.get(package_name, {}).items():
        setattr(package, old, getattr(package, new))
        package.__all__.append(old)
    for member, new in _ATTRIBUTES.get(package_name, {}).items():
        class_name, old = member.split(".")
        setattr(getattr(package, class_name), old, Alias(new))
    for argument, new in _ARGUMENTS.get(package_name, {}).items():
        class_name, old = argument.split(".")
        _accept_argument(getattr(package, class_name), old, new)
    if package_name == "framework.ops":
        tree.add_released_members(package.TokenTree)
    if package_name == "framework.models":
        # Importing this path later would replace the package's function `fingerprint` with the module.
        register_old_path("framework.models.fingerprint")
        weights = import_module("framework.models.export.weights")
        vars(package.export).update(export_model=weights.export_model, save_model=weights.save_model)
    if package_name == "framework.trainers":
        layers = "BaseTrainer", "EvaluatingTrainer", "ExportingTrainer", "SteppingTrainer"
        vars(package.trainer).update(dict.fromkeys(layers, package.EpochBasedTrainer))
        trainer.add_released_members(package.EpochBasedTrainer, package.KtoTrainer)
        objective.add_released_members(package.EpochBasedTrainer, import_module("framework.objectives").Objective)


def _accept_argument(cls: Any, old: str, new: str) -> None:
    """Let the constructor of `cls` take its argument `new` under the name `old` too."""
    constructor = cls.__init__

    @functools.wraps(constructor)
    def accepting(self: Any, *args: Any, **kwargs: Any) -> None:
        if old in kwargs:
            kwargs[new] = kwargs.pop(old)
        constructor(self, *args, **kwargs)

    parameters = dict(inspect.signature(constructor).parameters)
    keyword = parameters[new].replace(kind=inspect.Parameter.KEYWORD_ONLY)
    parameters[new] = parameters[new].replace(name=old)
    vars(accepting)["__signature__"] = inspect.Signature([*parameters.values(), keyword])
    cls.__init__ = accepting
