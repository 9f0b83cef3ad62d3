"""A run that takes each of its three steps under another layout is the single process's run."""

import pytest

from tests.parallel.jobs import assert_same_run, job, launch_jobs, selected
from tests.support.ranks import run_job
from tests.support.runs import read_log

pytestmark = pytest.mark.slow
# The layout of each step. None is one process, which only the first or the last step may be.
RELAYS = {
    "dpo": ("fsdp", "sp", "zero3"),
    "gpt2": ("zero3", "tp", "pp"),
    "lora": (None, "zero2", "vpp"),
    "grpo_lag": (None, "fsdp", "zero3"),
    "encoder": ("zero1", "ddp", None),
    "gemma4.sft": ("pp", "zero3_bare", "fsdp"),
    "qwen3_5_moe.experts": ("zero3_bare", "pp", "fsdp"),
}


def one_step(root, recipe, index):
    given = job(root, recipe, RELAYS[recipe][index])
    given["options"]["train.checkpoint.period.by_epoch"] = False
    return given | {"work_dir": str(root / f"{recipe}-relay"), "kill_before": index + 2}


@pytest.fixture(scope="module")
def failures(request, root, tmp_path_factory):
    """Takes the selected relays as far as their last step on two processes, and returns the failures by recipe."""
    folder, jobs, failed = tmp_path_factory.mktemp("relays"), {}, {}
    for recipe in selected(request, "recipe"):
        if RELAYS[recipe][0] is None:
            try:
                with pytest.MonkeyPatch.context() as patch:
                    patch.setenv("ESPALIER_CACHE", str(root / "cache"))
                    run_job(one_step(root, recipe, 0), None)
            except Exception as error:
                failed[recipe] = error
                continue
        jobs |= {f"{recipe}-{index}": one_step(root, recipe, index) for index in range(3) if RELAYS[recipe][index]}
    for name, output in launch_jobs(2, jobs, folder).items():
        failed.setdefault(name.partition("-")[0], AssertionError(output))
    return failed


@pytest.mark.parametrize("recipe", RELAYS)
def test_a_checkpoint_resumes_under_another_layout(recipe, failures, root, alone):
    if recipe in failures:
        raise failures[recipe]
    if RELAYS[recipe][2] is None:
        run_job(one_step(root, recipe, 2), None)
    assert [line["first_step"] for line in read_log(root / f"{recipe}-relay", "start")] == [1, 2, 3]
    assert_same_run(root / f"{recipe}-relay", alone(recipe))
