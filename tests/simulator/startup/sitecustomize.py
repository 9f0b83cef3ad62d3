"""Python imports this as it starts, if this folder is on PYTHONPATH. That is how workers get the simulated card."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent


def _install_simulator() -> None:
    # A plain import would run `tests/__init__.py`, which points the hub clients at a mock.
    spec = importlib.util.spec_from_file_location("tests.simulator", _FOLDER.parent / "__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("tests.simulator.installer").install_with_torch()


def _run_hidden_sitecustomize() -> None:
    """Run the machine's own module of this name, if it has one."""
    other_paths = [path for path in sys.path if Path(path) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", other_paths)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("ESPALIER_SIMULATED_CARD"):
    _install_simulator()
_run_hidden_sitecustomize()
