"""`espalier list` shows the registered components and their options."""

import argparse
import inspect
import itertools
import json
from typing import Any

import framework
from framework.cli.arguments import add_plugins_argument
from framework.core import UserError, suggest

# Each registry, and where a user chooses among its components.
_REGISTRIES = {
    "TRAINERS": "train.type",
    "LOSSES": "train.loss",
    "REWARDS": "train.rewards",
    "TOOLS": "train.rollout.tools",
    "ENVIRONMENTS": "train.rollout.environment",
    "METRICS": "evaluation.metrics",
    "HOOKS": "train.hooks",
    "PARALLEL": "parallel",
    "MODELS": "model",
    "OPTIMIZERS": "train.optimizer",
    "LR_SCHEDULERS": "train.lr_scheduler",
    "LAYOUTS": "detected in the rows",
    "PIPELINES": "framework.pipeline",
}
_WITHOUT_OPTIONS = "TRAINERS", "LAYOUTS", "TOOLS"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", help="a registry, such as losses, or one name, such as ipo")
    add_plugins_argument(parser)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each component")


def run(arguments: argparse.Namespace) -> None:
    from framework.config.plugins import import_plugins

    import_plugins(arguments.plugins)
    entries = _find_entries(arguments.what)
    if arguments.json:
        for entry in entries:
            print(json.dumps(entry))
    else:
        _print_text(entries)


def _find_entries(query: str | None) -> list[dict[str, Any]]:
    """Return the entries of the registry or the components that `query` names, or all entries without a query."""
    wanted = (query or "").lower()
    if wanted.upper() in _REGISTRIES:
        return _registry_entries(wanted.upper())  # This spares importing the other registries.
    entries = [entry for registry in _REGISTRIES for entry in _registry_entries(registry)]
    matches = [entry for entry in entries if wanted in ("", entry["name"].lower())]
    if not matches:
        known = [*map(str.lower, _REGISTRIES), *(entry["name"] for entry in entries)]
        raise UserError(f"nothing is registered as '{query}'. {suggest(wanted, known)}")
    return matches


def _print_text(entries: list[dict[str, Any]]) -> None:
    from framework.core.console import printable

    for registry, members in itertools.groupby(entries, key=lambda entry: entry["registry"]):
        print(f"\n{registry} ({_REGISTRIES[registry]})")
        for entry in members:
            group = "" if entry["group"] == "default" else f"{entry['group']}: "
            options = [f"{name} (required)" for name in entry["required"]]
            options += [f"{name}={json.dumps(value)}" for name, value in entry["options"].items()]
            lines = [f"  {group}{entry['name']}"]
            lines += [f"      {text}" for text in (entry["summary"], ", ".join(options)) if text]
            print(printable("\n".join(lines)))


def _registry_entries(registry: str) -> list[dict[str, Any]]:
    from framework.config.checker import defaults_of
    from framework.config.sections import SUPPLIED_ARGUMENTS

    supplied = SUPPLIED_ARGUMENTS.get(registry, ())
    entries = []
    for group, members in getattr(framework, registry).modules.items():
        for name, component in members.items():
            is_plain = registry in _WITHOUT_OPTIONS or (registry == "REWARDS" and not inspect.isclass(component))
            required, options = ([], {}) if is_plain else defaults_of(component, supplied)
            entries.append(
                {
                    "registry": registry,
                    "group": group,
                    "name": name,
                    "summary": _summary(component),
                    "required": required,
                    "options": options,
                }
            )
    return entries


def _summary(component: object) -> str:
    """Return the first line of a class's or a function's docstring. Any other object has only its type's."""
    if not inspect.isclass(component) and not inspect.isfunction(component):
        return ""
    return inspect.cleandoc(component.__doc__ or "").partition("\n")[0]
