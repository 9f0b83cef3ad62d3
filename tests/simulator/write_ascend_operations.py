"""Writes `ascend_operations.txt` from wheels of torch-npu, which need not be installed.

pip download --no-deps torch-npu==2.11.0
python -m tests.simulator.write_ascend_operations torch_npu-*.whl
"""

import sys
import zipfile
from pathlib import Path

import yaml

_LIST = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"


def operations_of(wheel: Path) -> set[str]:
    """Return the aten operations that the wheel has a kernel for, each with its overload."""
    with zipfile.ZipFile(wheel) as archive:
        sections = yaml.safe_load(archive.read(_LIST))
    names = set()
    for entry in [*sections["supported"], *(sections.get("autograd") or [])]:
        signature = entry if isinstance(entry, str) else entry["func"]
        names.add(signature.partition("(")[0])
    return names


def main() -> None:
    wheels = sorted(map(Path, sys.argv[1:]))
    versions = ", ".join(wheel.name.split("-")[1] for wheel in wheels)
    lines = [
        f"# The aten operations that have a kernel in each of torch-npu {versions} (BSD licence).",
        f"# The names are from {_LIST} in its wheels on PyPI.",
        "# write_ascend_operations.py writes this file.",
        *sorted(set.intersection(*map(operations_of, wheels))),
    ]
    Path(__file__).with_name("ascend_operations.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
