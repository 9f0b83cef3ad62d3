import functools
import gc
import itertools
import json
import os
import sys
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import modelscope_hub.config
import pytest
import torch
import transformers

import framework
from framework.cli import main
from framework.core.runtime.distributed import accelerator
from framework.models.patches.recurrent import enable_tree_recurrence
from tests import HUBS
from tests.support import families, sentences, tiny

transformers.utils.logging.disable_progress_bar()
# Tiny tensors lose more to waking a second thread than they gain.
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("slow_except")
        if marker and not any(fnmatchcase(item.callspec.id, pattern) for pattern in marker.args):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Or each `gc.collect()` of the package would walk all that the tests have imported.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports what is frozen at exit as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("npu") and accelerator() != "npu":
        pytest.skip("needs an Ascend NPU")
    if item.get_closest_marker("cuda") and find_spec("fla"):
        _keep_oracles_from_gpu_kernels()


@functools.cache
def _keep_oracles_from_gpu_kernels():
    """The oracles run on the CPU, where transformers 5.17 would still call flash-linear-attention."""
    for family in families.RECURRENT:
        enable_tree_recurrence(families.model(family))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own working directory, cache and registrations."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ESPALIER_CACHE", str(tmp_path / "cache"))
    for registry in (getattr(framework, name) for name in framework.__all__ if name.isupper()):
        monkeypatch.setattr(registry, "modules", {key: dict(group) for key, group in registry.modules.items()})
    for name in [name for name in sys.modules if name.startswith("espalier_plugin_")]:
        del sys.modules[name]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model. Tests must not change it."""

    @functools.cache
    def folder(family="llama", seed=0, **settings):
        return tiny.save(tmp_path_factory.mktemp(family), family, seed, **settings)

    return folder


@pytest.fixture
def make(saved):
    """Builds a trainer in fp32 on CPU, by default for the tiny Llama and in a new work folder."""
    numbers = itertools.count()

    def trainer(kind, rows, options=None, **arguments):
        cfg = {
            "device": "cpu",
            "model": {"name_or_path": saved()},
            "train": {"work_dir": f"run{next(numbers)}", "precision": "fp32"},
        }
        given = {"cfg_file": cfg, "cfg_options": options, "train_dataset": rows, **arguments}
        return framework.build_trainer(f"{kind}-trainer", given)

    return trainer


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny model without a head. Tests must not change it."""

    @functools.cache
    def folder(family="bert", **settings):
        return sentences.save(tmp_path_factory.mktemp(family), family, **settings)

    return folder


@pytest.fixture
def embedding(make, encoder):
    def trainer(rows, options=None, family="bert", eval_dataset=None, **settings):
        options = {"model.name_or_path": encoder(family, **settings), **(options or {})}
        return make("embedding", rows, options, eval_dataset=eval_dataset)

    return trainer


@pytest.fixture
def command(saved, capsys):
    """Runs a command on the contract's three-line config, and returns its status, stdout and stderr."""

    def run(name, data, *arguments, kind="dpo"):
        cfg = {
            "model": {"name_or_path": saved()},
            "dataset": {"train": str(data)},
            "train": {"type": f"{kind}-trainer", "work_dir": "run"},
        }
        Path("job.json").write_text(json.dumps(cfg))
        capsys.readouterr()
        return main([name, "job.json", *arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any model's weights are loaded."""
    for auto_class in (
        transformers.AutoModel,
        transformers.AutoModelForCausalLM,
        transformers.AutoModelForImageTextToText,
    ):
        monkeypatch.setattr(auto_class, "from_pretrained", lambda *args, **kwargs: pytest.fail("weights were loaded"))


@pytest.fixture
def no_probe(monkeypatch):
    """Checkpoints and exports take no probe, so that a test which counts passes sees only those of training."""
    for module in ("run.checkpointer", "export.from_run"):
        monkeypatch.setattr(f"framework.{module}.take_probe", lambda engine: None)


@pytest.fixture
def hubs(monkeypatch, tmp_path):
    """The loopback hubs, empty, and empty caches for their clients."""
    HUBS.clear()
    for name, value in HUBS.environment(tmp_path / "hubs").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", os.environ["HF_HUB_CACHE"])
    modelscope_hub.config.set_default_config(None)
    yield HUBS
    HUBS.clear()


@pytest.fixture
def espalier(capsys):
    """Runs a command in this process, and returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run
