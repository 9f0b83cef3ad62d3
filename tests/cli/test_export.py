import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer, GenerationConfig

from framework import UserError, pipeline
from framework.export.from_checkpoint import export_checkpoint
from tests.support import oracle, sentences, tiny
from tests.support.runs import chats, logged, pairs, weights, write_jsonl

LORA = {"model.lora": {}, "train.optimizer.lr": 0.01}


def stored(folder, name="model.safetensors"):
    return load_file(Path(folder, name))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, LORA, {**LORA, "train.precision": "bf16"}], ids=["full", "lora", "half"])
def test_an_earlier_checkpoint_gives_the_model_of_a_run_that_ended_there(options, make, espalier):
    options = {**options, "train.lr_scheduler.type": "constant", "train.dataloader.global_batch_size": 2}
    short, long = (make("sft", chats(2), {**options, "train.max_epochs": epochs}) for epochs in (1, 2))
    short.train()
    long.train()
    assert espalier("export", long.folder.path / "checkpoints/step-00000001", "first")[:2] == (0, "first\n")
    torch.testing.assert_close(stored("first"), stored(short.folder.output), rtol=0, atol=0)
    _, out, _ = espalier("export", long.work_dir, "--dtype", "bf16")
    rounded = {name: tensor.bfloat16() for name, tensor in stored(long.folder.output).items()}
    torch.testing.assert_close(stored(out.strip()), rounded, rtol=0, atol=0)
    assert json.loads(Path(out.strip(), "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.slow
def test_it_needs_neither_the_data_nor_the_templates_file_nor_the_working_directory(make, espalier, monkeypatch):
    Path("template.jinja").write_text(template := "north" + tiny.CHATML)
    tiny.save("base", tokens=tiny.tokenizer(eos="</s>"))
    Path("plugin.py").write_text("open('ran', 'w')")
    options = {**LORA, "model.name_or_path": "base", "preprocessor.chat_template": "template.jinja"}
    trainer = make(
        "sft", None, {**options, "dataset.train": write_jsonl("rows.jsonl", chats(2)), "plugins": "plugin.py"}
    )
    trainer.train()
    work_dir = trainer.folder.path.resolve()
    for name in ("template.jinja", "rows.jsonl", "plugin.py"):
        Path(name).unlink()
    monkeypatch.chdir(work_dir)
    assert espalier("export", ".", "model")[0] == 0
    assert AutoTokenizer.from_pretrained("model").chat_template == template
    assert GenerationConfig.from_pretrained("model").eos_token_id == [2, 4]

    shutil.move("../base", "../moved")
    assert "See --model" in espalier("export", ".", "again")[2]
    assert (
        "was trained from another model" in espalier("export", ".", "again", "--model", tiny.save("other", seed=1))[2]
    )
    assert espalier("export", ".", "again", "--model", "../moved")[0] == 0
    torch.testing.assert_close(stored("again"), stored("output"), rtol=0, atol=0)


@pytest.mark.slow
def test_an_unmerged_run_writes_no_base_weights_and_feeds_dpo(make, saved, espalier):
    trainer = make("sft", chats(4), {**LORA, "train.export.merge_lora": False})
    trainer.train()
    assert {file.name for file in trainer.folder.output.rglob("*.safetensors")} == {"adapter_model.safetensors"}
    espalier("export", trainer.work_dir, "merged")
    espalier("export", trainer.work_dir, "alone", "--no-merge")
    for folder in (trainer.folder.output, "alone"):
        merged = PeftModel.from_pretrained(oracle.load(saved()), folder).merge_and_unload()
        torch.testing.assert_close(weights(merged), weights(oracle.load("merged")))
    losses = []
    for start in (str(trainer.folder.output), "merged"):
        after = make("dpo", pairs(4), {"model.name_or_path": start})
        after.train()
        assert logged(after, "loss") == pytest.approx([math.log(2)])
        losses += logged(after, "logps/chosen")
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_training_exports_in_a_chosen_dtype_and_keeps_its_own_weights(make):
    trainer = make("sft", chats(2), {"train.export.dtype": "fp16"})
    trainer.train()
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}
    halved = {name: tensor.half() for name, tensor in weights(trainer.model).items()}
    torch.testing.assert_close(stored(trainer.folder.output), halved, rtol=0, atol=0)


def test_an_embedding_checkpoint(embedding, espalier):
    trainer = embedding(
        [{"query": "the", "positive": "a"}, {"query": "is", "positive": "an"}], {"model.query_prompt": "q "}
    )
    trainer.train()
    assert espalier("export", trainer.work_dir, "model")[0] == 0
    files = [path.relative_to(trainer.folder.output) for path in trainer.folder.output.rglob("*.*")]
    assert Path("modules.json") in files
    assert [
        name for name in files if Path("model", name).read_bytes() != (trainer.folder.output / name).read_bytes()
    ] == []


def test_the_card_has_the_results_keeps_names_as_text_and_shows_no_path(make, hubs, saved, tmp_path):
    hubs.publish("huggingface", "acme/tiny", saved())
    data = write_jsonl(tmp_path / "a`|<img>.jsonl", chats(4))
    trainer = make("sft", None, {"model.name_or_path": "acme/tiny", "dataset.train": data, "dataset.val_ratio": 0.25})
    trainer.train()
    _, header, text = (trainer.folder.output / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["base_model"] == "acme/tiny"
    assert f"| `ppl` | {logged(trainer, 'ppl', 'eval')[0]:.4f} |" in text
    assert "| Data | `` a`\\|<img>.jsonl `` |" in text
    assert str(tmp_path) not in text


def test_mistakes_are_named_and_nothing_is_overwritten(make, espalier):
    trainer = make("sft", chats(2))
    trainer.train()
    Path("mine").mkdir()
    Path("mine/notes").write_text("mine")
    cases = {
        ("nowhere",): "there is no folder 'nowhere'",
        ("mine",): "mine is not a whole checkpoint",
        (trainer.work_dir, "mine"): "'mine' exists and is not empty",
        (trainer.work_dir, "--no-merge"): "trained without LoRA",
    }
    for arguments, message in cases.items():
        status, _, err = espalier("export", *arguments)
        assert (status, message in err) == (2, True)
    assert Path("mine/notes").read_text() == "mine"


def test_a_checkpoint_that_keeps_no_origin(make, espalier):
    options = {"preprocessor.chat_template": "north" + tiny.CHATML}
    trainer = make("sft", chats(2), options)
    trainer.train()
    (file,) = trainer.folder.path.glob("checkpoints/*/state.json")
    later = "origin", "checksum", "is_interim"
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key not in later}))
    assert espalier("export", trainer.work_dir, "model")[0] == 0
    for name in ("model.safetensors", "chat_template.jinja", "generation_config.json", "configuration.json"):
        assert Path("model", name).read_bytes() == (trainer.folder.output / name).read_bytes()


def test_a_half_precision_embedding_export_with_a_dense_layer(make, encoder):
    sentences.peer(encoder(), layers=[modules.Dense(32, 16)]).save("model")
    rows = sentences.triples(4)
    trainer = make("embedding", rows, {"model.name_or_path": "model", "model.lora": {}, "train.export.dtype": "fp16"})
    trainer.train()
    expected = SentenceTransformer(str(trainer.folder.output), device="cpu").encode(
        ["the rest"], convert_to_tensor=True
    )
    for precision in ("fp32", "fp16"):
        actual = pipeline(model=trainer.folder.output, device="cpu", precision=precision)("the rest")["text_embedding"]
        torch.testing.assert_close(torch.from_numpy(actual), expected.float(), rtol=0, atol=2**-7)


def test_a_checkpoint_is_exported_from_python(make):
    trainer = make("sft", chats(2), LORA)
    trainer.train()
    folder = export_checkpoint(str(trainer.work_dir), merge_lora=False)
    assert folder.name == "export-step-1-fp32-adapter"
    assert {file.name for file in folder.rglob("*.safetensors")} == {"adapter_model.safetensors"}
    with pytest.raises(UserError, match="nowhere"):
        export_checkpoint("nowhere")
