"""The plan of a model with experts under FSDP, and a dry run that plans for another cluster."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from framework.core.runtime import distributed
from framework.memory.activations import measure_activations
from framework.memory.plan import GIB, Footprint, shortage
from framework.memory.size import ModelSize
from tests.support import runs, sparse, tiny
from tests.support.memory import PeakMemory

WIDTH, INNER, EXPERTS, ROUTES, LAYERS = 2048, 768, 128, 8, 2
LAYER_OF_EXPERTS = EXPERTS * 3 * WIDTH * INNER
FSDP = "parallel.type=FullyShardedDataParallel"


def config(**settings):
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": INNER, "num_experts": EXPERTS, "vocab_size": 512}
    # Attention is so narrow that the experts are all but the whole model.
    attention = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    return Qwen3MoeConfig(**sizes, **attention, num_experts_per_tok=ROUTES, num_hidden_layers=LAYERS, **settings)


@functools.cache
def meta_model():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config())


def sharded(replicas, expert_ranks=1):
    alone = Footprint(ModelSize.of(meta_model(), None), 2, 4, 2, 0, may_divide_experts=True)
    return replace(alone, zero_stage=3, is_fsdp=True, replicas=replicas, expert_ranks=expert_ranks)


@pytest.mark.parametrize(
    ("replicas", "expert_ranks", "bytes_per_entry"),
    [
        (16, 1, 2 + 2 + 2 + 4),  # In bf16 a layer, the next one and a gradient, and the gradient before in fp32.
        (16, 4, (2 + 4 + 4 / 4) / 4),  # A quarter of the experts' gradient in bf16 and in fp32, and its shard.
        (16, 16, (2 + 4 + 4) / 16),
    ],
)
def test_a_rank_gathers_only_its_own_experts(replicas, expert_ranks, bytes_per_entry):
    footprint = sharded(replicas, expert_ranks)
    assert footprint.gathered == pytest.approx(bytes_per_entry * LAYER_OF_EXPERTS, rel=0.05)
    assert footprint.fixed == 16 * footprint.size.parameters // replicas + footprint.gathered


def test_layers_that_stay_gathered_count():
    kept = replace(sharded(16, 4), reshards=False).gathered - sharded(16, 4).gathered
    assert kept == pytest.approx((LAYERS - 1) * 2 * LAYER_OF_EXPERTS / 4, rel=0.01)


def test_a_dense_model_is_planned_by_its_shards_alone():
    footprint = replace(sharded(4), size=ModelSize.of(tiny.model("llama"), None))
    assert footprint.fixed == 4 * footprint.size.parameters


@pytest.mark.slow
def test_the_rows_that_come_back_from_other_ranks_are_kept_in_fp32():
    whole, divided = (measure_activations(meta_model(), torch.bfloat16, False, False, exchanges=on) for on in (0, 1))
    assert divided.layers.per_token - whole.layers.per_token == pytest.approx(LAYERS * ROUTES * WIDTH * 2, rel=0.02)


def test_dividing_is_offered_where_no_number_of_devices_could_gather_a_layer():
    free = 8 * LAYER_OF_EXPERTS
    assert "parallel.expert_parallel_size=8 on 8 devices" in shortage(sharded(4), free, 128, True)
    assert FSDP not in shortage(replace(sharded(4), may_divide_experts=False), free, 128, True)


@pytest.mark.slow
def test_an_indexers_scores_count_on_a_long_sequence():
    model = sparse.model("deepseek_v32")
    model = type(model)(type(model.config)(**model.config.to_dict() | {"index_n_heads": 64}))
    with torch.no_grad(), PeakMemory() as memory:
        model.model(input_ids=torch.zeros(1, 256, dtype=torch.int64), use_cache=False)
    footprint = Footprint(ModelSize.of(model, None), 4, 4, 2, 0, longest_sequence=256)
    assert footprint.activations(256, recompute=True) == pytest.approx(memory.peak, rel=0.15)


@pytest.fixture
def plan(command, tmp_path):
    """A dry run on a folder without weights, whose config says that they are in FP8."""
    config(dtype="bfloat16", quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path / "outline")
    tiny.tokenizer().save_pretrained(tmp_path / "outline")
    data = runs.write_jsonl("rows.jsonl", runs.chats(32))
    settings = f"model.name_or_path={tmp_path / 'outline'}", FSDP, "train.dataloader.global_batch_size=32"
    return lambda *arguments: command("train", data, *settings, *arguments, kind="sft")


@pytest.mark.slow
def test_one_process_plans_for_a_cluster(plan):
    flags = "--dry-run", "--processes=32", "--device-memory=79.5"
    status, out, _ = plan("parallel.expert_parallel_size=4", "train.precision=auto", "device=auto", *flags)
    lines = dict(re.findall(r"(\w+): +(.*)", out))
    assert status == 0
    assert "32 data-parallel replicas, sharded in 4 groups of 8" in lines["layout"]
    assert "runs 32 of a layer's 128 experts, sharded over the 2 ranks" in lines["layout"]
    entries = meta_model().num_parameters() / GIB
    assert f"of 79.5 GiB free on cuda: {16 * entries / 8:.1f} GiB for weights" in lines["memory"]
    assert lines["scratch"].startswith(f"up to {2 * entries:.1f} GiB")
    assert f"up to {(4 + 2 + 2) * entries:.1f} GiB for an export's scratch" in lines["disk"]
    assert not Path("run").exists()
    assert distributed.world_size() == 1
    assert "LOCAL_WORLD_SIZE" not in os.environ


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes=8", "Add --dry-run"),
        ("--processes=12 --dry-run", "12 do not fill machines of 8"),
        ("parallel.expert_parallel_size=4 --processes=6 --dry-run", "4 does not divide the run's 6 processes"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(plan, flags, message):
    status, _, errors = plan(*flags.split())
    assert status == 2
    assert message in errors
