import functools

import pytest

from tests.devices import cases
from tests.simulator.worker import CardWorker

pytest.register_assert_rewrite("tests.devices.comparison")


@pytest.fixture(scope="module")
def worker(request):
    """A process with the simulated card that the test file names as `CARD`."""
    process = CardWorker(request.module.CARD)
    yield process
    process.close()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Returns the folder of a model that `cases.py` names. Tests must not change it."""

    @functools.cache
    def folder(name):
        return cases.save_model(name, tmp_path_factory.mktemp("model"))

    return folder
