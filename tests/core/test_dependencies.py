"""pyproject.toml declares what the package imports, and nothing else."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DISTRIBUTIONS = {
    "fla": "flash-linear-attention",
    "megatron": "megatron-core",
    "mlflow": "mlflow-skinny",
    "PIL": "pillow",
    "yaml": "pyyaml",
}
# torch.utils.tensorboard imports it.
NEEDED_INDIRECTLY = {"tensorboard"}
# MLflow imports the first two for a local store, and the third is imported only inside a notebook.
UNPAIRED = {"alembic", "sqlalchemy", "ipython"}
# The folders that may import an extra's packages.
EXTRA_FOLDERS = {
    "benchmark": "benchmark",
    "cuda": "ops",
    "datasets": "data",
    "deepspeed": "parallel",
    "fla": "models",
    "gpt3": "data",
    "mcp": "rl",
    "megatron": "parallel",
    "mlflow": "hooks",
    "npu": "ops",
    "swanlab": "hooks",
    "vllm": "rl",
    "wandb": "hooks",
}
# These extras' packages are imported by different folders.
PACKAGE_FOLDERS = {
    "openenv": {"httpx": "rl", "openenv": "core", "websockets": "core"},
    "quantization": {"bitsandbytes": "models", "torchao": "optim"},
}


def declared(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imported(folder):
    modules = set()
    for path in folder.rglob("*.py") if folder.is_dir() else [folder]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"framework"}
    return {canonicalize_name(DISTRIBUTIONS.get(package, package)) for package in packages}


def test_imports_and_declarations_agree():
    required = declared(PROJECT["dependencies"])
    extras = {name: declared(listed) for name, listed in PROJECT["optional-dependencies"].items()}
    assert extras.keys() == {*EXTRA_FOLDERS, *PACKAGE_FOLDERS, "lint", "test"}
    for name, folders in PACKAGE_FOLDERS.items():
        assert extras[name] == folders.keys()
    used = set(NEEDED_INDIRECTLY)
    for part in [*ROOT.glob("framework/*/"), *ROOT.glob("framework/*.py")]:
        packages = imported(part)
        optional = set().union(*(extras[name] for name, folder in EXTRA_FOLDERS.items() if folder == part.name))
        for folders in PACKAGE_FOLDERS.values():
            optional |= {package for package, folder in folders.items() if folder == part.name}
        assert packages - required - UNPAIRED == optional - UNPAIRED, f"framework/{part.name}"
        used |= packages
    assert required - used == set()
