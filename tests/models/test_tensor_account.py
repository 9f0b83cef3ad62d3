"""Each tensor of a model's or an adapter's files is loaded, or left out because the config says so, or refused."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForPreTraining, AutoModelForSequenceClassification

from framework import pipeline
from framework.core import ConfigError, UserError
from framework.export.from_adapter import merge_adapter
from framework.models import CausalLMSource, ClassifierSource, EmbeddingSource, RerankerSource
from tests.support import families, oracle, sentences, tiny
from tests.support.runs import ONE_STEP, chats, logged, pairs

IDS = torch.arange(5, 25)[None]
HEAD = torch.linspace(-1, 1, 32)[None]
VALUE_HEAD = {"v_head.summary.weight": HEAD, "v_head.summary.bias": torch.zeros(1)}
LAYER = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"


def add_tensors(folder, file, tensors):
    path = Path(folder, file)
    if path.suffix == ".safetensors":
        save_file((load_file(path) if path.exists() else {}) | tensors, f"{path}.new", {"format": "pt"})
        Path(f"{path}.new").replace(path)
    else:
        torch.save(tensors, path)
    return folder


def edit_config(folder, **settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def advised_patterns(error):
    """What a shell makes of the advice."""
    return shlex.split(re.search(r"ignore_tensors=(.*), which", str(error.value))[1])[0]


def lora_tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"A": (4, 32), "B": (32, 4)}
    return {
        LAYER.format(layer, side): 0.3 * torch.randn(shape, generator=generator)
        for layer in range(2)
        for side, shape in shapes.items()
    }


def save_adapter(base, tensors, **settings):
    """With only those settings that peft has no default for, as other tools write them."""
    Path("adapter").mkdir()
    save_file(tensors, "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "base_model_name_or_path": base}
    Path("adapter/adapter_config.json").write_text(json.dumps(config | settings))
    return "adapter"


def value_scores(model, tokenizer, dialogues):
    """As TRL's and LLaMA-Factory's value heads give them: at the very last token."""
    ids = (torch.tensor([tokenizer.apply_chat_template(dialogue)["input_ids"]]) for dialogue in dialogues)
    return torch.stack([model(one, output_hidden_states=True).hidden_states[-1][0, -1] @ HEAD[0] for one in ids])


def both_sides(rows):
    return [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "tensors", "lora"),
    [
        ("value_head.safetensors", VALUE_HEAD, None),
        ("value_head.bin", VALUE_HEAD, {"r": 2}),
        ("model.safetensors", VALUE_HEAD, None),
        ("model.safetensors", {"value_head.weight": HEAD}, None),
        ("model.safetensors", {"score.weight": HEAD}, {"r": 2}),
    ],
)
def test_a_value_head_is_trained_further(file, tensors, lora, make):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"), pad="<|im_end|>")
    folder = add_tensors(tiny.save("reward", tokens=tokenizer), file, tensors)
    rows = pairs(2)
    scores = value_scores(oracle.load(folder), tokenizer, both_sides(rows))
    trainer = make("reward", rows, {"model.name_or_path": folder, "model.lora": lora}, eval_dataset=rows)
    assert trainer.evaluate()["loss"] == pytest.approx(-F.logsigmoid(scores[0::2] - scores[1::2]).mean().item(), 1e-5)


def test_an_adapter_with_a_value_head_scores_and_merges(saved):
    adapter = save_adapter(saved(), lora_tensors(), task_type="CAUSAL_LM")
    add_tensors(adapter, "value_head.safetensors", VALUE_HEAD)
    dialogues = both_sides(pairs(1))
    expected = value_scores(PeftModel.from_pretrained(oracle.load(saved()), adapter), tiny.tokenizer(), dialogues)
    for folder in (adapter, merge_adapter(adapter)):
        results = pipeline("reward", model=folder)([{"messages": one} for one in dialogues])
        assert [result["score"] for result in results] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_value_heads_bias_is_left_out_only_if_the_config_says_so():
    biased = VALUE_HEAD | {"v_head.summary.bias": torch.ones(1)}
    folder = add_tensors(tiny.save("reward"), "value_head.safetensors", biased)
    with pytest.raises(ConfigError, match="moves all scores alike") as error:
        ClassifierSource(folder).load_model()
    assert ClassifierSource(folder, ignore_tensors=advised_patterns(error)).load_model().score.weight.equal(HEAD)
    assert not ClassifierSource(folder, ignore_tensors="v_head").load_model().score.weight.any()


@pytest.mark.parametrize(
    ("kind", "file", "name"),
    [
        (CausalLMSource, "value_head.safetensors", "v_head.summary.weight"),
        (CausalLMSource, "model.safetensors", "model.layers.1.self_attn.q_proj.bias"),
        (CausalLMSource, "model.safetensors", "lm_head.bias"),
        (ClassifierSource, "reward_head.pt", "reward_head.weight"),
        (ClassifierSource, "model.safetensors", "score.0.weight"),
        (RerankerSource, "model.safetensors", "v_head.summary.weight"),
        (EmbeddingSource, "model.safetensors", "classifier.weight"),
    ],
)
def test_an_unused_tensor_is_refused_and_the_advice_works(kind, file, name):
    folder = add_tensors(tiny.save("base"), file, {name: HEAD})
    with pytest.raises(ConfigError, match=f"would not be used, such as {name}") as error:
        kind(folder).load_model()
    assert kind(folder, ignore_tensors=advised_patterns(error)).load_model()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 1}, r"9 of the tensors .* such as model.layers.1.input_layernorm.weight"),
        ({"intermediate_size": 40}, r"has the shape \[32, 48\], and its config.json calls for \[32, 40\]"),
    ],
)
def test_a_config_that_does_not_describe_the_weights_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        CausalLMSource(edit_config(tiny.save("base"), **settings)).load_model()


def test_a_damaged_file_beside_the_weights_is_named():
    Path(tiny.save("base"), "value_head.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ConfigError, match=r"such as value_head\.safetensors"):
        ClassifierSource("base").load_model()


def test_copies_constants_and_a_trainers_state_are_no_part_of_a_model():
    folder = tiny.save("base", "gpt2")
    add_tensors(folder, "model.safetensors", {"transformer.h.0.attn.masked_bias": torch.ones(1)})
    add_tensors(folder, "pytorch_model.bin", {"wte.weight": HEAD})
    add_tensors(folder, "consolidated.safetensors", {"output.weight": HEAD})
    add_tensors(folder, "optimizer.pt", {"state": {0: {"exp_avg": HEAD}}})
    add_tensors(folder, "training_args.bin", Path("an object"))
    Path(folder, "._model.safetensors").write_text("What macOS leaves beside a copied file.")
    torch.testing.assert_close(CausalLMSource(folder).load_model()(IDS).logits, oracle.load(folder)(IDS).logits)


@pytest.mark.parametrize("kind", [EmbeddingSource, RerankerSource])
def test_the_heads_of_pre_training_are_replaced(kind):
    published = AutoModelForPreTraining.from_config(AutoConfig.from_pretrained(sentences.save("base")))
    published.save_pretrained("base")
    assert kind("base").load_model().get_input_embeddings().weight.equal(published.get_input_embeddings().weight)


def test_a_head_in_half_precision_survives_lora_on_mapped_weights(saved):
    stored = AutoModelForSequenceClassification.from_pretrained(saved(), num_labels=1, dtype=torch.bfloat16)
    for part in (stored, tiny.tokenizer()):
        part.save_pretrained("reward")
    model = ClassifierSource("reward", lora={"r": 2}).mapped_copy().load_model()
    assert model.score.modules_to_save["default"].weight.equal(stored.score.weight.float())


@pytest.mark.parametrize("use", ["train", "pipeline", "export"])
def test_an_adapter_whose_names_fit_no_layer_is_refused_everywhere(use, make, saved):
    adapter = save_adapter(saved(), {k.replace("model.model.", "model."): v for k, v in lora_tensors().items()})
    calls = {
        "train": lambda: make("sft", chats(2), {"model.name_or_path": adapter}).train(),
        "pipeline": lambda: pipeline("text-generation", model=adapter),
        "export": lambda: merge_adapter(adapter),
    }
    with pytest.raises(UserError, match=r"It has base_model.model.layers.0.* which fits no layer"):
        calls[use]()


@pytest.mark.parametrize(
    ("changed", "settings", "message"),
    [
        (dict.fromkeys(lora_tensors(), torch.zeros(0)), {}, "is empty, as when ZeRO-3"),
        (dict.fromkeys(lora_tensors()), {}, "it has no tensors"),
        ({LAYER.format(1, "B"): None}, {}, r"lacks 1 of the tensors .* such as .*layers.1.self_attn.q_proj.lora_B"),
        ({LAYER.format(1, "B"): torch.full((32, 4), torch.nan)}, {}, "lora_B.weight is not finite"),
        ({LAYER.format(2, "A"): torch.ones(4, 32)}, {}, r"would not be used, such as .*layers.2"),
        ({"base_model.model.model.norm.other": torch.ones(32)}, {}, r"would not be used, such as .*norm.other"),
        ({"base_model.model.lm_head.modules_to_save.weight": torch.ones(269, 32)}, {}, "would not be used"),
        ({}, {"r": 8}, r"do not fit .*size mismatch.*Check r"),
        ({}, {"r": "4"}, 'has "4" for r'),
        ({}, {"use_dora": True}, "lacks 2 of the tensors .*lora_magnitude_vector"),
        ({}, {"modules_to_save": ["lm_head"]}, "lacks the tensor .*lm_head.weight"),
        ({}, {"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_a_damaged_adapter_is_named(changed, settings, message, saved):
    tensors = {name: tensor.clone() for name, tensor in (lora_tensors() | changed).items() if tensor is not None}
    with pytest.raises(ConfigError, match=message):
        CausalLMSource(save_adapter(saved(), tensors, **settings)).load_model()


def test_an_adapter_with_a_short_config_trains_with_pefts_defaults(make, saved):
    adapter = save_adapter(saved(), lora_tensors())
    rows = chats(2)
    expected = oracle.sft_loss(PeftModel.from_pretrained(oracle.load(saved()), adapter), tiny.tokenizer(), rows)
    (trainer := make("sft", rows, ONE_STEP | {"model.name_or_path": adapter})).train()
    assert logged(trainer, "loss") == pytest.approx([expected.item()], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "block", "names"),
    [("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"])],
)
def test_an_adapter_with_dropout_on_unfused_experts_merges_and_trains(family, block, names, make, saved):
    base = saved(family, num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, num_hidden_layers=1)
    right = oracle.load(base)
    experts = right.model.layers[0].mlp.experts
    tensors = {}
    for expert in range(4):
        weights = *experts.gate_up_proj.data[expert].chunk(2), experts.down_proj.data[expert]
        for name, weight in zip(names, weights, strict=True):
            key = f"base_model.model.model.layers.0.{block}.experts.{expert}.{name}"
            first = tensors[f"{key}.lora_A.weight"] = 0.2 * torch.randn(4, weight.shape[1])
            second = tensors[f"{key}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 4)
            weight += 2 * second @ first
    adapter = save_adapter(base, tensors, target_modules=names, lora_dropout=0.05, task_type="CAUSAL_LM")
    torch.testing.assert_close(oracle.load(merge_adapter(adapter)).state_dict(), right.state_dict())
    rows = chats(2)
    (trainer := make("sft", rows, ONE_STEP | {"model.name_or_path": adapter})).train()
    assert logged(trainer, "loss") == pytest.approx([oracle.sft_loss(right, tiny.tokenizer(), rows).item()], rel=1e-5)


def test_an_adapter_that_changes_an_audio_tower_is_refused():
    config = LoraConfig(
        r=2, target_modules=r".*(language_model.*q_proj|embed_audio.*projection)", init_lora_weights=False
    )
    adapted = get_peft_model(families.load(families.save("base", "gemma4"), "gemma4"), config)
    adapted.save_pretrained("adapter")
    with pytest.raises(ConfigError, match="They change a tower") as error:
        CausalLMSource("adapter").load_model()
    loaded = CausalLMSource("adapter", ignore_tensors=advised_patterns(error)).load_model()
    torch.testing.assert_close(loaded(input_ids=IDS).logits, adapted(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_exports_of_a_run_that_ignores_tensors_load_without_the_key(make):
    folder = add_tensors(tiny.save("base"), "model.safetensors", VALUE_HEAD)
    options = {"model.name_or_path": folder, "model.lora": {"r": 2}, "model.ignore_tensors": "v_head"}
    (trainer := make("sft", chats(2), ONE_STEP | options)).train()
    for export in (trainer.folder.output, trainer.folder.output / "adapter"):
        torch.testing.assert_close(CausalLMSource(str(export)).load_model()(IDS).logits, trainer.model(IDS).logits)
