"""Model families, users' wrappers and optimizers, half precision and dropout on two processes."""

from pathlib import Path

import pytest

from tests.parallel.jobs import assert_exports_again, assert_same_run, on_request
from tests.support.runs import read_log

pytestmark = pytest.mark.slow
CASES = [
    *["gpt2-vpp", "gpt2_lora-sp", "gpt3-tp", *on_request("gpt2-sp", "gpt3-pp")],
    *["phi-sp", "phi3-tp", "olmo2-sp", "mixtral-sp", "gpt_oss-cp", "padded-fsdp"],
    *["own_optimizer-fsdp", "plain_wrapper-ddp", "torch_ddp-ddp", "buckets-ddp"],
    *["router_loss-ddp", "router_loss-mdp", *on_request("router_loss-fsdp", "router_loss-zero3")],
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)


@pytest.mark.parametrize("case", ["bf16-sp", "bf16-zero3", "fp16-fsdp", "fp16-pp", "half_lora-fsdp", "half_lora-tp"])
def test_half_precision_differs_by_its_rounding_only(case, run, single_run):
    epsilon = 2**-10 if case.startswith("fp16") else 2**-7
    assert_same_run(run, single_run, 4 * epsilon)


@pytest.mark.parametrize("case", ["gpt_oss.bf16-fsdp", "bf16_files-fsdp", "nemotron_h.bf16-fsdp"])
def test_gathering_in_bf16_rounds_nothing_that_one_process_does_not(run, single_run):
    first, expected = read_log(run)[0], read_log(single_run)[0]
    assert first["loss"] == expected["loss"]
    assert first["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-6)


@pytest.mark.parametrize("case", ["dropout-tp", "dropout-vpp"])
def test_dropout_is_replayed_and_copies_stay_equal(run):
    """The trainer checks both, on every rank and at every step."""
    assert len(read_log(run)) == 3


@pytest.mark.parametrize("case", ["gpt3-tp"])
def test_one_process_exports_a_checkpoint_of_any_layout(run, espalier):
    assert_exports_again(run, espalier)


@pytest.mark.parametrize(
    ("case", "message"), [("padded-cp", "can take a token tree"), ("encoder-tp", "this model is an encoder")]
)
def test_a_model_that_megatron_cannot_take_is_pointed_elsewhere(run, message):
    refusal = Path(f"{run}.refused").read_text()
    assert message in refusal
    assert "FullyShardedDataParallel" in refusal
