"""Today's families on two processes.

Any `FAMILY.RECIPE-LAYOUT` is a valid case. For time, these are a selection in which every family appears, and every
strategy.
"""

import pytest

from tests.parallel.jobs import assert_exports_again, assert_same_run

pytestmark = pytest.mark.slow
# Gemma 4's and Qwen3.5-MoE's further strategies are in test_layouts_resume.py.
CASES = [
    *["gemma4.sft-pp", "gemma4.sft-tp", "qwen3_5_moe.experts-ddp", "qwen3_5.bf16_files-vpp"],
    *["nemotron_h.sft_lora-pp", "nemotron_h.sft_lora-zero3_bare", "granitemoehybrid.dpo-zero2", "lfm2.dpo_lora-tp"],
    *["qwen3_next.dpo-fsdp", "deepseek_v3.dpo_lora-cp", "gpt_oss.experts-zero3_bare"],
    *["qwen3_vl.sft_lora-pp", "gemma3.dpo-sp", "mistral3.dpo_lora-zero2"],
    *["sparse-ddp", "sparse_lora-fsdp", "chunked-zero3_bare"],
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)


@pytest.mark.parametrize("case", ["gemma4.sft-pp"])
def test_one_process_exports_a_checkpoint_of_any_layout(run, espalier):
    assert_exports_again(run, espalier)
