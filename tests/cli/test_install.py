"""The package as a user gets it, with no checkout in sight."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.runs import read_log

ROOT = Path(__file__).parents[2]
PIP = "-m", "pip", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"


def call(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def installed(folder, source):
    """A new environment that borrows only the dependencies: a path file does not bring an editable install along."""
    venv.create(folder)
    packages = next(Path(folder).resolve().glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    call(f"{folder}/bin/python", *PIP, "install", *OFFLINE, "--ignore-installed", source)
    return {str(path.relative_to(packages)) for path in (packages / "framework").rglob("*.*") if path.suffix != ".pyc"}


@pytest.mark.slow
def test_from_a_wheel_and_from_git_the_quick_start_runs(hubs, saved):
    for name in ("framework", "configs"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, "source")
    shipped = {
        str(path.relative_to("source")).replace("configs/", "framework/examples/")
        for path in Path("source").glob("*/**/*.*")
    }
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
    ):
        call("git", *step, cwd="source")
    call(sys.executable, *PIP, "wheel", *OFFLINE, "./source")
    assert installed("from_git", f"git+{Path('source').resolve().as_uri()}") == shipped
    assert installed("from_wheel", next(Path().glob("espalier-*.whl"))) == shipped
    shutil.rmtree("source")

    hubs.publish("huggingface", "HuggingFaceTB/SmolLM2-135M-Instruct", saved())
    assert "from_wheel" in call("from_wheel/bin/espalier", "train", "quickstart").stderr
    first, *_, last = read_log("work_dirs/quickstart", "eval")
    assert last["loss"] < first["loss"]
    call("from_git/bin/espalier", "report", "work_dirs/quickstart", "--samples", "0")
    call("from_git/bin/espalier", "examples")
    assert Path("configs/data/house_style.jsonl").read_bytes() == (ROOT / "configs/data/house_style.jsonl").read_bytes()
