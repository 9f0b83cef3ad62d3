"""Multimodal checkpoints: the towers take no part in training, and come back whole in every export."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

from framework import pipeline
from framework.core.errors import ConfigError
from framework.models import export_model, fingerprint, model_source
from framework.models.layers import layer_list
from tests.support import families, oracle, tiny
from tests.support.runs import ONE_STEP, chats, first_step, user, write_jsonl

IDS = torch.arange(5, 17)[None]
PROCESSOR = {
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4},
    "video_preprocessor_config.json": {"fps": 2},
    "processor_config.json": {"processor_class": "Qwen3VLProcessor"},
    "chat_template.json": {"chat_template": tiny.CHATML},
}
STEP = {**ONE_STEP, "train.optimizer.lr": 0.01}


def stored(folder):
    return {
        name: tensor for path in Path(folder).glob("model*.safetensors") for name, tensor in load_file(path).items()
    }


def is_language(name):
    return "language_model" in name or "lm_head" in name


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """As makers ship a model: bf16 shards, tensors that transformers skips, and a template in the processor alone."""

    @functools.cache
    def folder(family="qwen3_5"):
        path = tmp_path_factory.mktemp(family)
        families.model(family).bfloat16().save_pretrained(path, max_shard_size="60KB")
        tiny.tokenizer(template=None).save_pretrained(path)
        save_file({"mtp.fc.weight": torch.randn(4, 4).bfloat16()}, path / "model-mtp.safetensors", {"format": "pt"})
        index = json.loads((path / "model.safetensors.index.json").read_text())
        index["weight_map"]["mtp.fc.weight"] = "model-mtp.safetensors"
        for name, content in {**PROCESSOR, "model.safetensors.index.json": index}.items():
            (path / name).write_text(json.dumps(content))
        return str(path)

    return folder


def assert_is_whole(export, base):
    before, after = stored(base), stored(export)
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        if not is_language(name):
            torch.testing.assert_close(after[name], tensor, rtol=0, atol=0)
    assert any(not torch.equal(after[name].float(), tensor.float()) for name, tensor in before.items())
    for name in PROCESSOR:
        assert Path(export, name).read_bytes() == Path(base, name).read_bytes()
    configs = [json.loads(Path(folder, "config.json").read_text()) for folder in (export, base)]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    assert configs[0]["text_config"]["dtype"] == configs[0]["dtype"]


def source_of(folder, **settings):
    source = model_source({"type": "causal-lm", "name_or_path": str(folder), **settings})
    source.check()
    return source


@torch.no_grad()
def assert_same_logits(model, expected):
    torch.testing.assert_close(model.eval()(input_ids=IDS).logits, expected(input_ids=IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow_except("gemma4")
@pytest.mark.parametrize("family", families.MULTIMODAL)
def test_only_the_language_model_is_loaded(family, published):
    source, whole = source_of(published(family)), families.load(published(family), family)
    model = source.load_model()
    expected = [name for name in whole.state_dict() if is_language(name)]
    assert list(model.state_dict()) == list(source.meta_model.state_dict()) == expected
    assert len(layer_list(model)) == whole.config.text_config.num_hidden_layers
    assert_same_logits(model, whole)
    assert fingerprint(source.mapped_copy().load_model()) == fingerprint(model)


@pytest.mark.slow
@pytest.mark.parametrize(("hub", "lora"), [(None, None), ("huggingface", {"r": 2}), ("modelscope", None)])
def test_every_export_has_all_that_the_base_had(hub, lora, published, make, hubs, espalier):
    base = published("qwen3_5_moe")
    options = {**STEP, "model.name_or_path": base, "model.lora": lora, "train.checkpoint.best": {"metric_key": "loss"}}
    options["train.export.dtype"] = "fp32"
    if hub:
        hubs.publish(hub, "acme/seer", base)
        options |= {"model.name_or_path": "acme/seer", "model.hub": hub}
    trainer = make("sft", chats(4), options, eval_dataset=chats(2, seed=1))
    trainer.train()
    assert espalier("export", trainer.work_dir, "later", "--dtype", "fp16")[0] == 0
    export_model(trainer.model, trainer.tokenizer, [], Path("by_hand"))
    for export in (Path(trainer.work_dir, "output"), Path(trainer.work_dir, "output_best"), "later", "by_hand"):
        assert_is_whole(export, base)
    assert_same_logits(trainer.model, families.load(Path(trainer.work_dir, "output"), "qwen3_5_moe"))


@pytest.mark.slow
def test_a_tied_weight_that_the_files_hold_twice_is_exported_twice_as_trained(published, make):
    base = Path(shutil.copytree(published("gemma3"), "base"))
    tensors = stored(base)
    tensors["language_model.lm_head.weight"] = tensors["language_model.model.embed_tokens.weight"].clone()
    for path in base.glob("model*"):
        path.unlink()
    torch.save(tensors, base / "pytorch_model.bin")
    trainer = make("sft", chats(4), {**STEP, "model.name_or_path": "base", "train.export.dtype": "fp32"})
    trainer.train()
    exported = stored(Path(trainer.work_dir, "output"))
    assert exported.keys() == tensors.keys()
    assert torch.equal(exported["language_model.lm_head.weight"], trainer.model.get_input_embeddings().weight)


def test_a_text_model_keeps_its_layers_for_multi_token_prediction():
    families.save("base", "qwen3_next")
    tensors = {**stored("base"), "mtp.fc.weight": torch.randn(4, 4)}
    save_file(tensors, "base/model.safetensors", {"format": "pt"})
    export_model(source_of("base").load_model(), tiny.tokenizer(), [], Path("export"))
    torch.testing.assert_close(stored("export"), tensors, rtol=0, atol=0)


@pytest.mark.slow
def test_the_processor_gets_the_template_that_was_trained_with(published, make):
    template = "Go. " + tiny.CHATML
    Path("own.jinja").write_text(template)
    options = {**STEP, "model.name_or_path": published(), "preprocessor.chat_template": "own.jinja"}
    trainer = make("sft", chats(2), options)
    trainer.train()
    assert json.loads(Path(trainer.work_dir, "output/chat_template.json").read_text()) == {"chat_template": template}


@pytest.mark.slow
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], r".*\.q_proj"])
def test_targets_match_no_tower_here_or_in_plain_peft(targets, published, make):
    base = published("gemma4")
    options = {**STEP, "model.name_or_path": base, "model.lora": {"r": 2, "target_modules": targets}}
    trainer = make("sft", chats(4), options)
    trainer.train()
    adapter = Path(trainer.work_dir, "output/adapter")
    plain = PeftModel.from_pretrained(families.load(base, "gemma4"), adapter)
    continued = source_of(adapter).load_model()
    for model in (plain, continued):
        assert {name for name in model.state_dict() if ".lora_" in name} == {
            name for name in trainer.model.state_dict() if ".lora_" in name and is_language(name)
        }
        assert_same_logits(trainer.model, model)


def test_a_target_that_only_a_tower_has_is_refused(published):
    with pytest.raises(ConfigError, match="has no layer 'fc1'"):
        source_of(published("gemma3"), lora={"target_modules": ["fc1"]})


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["all-linear", r"model\.layers\.\d+\.mlp\.up_proj", ["model.layers.1.mlp.up_proj"]])
def test_an_adapter_for_the_text_only_class_loads(targets, published):
    text_only = AutoModelForCausalLM.from_pretrained(published(), dtype=torch.float32)
    adapted = get_peft_model(text_only, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained("adapter")
    model = source_of("adapter").load_model()
    assert_same_logits(model, adapted)
    model.save_pretrained("again")
    assert_same_logits(PeftModel.from_pretrained(families.load(published(), "qwen3_5"), "again"), adapted)
    new = source_of(published(), lora={"r": 2, "target_modules": targets}).load_model()
    assert new.state_dict().keys() == model.state_dict().keys()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_model_that_the_caller_built_keeps_its_towers_frozen(lora, published, make):
    base = published("gemma3")
    model = families.load(base, "gemma3")
    trainer = make("sft", chats(4), {**STEP, "model.lora": lora}, model=model)
    _, gradients = first_step(trainer)
    assert gradients.keys() == {name for name, p in trainer.model.named_parameters() if p.requires_grad}
    assert all(map(is_language, gradients))
    exported = families.load(Path(trainer.work_dir, "output"), "gemma3")
    towers = [one.model.vision_tower.state_dict() for one in (exported, families.load(base, "gemma3"))]
    oracle.assert_tensors_match(*towers, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", families.MULTIMODAL)
def test_generation_is_that_of_plain_transformers(family, published):
    base, tokenizer = published(family), tiny.tokenizer()
    config = LoraConfig(r=2, target_modules=r".*language_model.*\.(o_proj)", init_lora_weights=False)
    plain = get_peft_model(families.load(base, family), config)
    plain.save_pretrained("adapter")
    prompts, expected = ["the north", "an other plan is the very rest"], []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True, return_tensors="pt")
        # A random model may choose the placeholder of images, which is never sampled.
        settings = {"eos_token_id": tokenizer.eos_token_id, "suppress_tokens": [plain.config.image_token_id]}
        ids = plain.generate(**inputs, max_new_tokens=6, do_sample=False, **settings)
        expected.append(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    assert [one["text"] for one in pipeline(model="adapter", device="cpu")(prompts, max_new_tokens=6)] == expected


@pytest.mark.slow
def test_the_commands_evaluate_and_generate(published, command, espalier):
    rows = write_jsonl("rows.jsonl", chats(4))
    options = [
        f"model.name_or_path={published('qwen3_vl')}",
        f"dataset.val={rows}",
        "model.lora={}",
        "train.max_iters=1",
        'evaluation.metrics=["text-gen-metric"]',
        "evaluation.generation.max_new_tokens=3",
    ]
    for name in ("train", "eval"):
        status, out, err = command(name, rows, *options, kind="sft")
        assert status == 0, err
        assert "rouge" in out + err
    answers = [
        espalier("infer", folder, "--prompt", "the", "max_new_tokens=4")[:2] for folder in ("run", "run/output/adapter")
    ]
    assert answers[0] == answers[1]
    assert answers[0][0] == 0


@pytest.mark.parametrize("kind", ["florence2", "t5gemma2", "pix2struct"])
def test_an_encoder_decoder_is_refused(kind):
    AutoConfig.for_model(kind).save_pretrained("base")
    with pytest.raises(ConfigError, match="has an encoder and a decoder"):
        source_of("base")


@pytest.mark.slow
def test_a_model_that_needs_an_image_is_refused():
    AutoConfig.for_model("blip-2").save_pretrained("base")
    with pytest.raises(ConfigError, match="does not run on text alone"):
        source_of("base")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_transformers_has_nothing_to_say_about_the_attention_of_absent_towers(family, published, make, monkeypatch):
    warnings = []
    monkeypatch.setattr(modeling_utils.logger, "warning", lambda message, *args, **kwargs: warnings.append(message))
    trainer = make("sft", chats(2), {"model.name_or_path": published(family)})
    assert trainer.engine.load().packed.packing == "tree"
    assert [message for message in warnings if "attention implementation" in message] == []
