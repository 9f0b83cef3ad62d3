"""`espalier examples` copies the example configs and their data. Other commands find an example here by name."""

import argparse
import shutil
from pathlib import Path

from framework.core import UserError, say

_PACKAGE = Path(__file__).parents[1]
# An installed package holds the examples. In a checkout they lie beside it.
EXAMPLES = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent / "configs"
# Paths inside the example configs start with this, and the examples are copied to this folder.
_PREFIX = "configs/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "An example also runs by its name alone, from any folder: espalier train quickstart"


def run(arguments: argparse.Namespace) -> None:
    files = [file for file in sorted(EXAMPLES.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    targets = {file: _PREFIX / file.relative_to(EXAMPLES) for file in files}
    missing = {file: target for file, target in targets.items() if not target.exists()}
    try:
        for file, target in missing.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    except OSError as error:
        raise UserError(f"cannot write {error.filename} ({error.strerror}). Run this in another folder.") from None
    say(f"copied {len(missing)} files to {_PREFIX}, and left {len(files) - len(missing)} that were there as they are")


def find_example(name: str) -> Path | None:
    """Return the example config that `name` stands for, or None. A user's file of that name always wins.

    An example is named as `quickstart`, or as `configs/quickstart.json` if the working directory has no `configs`.
    """
    if Path(name).is_file():
        return None
    for file in [*EXAMPLES.glob("*.json"), *EXAMPLES.glob("*.yaml")]:
        if name == file.stem or (name == _PREFIX + file.name and not Path(_PREFIX).exists()):
            return file
    return None


def resolve_example_paths(value: object) -> object:
    """Return a copy of an example config, or of a part of one, whose paths point to the installed data and plug-ins."""
    if isinstance(value, dict):
        return {key: resolve_example_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve_example_paths(item) for item in value]
    if isinstance(value, str) and value.startswith(_PREFIX):
        return str(EXAMPLES / value.removeprefix(_PREFIX))
    return value
