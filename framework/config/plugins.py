"""Imports the modules and files that register a user's components."""

import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path

from framework.config.checker import Checker
from framework.core import UserError, first_line


def import_plugins(names: object) -> None:
    """Import the config's `plugins`, which is one name or a list. All failures are raised as one ConfigError."""
    checker = Checker()
    for name in names if isinstance(names, list) else [names]:
        with checker.at("plugins"):
            import_plugin(str(name))
    checker.finish()


def import_plugin(name: str) -> None:
    """Import a module by name or a `.py` file by path, once. Both are looked for in the working directory."""
    try:
        if name.endswith(".py"):
            _import_file(Path(name).expanduser().resolve())
        else:
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
            importlib.import_module(name)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise UserError(f"cannot import '{name}'{location}: {type(error).__name__}: {first_line(error)}") from error


def _import_file(path: Path) -> None:
    # Named after the whole path, so that a plug-in called `json.py` shadows nothing.
    name = f"espalier_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
