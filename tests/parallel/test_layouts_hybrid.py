"""FSDP that shards within a machine and replicates across machines, on four processes."""

from pathlib import Path

import pytest

from tests.parallel.jobs import assert_exports_again, assert_same_run, job, launch_jobs
from tests.support.runs import read_log

pytestmark = pytest.mark.slow
RELAY = "hybrid", "fsdp", "hybrid_by_hand"


@pytest.fixture(scope="module")
def folder(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    jobs = {"whole": job(root, "accumulated", "hybrid"), "refused": job(root, "sft", "hybrid_of_three")}

    for index, layout in enumerate(RELAY):
        step = job(root, "dpo", layout) | {"work_dir": str(folder / "relay"), "kill_before": index + 2}
        step["options"]["train.checkpoint.period.by_epoch"] = False
        jobs[f"step{index}"] = step
    for output in launch_jobs(4, jobs, folder).values():
        pytest.fail(output, pytrace=False)
    return folder


def test_two_machines_give_one_processes_run(folder, alone, espalier):
    assert_same_run(folder / "whole", alone("accumulated"))
    (start,) = read_log(folder / "whole", "start")
    assert start["local_parameters"] / start["parameters"] == pytest.approx(1 / 2, abs=0.02)
    assert_exports_again(folder / "whole", espalier)


def test_a_checkpoint_resumes_under_another_shard_size(folder, alone):
    shares = [line["local_parameters"] / line["parameters"] for line in read_log(folder / "relay", "start")]
    assert shares == pytest.approx([1 / 2, 1 / 4, 1 / 2], abs=0.02)
    assert_same_run(folder / "relay", alone("dpo"))


def test_a_size_that_does_not_divide_the_processes_is_refused(folder):
    assert "parallel.shard_size: 3 does not divide the run's 4" in Path(folder / "refused.refused").read_text()
