import argparse
import inspect
import json
from typing import Any

import framework
from framework.cli.arguments import add_plugins_argument
from framework.core.errors import UserError, suggest

# Where each registry's entries are named.
_REGISTRIES = {
    "TRAINERS": "train.type",
    "LOSSES": "train.loss",
    "METRICS": "evaluation.metrics",
    "HOOKS": "train.hooks",
    "PARALLEL": "parallel",
    "MODELS": "model",
    "OPTIMIZERS": "train.optimizer",
    "LR_SCHEDULERS": "train.lr_scheduler",
    "LAYOUTS": "detected in the rows",
    "PIPELINES": "framework.pipeline",
}
_WITHOUT_OPTIONS = "TRAINERS", "LAYOUTS"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", help="a registry, such as losses, or one name, such as ipo")
    add_plugins_argument(parser)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each component")


def run(arguments: argparse.Namespace) -> None:
    from framework.core.config.plugins import import_plugins
    from framework.core.console import printable

    import_plugins(arguments.plugins)
    wanted = (arguments.what or "").lower()
    # Listing one registry spares importing the others.
    registries = [name for name in _REGISTRIES if wanted == name.lower()]
    entries = [entry for registry in registries or _REGISTRIES for entry in _entries(registry)]
    if wanted and not registries:
        known = [*map(str.lower, _REGISTRIES), *(entry["name"] for entry in entries)]
        if not (entries := [entry for entry in entries if entry["name"].lower() == wanted]):
            raise UserError(f"nothing is registered as '{arguments.what}'. {suggest(wanted, known)}")
    title = None
    for entry in entries:
        if arguments.json:
            print(json.dumps(entry))
            continue
        if title != (title := f"{entry['registry']} ({_REGISTRIES[entry['registry']]})"):
            print(f"\n{title}")
        group = "" if entry["group"] == "default" else f"{entry['group']}: "
        options = [f"{name} (required)" for name in entry["required"]]
        options += [f"{name}={json.dumps(value)}" for name, value in entry["options"].items()]
        lines = [
            f"  {group}{entry['name']}",
            *(f"      {text}" for text in (entry["summary"], ", ".join(options)) if text),
        ]
        print(printable("\n".join(lines)))


def _entries(registry: str) -> list[dict[str, Any]]:
    from framework.core.config.checker import defaults_of
    from framework.core.config.sections import SUPPLIED_ARGUMENTS

    supplied, entries = SUPPLIED_ARGUMENTS.get(registry, ()), []
    for group, members in getattr(framework, registry).modules.items():
        for name, component in members.items():
            required, options = ([], {}) if registry in _WITHOUT_OPTIONS else defaults_of(component, supplied)
            is_documented = inspect.isclass(component) or inspect.isfunction(component)
            summary = inspect.cleandoc(component.__doc__ or "").partition("\n")[0] if is_documented else ""
            entries.append(
                {
                    "registry": registry,
                    "group": group,
                    "name": name,
                    "summary": summary,
                    "required": required,
                    "options": options,
                }
            )
    return entries
