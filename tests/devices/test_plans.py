"""What a run plans by default on a simulated T4, for models of real sizes and for a run of an earlier release."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

import framework
from tests.released.test_checkpoints import FIXTURES
from tests.support import oracle, tiny
from tests.support.runs import ONE_STEP, chats, first_step, read_log

CARD = "t4"
pytestmark = pytest.mark.slow
QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def plan(options):
    trainer = framework.build_trainer("sft-trainer", {"cfg_options": options, "train_dataset": chats(8)})
    trainer.engine.budget.require_room()
    return trainer.runtime.precision, trainer.engine.budget.plan


def test_lora_on_a_model_of_4b_fits(worker):
    AutoConfig.for_model("qwen3", **QWEN3_4B).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Path("model/model.safetensors").touch()
    options = {"model.name_or_path": "model", "model.lora": {}}
    precision, chosen = worker.call(plan, options)
    assert precision == "fp16"
    assert chosen.max_tokens >= 1024
    with pytest.raises(Exception, match="this model does not fit"):
        worker.call(plan, options | {"train.precision": "fp32"})


def finish():
    framework.build_trainer(default_args={"cfg_file": "job.json", "cfg_options": {"device": "auto"}}).train()


def test_a_run_that_an_earlier_release_began_in_fp32_ends_in_fp32(worker):
    shutil.copytree(FIXTURES / "identity_bf16_base", ".", dirs_exist_ok=True)
    worker.call(finish)
    assert [(line["device"], line["precision"]) for line in read_log("run", "start")][1:] == [("cuda:0", "fp32")]
    oracle.assert_tensors_match(load_file("run/output/model.safetensors"), load_file("unbroken.safetensors"))


def gradients(model, device, max_tokens):
    options = ONE_STEP | {"model.name_or_path": model, "model.lora": {}, "device": device, "train.precision": "fp32"}
    options |= {"train.work_dir": device, "train.dataloader.max_tokens": max_tokens}
    _, found = first_step(framework.build_trainer("sft-trainer", {"cfg_options": options, "train_dataset": chats(8)}))
    return {name: gradient.cpu() for name, gradient in found.items()}


def test_an_adapters_gradients_add_up_over_micro_batches(worker, saved):
    oracle.assert_tensors_match(worker.call(gradients, saved(), "cuda", 100), gradients(saved(), "cpu", 4096))
