"""LoRA on fused experts, against plain peft."""

import functools
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from framework.checkpoint.state import TrainingState
from framework.checkpoint.tensors import load_tensors
from framework.core.errors import ConfigError, UserError
from tests.support import families, oracle, tiny
from tests.support.runs import ONE_STEP, assert_step_matches, chats

GATED = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = {"gpt_oss": GATED, "qwen3_next": GATED, "nemotron_h": ["experts.up_proj", "experts.down_proj"]}
IDS = torch.arange(3, 23)[None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda family: families.save(tmp_path_factory.mktemp(family), family))


def assert_step_is_pefts(trainer, base, lora, rows):
    """Give `base` the adapter `lora`, and both it and the trainer's the same random weights, and compare one step."""
    plain = get_peft_model(base, LoraConfig(lora_alpha=32, **lora))
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            if parameter.requires_grad:
                trainer.model.get_parameter(name).copy_(parameter.normal_(std=0.05))
    loss = oracle.sft_loss(plain, tiny.tokenizer(), rows)
    gradients = oracle.gradients(loss, plain)
    assert any("experts.base_layer.lora_A" in name for name in gradients)
    assert_step_matches(trainer, (loss.item(), gradients))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "recompute"), [("gpt_oss", False), ("qwen3_next", True), ("nemotron_h", True)])
def test_loss_and_gradients_are_plain_pefts(family, recompute, make, folder):
    lora, rows = {"r": 2, "target_modules": ["q_proj"], "target_parameters": EXPERTS[family]}, chats(4)
    options = {"model.name_or_path": folder(family), "model.lora": lora, "train.activation_checkpointing": recompute}
    trainer = make("sft", rows, ONE_STEP | options)
    assert_step_is_pefts(trainer, families.load(folder(family), family), lora, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "names"), [("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", ["w1", "w2", "w3"])]
)
def test_the_experts_names_from_transformers_4_mean_what_they_mean_in_peft(family, names, make, saved):
    base = saved(family, num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    lora, rows = {"r": 2, "target_modules": ["q_proj", *names]}, chats(4)
    trainer = make("sft", rows, ONE_STEP | {"model.name_or_path": base, "model.lora": lora})
    assert_step_is_pefts(trainer, oracle.load(base), lora, rows)
    for targets, message in (
        ([*names, "q_prj"], "no layer 'q_prj'"),
        (names[:1], "list them in model.lora.target_par"),
    ):
        with pytest.raises(ConfigError, match=message):
            make("sft", rows, {"model.name_or_path": base, "model.lora.target_modules": targets})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora"), [("gpt_oss", {"target_modules": [], "target_parameters": GATED}), ("deepseek_v3", {})]
)
def test_the_adapter_loads_merges_and_continues(family, lora, make, folder, capsys):
    options = {"model.name_or_path": folder(family), "model.lora": {"r": 2, **lora}, "train.optimizer.lr": 0.01}
    trainer = make("sft", chats(4), options | {"train.export.dtype": "fp32", "train.max_epochs": 2})
    trainer.train()
    assert "experts: frozen" not in "".join(capsys.readouterr())
    output, base = f"{trainer.work_dir}/output", families.load(folder(family), family)
    expected, merged = trainer.model(input_ids=IDS).logits, families.load(output, family)
    name = "model.layers.1.mlp.experts.down_proj"
    assert not torch.allclose(merged.get_parameter(name), base.get_parameter(name), atol=1e-3)
    continued = make("sft", chats(4), {"model.name_or_path": f"{output}/adapter"})
    for model in (merged, PeftModel.from_pretrained(base, f"{output}/adapter"), continued.model):
        torch.testing.assert_close(model(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)
    continued.train()
    assert continued.engine.loaded.trained_parameters == trainer.engine.loaded.trained_parameters


@pytest.mark.slow
def test_frozen_experts_are_named_and_a_checkpoint_without_the_key_is_evaluated(make, folder, capsys):
    options = ONE_STEP | {"model.name_or_path": folder("gpt_oss"), "model.lora": {}}
    (trainer := make("sft", chats(2), options, eval_dataset=chats(2))).train()
    assert f"add {json.dumps(sorted(GATED))} to model.lora.target_parameters" in "".join(capsys.readouterr())
    (checkpoint,) = Path(trainer.work_dir).glob("checkpoints/*")
    opened = trainer.checkpointer.open(checkpoint)
    del opened.state["config"]["model"]["lora"]["target_parameters"]
    assert make("sft", chats(2), options, eval_dataset=chats(2)).evaluate(opened) == pytest.approx(trainer.evaluate())


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("gpt_oss", {"target_parameters": [GATED[0], "down_prj"]}, "no parameter 'down_prj'. Its experts are"),
        ("gpt_oss", {"target_parameters": ["down_proj_bias"]}, "where an adapter cannot train"),
        ("gpt_oss", {"target_parameters": ["q_proj.weight"]}, "model.lora.target_parameters: "),
        ("gpt_oss", {"target_modules": ["down_proj"]}, r"target_parameters: \['experts.down_proj'\]"),
        ("gpt_oss", {"target_modules": []}, "target_modules: it is empty"),
        ("gpt_oss", {"target_parameters": GATED, "dropout": 0.1}, "model.lora.dropout: peft has no dropout"),
        ("deepseek_v3", {"dropout": 0.1}, "model.lora.dropout: peft has no dropout"),
    ],
)
def test_mistakes_are_named_before_weights_load(family, lora, message, make, folder, no_weights):
    with pytest.raises(ConfigError, match=message):
        make("sft", chats(2), {"model.name_or_path": folder(family), "model.lora": lora})


def test_a_checkpoint_may_hold_adapters_that_never_trained(tmp_path):
    saved = {"kept": torch.ones(2), "dt_proj.lora_A.weight": torch.ones(2), "dt_proj.lora_B.weight": torch.zeros(2)}
    tensors = {"kept": torch.zeros(2)}
    save_file(saved, tmp_path / "model.safetensors")
    (tmp_path / "state.json").write_text('{"format_version": 1, "step": 1, "files": {"model.safetensors": 0}}')
    load_tensors(tmp_path, TrainingState(tensors, tensors))
    assert tensors["kept"].all()
    save_file(saved | {"dt_proj.lora_B.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="trained other weights"):
        load_tensors(tmp_path, TrainingState(tensors, tensors))
