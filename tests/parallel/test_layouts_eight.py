"""Several kinds of parallelism at once give the single process's run."""

import pytest

from tests.parallel.jobs import assert_same_run, on_request

pytestmark = pytest.mark.slow
PROCESSES = 8
CASES = ["dpo-tp_pp_cp", "gpt2-pp4_dp", *on_request("gpt2_lora-tp_pp_cp", "embedding-tp_pp_cp", "phi-cp4_dp")]


@pytest.mark.parametrize("case", CASES)
def test_eight_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
