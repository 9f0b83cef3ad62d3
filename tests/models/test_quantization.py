"""QLoRA, against plain bitsandbytes with peft."""

import json
import math
import weakref
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

import framework
from framework.core.errors import ConfigError, UserError
from framework.data.batch import TokenBudget
from framework.models.loading import mapped, source
from framework.models.patches import quantized as quantized_layers
from tests.support import families, oracle, sentences, tiny
from tests.support.runs import (
    ONE_STEP,
    ROWS,
    KillBefore,
    Killed,
    assert_step_matches,
    chats,
    logged,
    pairs,
    read_log,
)

NF4 = {"model.lora": {"r": 4}, "model.quantization": "nf4", "train.optimizer.lr": 0.01}
# These exports can be compared with the model in training.
AS_TRAINED = NF4 | {"train.export.merge_into": "quantized"}
SETTINGS = {"nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "int8": {"load_in_8bit": True}}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
IDS = torch.arange(3, 23)[None]
slow = pytest.mark.slow


def plain_bitsandbytes(folder, auto_class=AutoModelForCausalLM, **settings):
    """In training mode, since on a CPU bitsandbytes has other kernels for inference."""
    given = {"quantization_config": BitsAndBytesConfig(**settings)} if settings else {}
    return auto_class.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **given).train()


def with_same_adapter(model, trainer, **lora):
    """Give `model` an adapter, and both it and the trainer's the same random weights."""
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 32, "target_modules": "all-linear", **lora}))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad:
                trainer.model.get_parameter(name).copy_(parameter.normal_(std=0.05))
    return adapted


def logits(model):
    return model(input_ids=IDS).logits.detach()


@slow
@pytest.mark.parametrize(("family", "kind"), [("qwen3", "nf4"), ("gpt2", "nf4"), ("phi", "int8")])
def test_the_losses_are_those_of_bitsandbytes_with_peft(family, kind, make, saved):
    rows = chats(4)
    options = NF4 | ONE_STEP | {"model.name_or_path": saved(family), "model.quantization": kind}
    options |= {"train.max_iters": 5, "train.lr_scheduler.type": "constant", "train.optimizer.lr": 0.003}
    trainer = make("sft", rows, options)
    plain = with_same_adapter(plain_bitsandbytes(saved(family), **SETTINGS[kind]), trainer)
    optimizer, expected = torch.optim.AdamW(plain.parameters(), 0.003, weight_decay=0), []
    for _ in range(5):
        expected.append(oracle.sft_loss(plain, tiny.tokenizer(), rows))
        oracle.gradients(expected[-1], plain)
        optimizer.step()
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([loss.item() for loss in expected], rel=1e-5)
    (start,) = read_log(trainer.work_dir, "start")
    assert start["packing"] == "tree"
    heads = trainer.engine.loaded.packed.head, make("sft", rows).engine.load().packed.head
    assert heads[0].describe(trainer.engine.runtime) == heads[1].describe(trainer.engine.runtime)


@slow
@pytest.mark.parametrize(("family", "adapted"), [("qwen3_next", []), ("gpt_oss", EXPERTS)])
def test_fused_experts_are_quantized_too(family, adapted, make, tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder, rows = families.save(tmp_path / family, family), chats(4)
    lora = {"r": 4, "target_modules": ["q_proj"], "target_parameters": adapted}
    trainer = make("sft", rows, AS_TRAINED | ONE_STEP | {"model.name_or_path": folder, "model.lora": lora})
    plain = families.load(folder, family)
    for name, parameter in plain.model.layers.named_parameters():
        if name.endswith(("_proj", "_proj.weight", "_qkvz.weight", "_ba.weight", "expert_gate.weight")):
            parameter.data = dequantize_4bit(*quantize_4bit(parameter.data, quant_type="nf4"))
    plain = with_same_adapter(plain, trainer, **lora)
    loss = oracle.sft_loss(plain, tiny.tokenizer(), rows)
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, plain)))
    merged = families.load(f"{trainer.work_dir}/output", family)
    torch.testing.assert_close(logits(merged), logits(trainer.model), atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_matrix_is_moved_or_kept_unquantized(precision, make, saved, monkeypatch):
    moved, made, storage_dtype, dequantize = [], [], mapped.storage_dtype, quantized_layers.dequantize

    def noting(*arguments):
        matrix = dequantize(*arguments)
        made.append(weakref.ref(matrix.untyped_storage()))
        return matrix

    monkeypatch.setattr(mapped, "storage_dtype", lambda tensor: moved.append(tensor.ndim) or storage_dtype(tensor))
    monkeypatch.setattr(quantized_layers, "dequantize", noting)
    folder, lora = saved("mixtral", num_hidden_layers=3), {"target_modules": ["q_proj"]}
    options = NF4 | {"model.name_or_path": folder, "model.lora": lora, "train.precision": precision}
    trainer = make("sft", chats(2), options)
    packed = trainer.engine.load().packed
    assert moved.count(3) == 2  # The start-up check has one layer, with its two stacks of experts.
    footprint = trainer.engine.budget.footprint
    stored = footprint.weights - footprint.itemsize * footprint.size.dequantized_at_once
    assert sum(parameter.nbytes for parameter in packed.parameters()) == stored
    (batch,) = trainer.engine.strategy.cut(trainer.data.train.examples, TokenBudget(1024))
    output = packed(batch)
    assert len(made) >= 3 * 6
    assert not any(storage() is not None for storage in made)
    output.sum().backward()
    assert all(parameter.grad.any() for name, parameter in packed.named_parameters() if "lora_B" in name)


@slow
def test_a_quantized_layer_traces_as_one_graph_and_keeps_no_matrix(make):
    trainer = make("sft", chats(2), NF4)
    mlp = trainer.engine.load().packed.model.get_base_model().model.layers[0].mlp
    inputs, kept = torch.randn(1, 5, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        output = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")(inputs)
    assert kept
    assert not {(32, 48), (48, 32)} & set(kept)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (output, mlp(inputs))))


@slow
def test_the_reference_is_the_quantized_model_with_a_cache_of_its_own(make, saved):
    for kind in (None, "nf4", "int8"):
        trainer = make("dpo", pairs(4), NF4 | ONE_STEP | {"model.quantization": kind})
        trainer.train()
        assert logged(trainer, "loss") == pytest.approx([math.log(2)], abs=1e-5)
        assert logged(trainer, "scored", "reference") == [4]
    separate = make("dpo", pairs(4), NF4 | ONE_STEP | {"ref_model": {"name_or_path": saved(), "quantization": "nf4"}})
    separate.train()
    assert logged(separate, "loss") == pytest.approx([math.log(2)], abs=1e-5)


@slow
def test_a_run_resumes_bit_for_bit_and_only_with_its_quantization(make):
    options = NF4 | {"train.dataloader.global_batch_size": 3, "train.checkpoint.period.by_epoch": False}
    unbroken, killed = (make("kto", ROWS["kto"](9), options | {"train.work_dir": name}) for name in "ab")
    unbroken.train()
    killed.register_hook(KillBefore(3))
    with pytest.raises(Killed):
        killed.train()
    for kind in ("int8", None):
        with pytest.raises(UserError, match=f'model.quantization: was "nf4", now {json.dumps(kind)}'):
            make("kto", ROWS["kto"](9), options | {"train.work_dir": "b", "model.quantization": kind}).train()
    make("kto", ROWS["kto"](9), options | {"train.work_dir": "b"}).train()
    torch.testing.assert_close(*(load_file(f"{name}/output/model.safetensors") for name in "ab"), rtol=0, atol=0)


@slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_export_is_the_model_that_was_trained(family, make, saved, espalier, capsys):
    options = AS_TRAINED | {"model.name_or_path": saved(family), "train.work_dir": "run", "train.max_epochs": 2}
    trainer = make(
        "sft", chats(4), options | {"model.lora": {"target_modules": ["q_proj" if family == "llama" else "c_fc"]}}
    )
    trainer.train()
    expected = logits(trainer.model.eval())
    assert espalier("export", "run", "again")[0] == espalier("export", "run", "adapter", "--no-merge")[0] == 0
    torch.testing.assert_close(*(load_file(f"{f}/model.safetensors") for f in ("again", "run/output")), rtol=0, atol=0)
    continued = make("sft", chats(4), {"model.name_or_path": "adapter"})
    assert continued.cfg.model.quantization == "nf4"
    make("sft", chats(4), {"model.name_or_path": "adapter", "model.quantization": "int8"})
    assert "the adapter was trained on nf4, and now gets int8" in capsys.readouterr().err
    pipelines = [framework.pipeline("text-generation", model=f, device="cpu") for f in ("run/output/adapter", "again")]
    for model in (oracle.load("run/output"), continued.engine.load().packed.model, pipelines[0].model):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)
    answers = [pipeline("the", max_new_tokens=6)["text"] for pipeline in pipelines]
    assert answers[0] == answers[1] != ""


@slow
def test_an_encoder_trains_and_exports(embedding):
    trainer = embedding(sentences.triples(6, None), AS_TRAINED)
    trainer.train()
    assert any(name.endswith("quantized.packed") for name, _ in trainer.model.named_parameters())
    models = AutoModel.from_pretrained(f"{trainer.work_dir}/output"), trainer.model.eval()
    torch.testing.assert_close(*(model(input_ids=IDS)[0] for model in models), atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize(
    "settings",
    [
        SETTINGS["nf4"] | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
        SETTINGS["int8"],
    ],
    ids=["nested-nf4", "fp4", "int8"],
)
def test_a_bitsandbytes_checkpoint_trains_as_it_is(settings, make, saved):
    plain_bitsandbytes(saved(), **settings).save_pretrained("stored")
    tiny.tokenizer().save_pretrained("stored")
    rows = chats(4)
    trainer = make("sft", rows, ONE_STEP | {"model.name_or_path": "stored", "model.lora": {"r": 4}})
    plain = with_same_adapter(plain_bitsandbytes("stored"), trainer)
    loss = oracle.sft_loss(plain, tiny.tokenizer(), rows)
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, plain)))
    held = [name for name, _ in trainer.model.named_parameters() if name.endswith("quantized.packed")]
    assert len(held) == (12 if "llm_int8_skip_modules" in settings else 14)
    merged = oracle.load(f"{trainer.work_dir}/output")
    torch.testing.assert_close(logits(merged), logits(trainer.model), atol=1e-4, rtol=1e-4)


@slow
def test_a_multimodal_bitsandbytes_checkpoint_trains_in_full_and_keeps_its_towers(make):
    auto_class = families.auto_class("gemma3")
    plain_bitsandbytes(families.save("base", "gemma3"), auto_class, **SETTINGS["nf4"]).save_pretrained("stored")
    tiny.tokenizer().save_pretrained("stored")
    trainer = make("sft", chats(4), ONE_STEP | {"model.name_or_path": "stored", "train.optimizer.lr": 0.01})
    trainer.train()
    before = plain_bitsandbytes("stored", auto_class).dequantize().state_dict()
    after = families.load(f"{trainer.work_dir}/output", "gemma3").state_dict()
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        assert after[name].equal(tensor) == ("language_model" not in name and name != "lm_head.weight"), name
        torch.testing.assert_close(after[name], tensor, atol=0.011, rtol=0)


def save_quantized(model, tensors, settings):
    from safetensors.torch import save_file

    model.config.quantization_config = settings
    for part in (model.config, tiny.tokenizer()):
        part.save_pretrained("stored")
    save_file(tensors, "stored/model.safetensors")


def save_fp8(model):
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight = tensors[name]
        scales = 2.0 ** torch.randint(-9, -6, (weight.shape[0] // 16, weight.shape[1] // 16))
        each = torch.kron(scales, torch.ones(16, 16))
        tensors |= {name: (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        weight.copy_(tensors[name].float() * each)
    save_quantized(model, tensors, {"quant_method": "fp8", "weight_block_size": [16, 16]})


def save_mxfp4(model):
    tensors, values = dict(model.state_dict()), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(tuple(EXPERTS))]:
        stack = tensors.pop(name)
        codes = torch.randint(16, stack.mT.shape, dtype=torch.uint8)
        blocks = (codes[..., ::2] | codes[..., 1::2] << 4).unflatten(-1, (-1, 16))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": torch.full(blocks.shape[:-1], 123, dtype=torch.uint8)}
        stack.copy_(torch.cat([values, -values])[codes.long()].mT / 16)
    save_quantized(model, tensors, {"quant_method": "mxfp4"})


@slow
@pytest.mark.parametrize(("family", "save"), [("llama", save_fp8), ("gpt_oss", save_mxfp4)])
def test_what_transformers_can_dequantize_trains(family, save, make):
    model, rows = tiny.model(family, intermediate_size=64), chats(4)
    save(model)
    stored = {"model.name_or_path": "stored", "train.export.dtype": "fp32"}
    trainer = make("sft", rows, ONE_STEP | stored)
    loss = oracle.sft_loss(model, tiny.tokenizer(), rows)
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, model)))
    quantized = make("sft", rows, AS_TRAINED | stored)
    quantized.train()
    for run in (trainer, quantized):
        output = Path(run.work_dir, "output")
        assert "quantization_config" not in json.loads((output / "config.json").read_text())
        torch.testing.assert_close(logits(oracle.load(output)), logits(run.model), atol=1e-4, rtol=1e-4)


def test_what_cannot_be_quantized_is_refused_before_it_loads(make, monkeypatch, no_weights):
    save_quantized(tiny.model(), {}, {"quant_method": "gptq", "bits": 4})
    for options, message in [
        ({"model.quantization": "nf4"}, r"model.quantization: quantized weights cannot be trained. Add model.lora"),
        (NF4 | {"model.quantization": "nf8"}, "model.quantization"),
        (NF4 | {"parallel.type": "DeepSpeed"}, "model.quantization: DeepSpeed cannot hold weights in nf4"),
        (NF4 | {"parallel.type": "Megatron"}, "model.quantization: Megatron cannot hold weights in nf4"),
        ({"model.name_or_path": "stored"}, "quantized with gptq, which transformers cannot dequantize"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make("sft", chats(2), options)
    with pytest.raises(ConfigError, match="passed as an object"):
        make("sft", chats(2), NF4, model=tiny.model(), tokenizer=tiny.tokenizer())
    monkeypatch.setattr(source, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'bitsandbytes.* 'torchao"):
        make("sft", chats(2), NF4)


@pytest.mark.parametrize("strategy", ["DeepSpeed", "Megatron"])
def test_a_quantized_teacher_is_refused_where_it_cannot_be_held(strategy, make, saved, no_weights):
    options = {"teacher": {"name_or_path": saved(), "quantization": "nf4"}, "parallel.type": strategy}
    with pytest.raises(ConfigError, match=f"teacher.quantization: {strategy} cannot hold weights in nf4"):
        make("distill", chats(4), options)
