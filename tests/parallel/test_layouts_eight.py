"""Several kinds of parallelism at once give the single process's run."""

import pytest

from tests.parallel.jobs import assert_same_run, cases

pytestmark = pytest.mark.slow
PROCESSES = 8


@pytest.mark.parametrize("case", [*cases(["dpo", "gpt2_lora", "embedding"], ["tp_pp_cp"]), "gpt2-pp4_dp", "phi-cp4_dp"])
def test_eight_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
