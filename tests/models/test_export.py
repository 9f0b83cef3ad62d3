"""Checks that plain transformers, peft and huggingface_hub load a run's `output/`."""

import json
import math
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoTokenizer, GenerationConfig

from framework.core import ConfigError
from tests.support import oracle, tiny
from tests.support.runs import assistant, chats, logged, pairs, user, write_jsonl

IDS = torch.arange(5, 30)[None]
FAST = {"train.optimizer.lr": 1e-2}


def logits(model):
    return model.eval()(input_ids=IDS).logits


@pytest.mark.slow_except("lora1-qwen3")
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2", "mixtral", "lfm2"])
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_the_export_gives_the_trained_models_logits(family, lora, saved, make):
    trainer = make("sft", chats(3), FAST | {"model.lora": lora}, model=saved(family), work_dir="run")
    trainer.train()
    trained = logits(trainer.model)
    assert not torch.allclose(trained, logits(oracle.load(saved(family))), atol=1e-2)
    torch.testing.assert_close(logits(oracle.load("run/output")), trained, rtol=1e-4, atol=1e-4)
    assert "tree_or_" not in Path("run/output/config.json").read_text()
    assert Path("run/output/adapter").exists() == bool(lora)
    if lora:
        adapted = AutoPeftModelForCausalLM.from_pretrained("run/output/adapter", attn_implementation="eager")
        torch.testing.assert_close(logits(adapted), trained, rtol=1e-4, atol=1e-4)


def test_the_card_has_metadata_and_does_not_render_names_as_a_template(make, tmp_path):
    data = write_jsonl(tmp_path / "{{ 6 + 7 }}.jsonl", chats(3))
    make("sft", None, {"dataset.train": data, "model.lora": {"r": 2}}, work_dir="run").train()
    for folder, library in (("run/output", "transformers"), ("run/output/adapter", "peft")):
        card = ModelCard.load(Path(folder, "README.md"))
        tags = ["espalier", "sft-trainer"]
        assert card.data.to_dict() == {"library_name": library, "pipeline_tag": "text-generation", "tags": tags}
        assert "| Data | `{{ 6 + 7 }}.jsonl` |" in card.text


def test_an_adapter_that_also_trains_whole_modules(saved, make):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"])
    get_peft_model(oracle.load(saved()), config).save_pretrained("adapter")
    trainer = make("sft", chats(3), FAST, model="adapter", work_dir="run")
    trainer.train()
    assert not oracle.load("run/output").lm_head.weight.equal(oracle.load(saved()).lm_head.weight)
    torch.testing.assert_close(logits(oracle.load("run/output")), logits(trainer.model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_side_of_tied_embeddings(target, saved, make):
    options = FAST | {"model.lora.target_modules": [target]}
    trainer = make("sft", chats(3), options, model=saved("qwen3"), work_dir="run")
    trainer.train()
    torch.testing.assert_close(logits(oracle.load("run/output")), logits(trainer.model), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_base_model_learns_the_template_and_stops_where_it_does(make):
    base = tiny.save("base", tokens=tiny.tokenizer(template=None, eos="</s>"))
    Path("chat.jinja").write_text(tiny.CHATML)
    options = FAST | {"preprocessor.chat_template": "chat.jinja", "train.max_iters": 30}
    make("sft", [{"messages": [user("Hi"), assistant("Hello")]}], options, model=base, work_dir="run").train()

    tokenizer = AutoTokenizer.from_pretrained("run/output")
    assert tokenizer.chat_template == tiny.CHATML
    assert GenerationConfig.from_pretrained("run/output").eos_token_id == [2, 4]
    prompt = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, return_tensors="pt")
    reply = oracle.load("run/output").generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "Hello<|im_end|>"


@pytest.mark.slow
@pytest.mark.parametrize("start", ["sft/output", "sft/output/adapter"])
def test_sft_output_feeds_dpo(start, make):
    sft = make("sft", chats(3), FAST | {"model.lora": {"r": 2}}, work_dir="sft")
    sft.train()
    dpo = make("dpo", pairs(3), model=start)
    torch.testing.assert_close(logits(dpo.model), logits(sft.model), rtol=1e-4, atol=1e-4)
    dpo.train()
    assert logged(dpo, "loss") == pytest.approx([math.log(2)])


def test_an_adapters_rank_cannot_be_changed(make):
    make("sft", chats(3), {"model.lora": {"r": 2}}, work_dir="sft").train()
    with pytest.raises(ConfigError, match=r"model\.lora\.r: training continues an adapter that has 2"):
        make("dpo", pairs(3), {"model.lora.r": 8}, model="sft/output/adapter")


def test_a_checkpoint_with_missing_weights_is_refused(make):
    config = Path(tiny.save("model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(ConfigError, match="lacks 9 of the model's weights"):
        make("sft", chats(3), model="model").train()
