"""The launcher that the layout tests share."""

import re

import pytest

from tests.parallel.jobs import job, launch_jobs
from tests.support.runs import read_log


def with_trainer(given, name):
    return given | {"options": given["options"] | {"train.type": name}}


@pytest.mark.slow
def test_a_rank_that_dies_of_a_signal_leaves_its_stacks_in_the_failure(root, tmp_path):
    failure = launch_jobs(2, {"aborted": with_trainer(job(root, "phi", "ddp"), "aborting-trainer")}, tmp_path)[
        "aborted"
    ]
    assert "rank 1 died of SIGABRT" in failure
    assert re.search(r'ranks.py", line \d+ in train_step', failure)
    assert "ProcessGroupGloo::runLoop" in failure


@pytest.mark.slow
def test_a_job_that_crashes_fails_alone(root, tmp_path):
    working = job(root, "phi", "ddp")
    # One rank is ready for the broken job while the other is still in the one before it.
    lingering = with_trainer(working, "lingering-trainer")
    failures = launch_jobs(2, {"before": lingering, "broken": {}, "after": working}, tmp_path)
    assert list(failures) == ["broken"]
    assert "KeyError" in failures["broken"]
    assert len(read_log(tmp_path / "before")) == len(read_log(tmp_path / "after")) == 3
