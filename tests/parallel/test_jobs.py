"""The launcher that the layout tests share."""

import pytest

from tests.parallel.jobs import job, launch_jobs
from tests.support.runs import read_log


@pytest.mark.slow
def test_a_job_that_crashes_fails_alone(root, tmp_path):
    working = job(root, "phi", "ddp")
    failures = launch_jobs(2, {"before": working, "broken": {}, "after": working}, tmp_path)
    assert list(failures) == ["broken"]
    assert "KeyError" in failures["broken"]
    assert len(read_log(tmp_path / "before")) == len(read_log(tmp_path / "after")) == 3
