"""Today's families on two processes.

Any `FAMILY.RECIPE-LAYOUT` is a valid case. For time, these are a selection in which every family appears, and every
strategy gets recurrent layers and experts.
"""

import pytest

from tests.parallel.jobs import assert_exports_again, assert_same_run

pytestmark = pytest.mark.slow
CASES = [
    *["gemma4.sft-pp", "gemma4.sft-zero3_bare", "gemma4.sft-tp", "gemma4.dpo_lora-fsdp", "gemma4.dpo_lora-cp"],
    *["qwen3_5_moe.sft-vpp", "qwen3_5_moe.sft-fsdp", "qwen3_5_moe.sft-tp"],
    *["nemotron_h.sft_lora-pp", "nemotron_h.sft_lora-zero3_bare"],
    *["granitemoehybrid.dpo-pp", "granitemoehybrid.dpo-zero3_bare"],
    *["qwen3_vl.sft_lora-pp", "qwen3_vl.sft_lora-sp", "lfm2.sft-pp"],
    *["deepseek_v3.dpo-zero2", "gpt_oss.dpo_lora-fsdp", "qwen3_next.dpo_lora-ddp"],
    *["qwen3_5.dpo-zero2", "gemma3.sft-ddp", "mistral3.dpo_lora-pp"],
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)


@pytest.mark.parametrize("case", ["gemma4.sft-pp"])
def test_one_process_exports_a_checkpoint_of_any_layout(run, espalier):
    assert_exports_again(run, espalier)
