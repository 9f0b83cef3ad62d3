"""A test names its job in a parameter `case`. The selected tests of a file share one launch, which runs only theirs."""

import functools

import pytest

from tests.parallel.jobs import job, launch_jobs, selected
from tests.support.ranks import run_job


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """The folder of the jobs' models and of their runs on one process."""
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="session")
def alone(root):
    """Returns the work folder of a recipe's run on one process."""

    @functools.cache
    def work_dir(recipe):
        given = job(root, recipe)
        given["options"].pop("train.compile", None)
        run_job(given, root / f"{recipe}-alone")
        return root / f"{recipe}-alone"

    return work_dir


@pytest.fixture(scope="module")
def launch(request, root, tmp_path_factory):
    """The folder and the failures of the file's jobs, which run on two processes unless the file sets `PROCESSES`."""
    folder = tmp_path_factory.mktemp("launch")
    jobs = {case: job(root, *case.split("-")) for case in selected(request, "case")}
    return folder, launch_jobs(getattr(request.module, "PROCESSES", 2), jobs, folder)


@pytest.fixture
def run(case, launch):
    """The work folder of the case's run on several processes."""
    folder, failures = launch
    if case in failures:
        pytest.fail(failures[case], pytrace=False)
    return folder / case


@pytest.fixture
def single_run(case, alone):
    """The work folder of the same recipe's run on one process."""
    return alone(case.partition("-")[0])
