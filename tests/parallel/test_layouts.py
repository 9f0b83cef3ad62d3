"""SFT and DPO under every strategy give the single process's run."""

import pytest

from tests.parallel.jobs import assert_exports_again, assert_same_run, cases
from tests.support.runs import read_log

STRATEGIES = ["ddp", "fsdp", "zero1", "zero2", "zero3", "tp", "sp", "pp", "vpp", "cp", "mdp"]
# A reference model runs under ZeRO-1 as under ZeRO-2, and under Megatron's plain replicas as under `cp`.
DPO_CASES = cases(["dpo"], [name for name in STRATEGIES if name not in ("zero1", "mdp")])
SPLIT_THE_MODEL = {"fsdp", "zero3", "tp", "sp", "pp", "vpp"}
pytestmark = pytest.mark.slow_except("dpo-ddp", "dpo-fsdp", "dpo-zero3", "sft-sp", "sft-pp")


@pytest.mark.parametrize("case", cases(["sft"], STRATEGIES) + DPO_CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)


@pytest.mark.parametrize("case", ["dpo-fsdp", "dpo-zero3", "dpo-vpp"])
def test_one_process_exports_a_checkpoint_of_any_layout(run, espalier):
    assert_exports_again(run, espalier)


@pytest.mark.parametrize("case", DPO_CASES)
def test_dpo_starts_at_ln_2(run):
    assert read_log(run)[0]["loss"] == pytest.approx(0.693147, abs=1e-6)


@pytest.mark.parametrize("case", cases(["sft"], STRATEGIES))
def test_a_split_model_is_split(case, run):
    (start,) = read_log(run, "start")
    share = start["local_parameters"] / start["parameters"]
    if case.removeprefix("sft-") in SPLIT_THE_MODEL:
        assert share < 0.6
    else:
        assert share == 1
