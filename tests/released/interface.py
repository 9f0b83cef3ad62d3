"""Describe the public interface of whichever `framework` is imported, as JSON.

`interface.json` is this description of release 0.1.0 (commit 587deb7). To write it again from a checkout of that
commit, and never from the present code:

    PYTHONPATH=RELEASED_CHECKOUT python tests/released/interface.py

The description has sections, each a flat mapping from a name to the facts about it. `compare.py` says which
differences break a user's code.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import json
import os
import shutil
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import framework
from framework.cli import main
from framework.hooks import Hook

SNAPSHOT = Path(__file__).with_name("interface.json")
TINY_MODEL = Path(__file__).parents[1] / "checkpoint" / "format_1" / "model"
SPECIAL_METHODS = {"__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
FOREIGN_PACKAGES = {"abc", "addict", "builtins", "collections", "enum", "torch", "typing"}


def module_paths():
    """Return the dotted path of each source file of the package."""
    root = Path(framework.__file__).parent
    paths = (".".join(file.relative_to(root.parent).with_suffix("").parts) for file in root.rglob("*.py"))
    return sorted(path.removesuffix(".__init__") for path in paths)


def describe_package(package):
    """Describe each name in a package's `__all__`, and each public member of the classes among them."""
    module, entries = importlib.import_module(package), {}
    for name in sorted(getattr(module, "__all__", [])):
        value = getattr(module, name)
        if inspect.isclass(value):
            entries |= describe_class(name, value)
        elif inspect.isroutine(value):
            entries[name] = {"arguments": arguments_of(value)}
        else:
            entries[name] = {}
    return entries


def describe_class(name, cls):
    entries = {name: {"arguments": arguments_of(cls), "bases": _public_bases(cls)}}
    if issubclass(cls, enum.Enum):  # Its constructor differs between versions of Python.
        del entries[name]["arguments"]
    if inspect.isabstract(cls):
        entries[name]["abstract"] = sorted(cls.__abstractmethods__)
    # Members that only torch or Python define are not ours to promise.
    classes = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in FOREIGN_PACKAGES]
    members = {member for base in classes for member in (*vars(base), *_instance_attributes(base))}
    for member in sorted(members):
        if member.startswith("_") and member not in SPECIAL_METHODS:
            continue
        value = getattr(cls, member, dataclasses.MISSING)
        if inspect.isroutine(value) and callable(value):
            entries[f"{name}.{member}"] = {"arguments": arguments_of(value)}
        elif isinstance(value, property) and value.fset is not None:
            entries[f"{name}.{member}"] = {"settable": True}
        elif isinstance(value, property):
            entries[f"{name}.{member}"] = {}
        elif _is_literal(value):
            entries[f"{name}.{member}"] = {"settable": True, "value": _text(value)}
        else:
            entries[f"{name}.{member}"] = {"settable": True}
    return entries


def _public_bases(cls):
    """Return the base classes that a user can name: those that a package exports, and torch's and Python's own."""
    names = []
    for base in cls.__mro__[1:-1]:
        package = importlib.import_module(".".join(base.__module__.split(".")[:2]))
        if base.__module__.partition(".")[0] in FOREIGN_PACKAGES or base.__name__ in getattr(package, "__all__", []):
            names.append(base.__name__)
    return names


@functools.cache
def _instance_attributes(cls):
    """Return the names that a class annotates, or that its methods assign on `self`."""
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    except (OSError, TypeError):
        nodes = []
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {*inspect.get_annotations(cls), *(node.attr for node in stores if ast.unparse(node.value) == "self")}


def arguments_of(function):
    """Return a signature's parts as Python writes them, without annotations: `["a", "b=1", "*", "c=None"]`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A class with a built-in constructor, such as an exception.
        return ["*args"]
    parts = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            parts.append("*args")
        elif parameter.kind is parameter.VAR_KEYWORD:
            parts.append("**kwargs")
        else:
            if parameter.kind is parameter.KEYWORD_ONLY and not {"*", "*args"} & set(parts):
                parts.append("*")
            has_default = parameter.default is not parameter.empty
            parts.append(f"{parameter.name}={_text(parameter.default)}" if has_default else parameter.name)
    if positional_only := sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        parts.insert(positional_only, "/")
    return parts


def _is_literal(value):
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, int | float | str)


def _text(value):
    """Return a value's text, without memory addresses or the names of internal classes."""
    if isinstance(value, enum.Enum):
        return repr(value.value)
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        return f"({', '.join(_text(getattr(value, field.name)) for field in dataclasses.fields(value))})"
    if callable(value) or " at 0x" in repr(value):
        return "..."
    return repr(value)


def describe_registries():
    """Describe each registered component with the options that `espalier list` gives it."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["list", "--json"]) == 0
    entries = {}
    for line in map(json.loads, printed.getvalue().splitlines()):
        component = getattr(framework, line["registry"]).get(line["name"], line["group"])
        facts = {"required": line["required"], "options": line["options"]}
        if getattr(component, "__module__", "").startswith("torch."):  # These options change with the installed torch.
            facts = {"torch": component.__name__}
        elif line["registry"] == "LAYOUTS":
            facts = {"fields": list(component().fields)}
        entries[f"{line['registry']} {line['group']} {line['name']}"] = facts
    return entries


def describe_commands():
    """Describe each command's positional arguments, by position, and its flags."""
    entries = {}
    (commands,) = (action.choices for action in _parser([])._actions if not action.option_strings)
    for command in commands:
        actions = _parser([command])._actions
        positionals = [action for action in actions if not action.option_strings]
        named = {f"<{position}>": action for position, action in enumerate(positionals, 1)}
        named |= {flag: action for action in actions for flag in action.option_strings}
        # Whether argparse calls a positional argument required depends on the version of Python.
        required = [name for name, action in named.items() if action.required and action.nargs not in ("*", "?")]
        entries[command] = {"required": required}
        for name, action in named.items():
            entries[f"{command} {name}"] = {"nargs": action.nargs, "default": _text(action.default)}
            if action.choices:
                entries[f"{command} {name}"]["choices"] = list(action.choices)
    entries |= {flag: {} for action in _parser([])._actions for flag in action.option_strings}
    tools = Path(framework.__file__).parents[1] / "tools"
    return entries | {f"tools/{script.name}": {} for script in sorted(tools.glob("*.py"))}


def _parser(arguments):
    """Return the parser that answers `espalier ARGUMENTS --help`."""
    print_help = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with print_help as called, contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
    return called.call_args.args[0]


_TEXTS = ["the an", "is the", "an is", "the the"]
_CHATS = [{"prompt": text, "completion": "yes"} for text in _TEXTS]
ROWS = {
    "trainer": _CHATS,
    "sft-trainer": _CHATS,
    "text-generation-trainer": _CHATS,
    "nlp-gpt3-trainer": [{"src_txt": text, "tgt_txt": "yes"} for text in _TEXTS],
    "dpo-trainer": [{"prompt": text, "chosen": "yes", "rejected": "no"} for text in _TEXTS],
    "kto-trainer": [{**row, "label": index % 2 == 0} for index, row in enumerate(_CHATS)],
    "embedding-trainer": [{"query": text, "positive": f"{text} yes"} for text in _TEXTS],
}
# The sections that are absent by default, each with the least that turns it on.
OPTIONAL_SECTIONS = {
    "model.lora": {},
    "ref_model": {"name_or_path": "model"},
    "train.checkpoint.best": {"metric_key": "loss"},
    "train.hooks": [{"type": "EarlyStopHook", "metric_key": "loss"}],
    "train.lr_scheduler": {},
    "evaluation.generation": {},
    "megatron": {},
}
# The trainer's arguments that stand for a config key, each with a value that is not the default.
SETTINGS = {
    "work_dir": "elsewhere",
    "seed": 7,
    "max_epochs": 3,
    "train_iters_per_epoch": 1,
    "model_revision": "v1",
    "trust_remote_code": True,
    "device": "cpu",
    "use_fp16": True,
    "compile": True,
    "launcher": "pytorch",
}


def _trainer_arguments(name, options=None):
    """Return the least that builds a trainer. The tiny model is copied, so that no config holds a machine's path."""
    shutil.copytree(TINY_MODEL, "model", dirs_exist_ok=True)
    return {"model": "model", "cfg_options": options, "train_dataset": ROWS[name], "eval_dataset": ROWS[name]}


def _resolved(name, options=None, **settings):
    trainer = framework.build_trainer(name, _trainer_arguments(name, options) | settings)
    return dict(_flattened(json.loads(json.dumps(trainer.cfg.to_dict()))))


def _flattened(value, key=""):
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, inner in enumerate(value):
            yield from _flattened(inner, f"{key}[{index}]")
    else:
        yield key, value


def describe_config():
    """Describe each config key by the default that a built trainer gives it. This writes to the working directory."""
    entries = {}
    for name in ROWS:
        entries |= {f"{name}: {key}": {"default": value} for key, value in _resolved(name).items()}
        lora_lr = _resolved(name, {"model.lora": {}})["train.optimizer.lr"]
        entries[f"{name} with model.lora: train.optimizer.lr"] = {"default": lora_lr}
    for section, least in OPTIONAL_SECTIONS.items():
        for key, value in _resolved("dpo-trainer", {section: least}).items():
            if key.startswith(section):
                entries[f"with {section}: {key}"] = {"default": value}
    # A data source's defaults are not written into the config, so they are read where the source is parsed.
    (source,) = _parse_sources()("rows.jsonl", "dataset.train")
    return entries | {f"dataset.train[0].{key}": {"default": value} for key, value in vars(source).items()}


def _parse_sources():
    try:
        from framework.core.config.data_entries import entries_of
    except ImportError:
        from framework.core.entries import entries_of
    return entries_of


def describe_extending():
    """Describe what docs/extending.md says of a trainer at work. This trains in the working directory."""
    entries, defaults = {}, _resolved("dpo-trainer")
    for name, value in SETTINGS.items():
        resolved = _resolved("dpo-trainer", **{name: value})
        entries[f"argument {name}"] = {"sets": {key: new for key, new in resolved.items() if new != defaults[key]}}

    calls = []

    def recording(name, method):
        def record(self, *args, **kwargs):
            calls.append(name)
            return method(self, *args, **kwargs)

        return record

    stages = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]
    hook = type("Recorder", (Hook,), {name: recording(name, getattr(Hook, name)) for name in stages})()
    overrides = "rebuild_config", "build_model", "to_parallel", "train_step", "evaluation_step"
    base = framework.TRAINERS.get("dpo-trainer")
    subclass = type("Recorded", (base,), {name: recording(name, getattr(base, name)) for name in overrides})

    class Reader(Hook):
        def after_run(self, trainer):
            for name in ("step", "iter", "inner_iter", "epoch", "max_iters", "max_epochs", "iters_per_epoch"):
                entries[f"trainer.{name}"] = {"equals": getattr(trainer, name)}
            entries["trainer.is_main"] = {"equals": trainer.is_main}
            entries["trainer.work_dir"] = {"equals": trainer.work_dir}
            entries["trainer.train_outputs"] = {"keys": sorted(trainer.train_outputs)}
            entries["trainer.metric_values"] = {"keys": sorted(trainer.metric_values)}

    options = {"device": "cpu", "train.precision": "fp32", "train.dataloader.global_batch_size": 2}
    trainer = subclass(**_trainer_arguments("dpo-trainer", options), callbacks=[hook, Reader()])
    trainer.train()
    entries["hook stages"] = {"order": [name for name in calls if name in stages]}
    entries |= {f"override {name}": {"calls": calls.count(name)} for name in overrides}
    entries |= {f"priority of {type(hook).__name__}": {"equals": int(hook.PRIORITY)} for hook in trainer.hooks}
    return entries


def describe_all():
    sections = {"modules": {path: {} for path in module_paths()}}
    root = Path(framework.__file__).parent
    for file in sorted(root.rglob("__init__.py")):
        package = ".".join(file.parent.relative_to(root.parent).parts)
        if entries := describe_package(package):
            sections[package] = entries
    return sections | {
        "registries": describe_registries(),
        "commands": describe_commands(),
        "config": describe_config(),
        "extending": describe_extending(),
    }


def as_json(sections):
    """Return JSON with one entry a line, which is easy to search and to compare."""
    blocks = []
    for section, entries in sections.items():
        lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(facts)}" for name, facts in entries.items())
        blocks.append(f"  {json.dumps(section)}: {{\n{lines}\n  }}")
    return "{\n" + ",\n".join(blocks) + "\n}\n"


if __name__ == "__main__":
    if Path(framework.__file__).parents[1] == Path(__file__).parents[2]:
        raise SystemExit("This would describe the present code. Set PYTHONPATH to a checkout of the release.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["ESPALIER_CACHE"] = os.path.join(folder, "cache")
        SNAPSHOT.write_text(as_json(describe_all()), encoding="utf-8")
