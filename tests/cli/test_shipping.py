"""Uploading an export, merging a bare adapter, and serving with transformers."""

import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
import transformers

from framework import pipeline
from framework.core.owned import RECORD
from tests.support import runs


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize("hub", ["huggingface", "modelscope"])
def test_an_export_is_uploaded_whole_and_privately(make, espalier, hubs, monkeypatch, hub):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "mock")
    make("sft", runs.chats(2), {"model.lora": {}, "train.export": False}, work_dir="run").train()
    hubs.is_read_only = True
    status, _, err = espalier("export", "run", "model", "--push", "acme/tiny", "--hub", hub)
    assert status == 2
    assert "The model is in 'model'" in err
    hubs.is_read_only, exported = False, files_of("model")
    status, _, err = espalier("export", "model", "--push", "acme/tiny", "--hub", hub)
    assert status == 0, err
    assert files_of("model") == exported
    sent = hubs.uploads[hub, "acme/tiny"]["files"]
    settings = json.loads(exported["adapter/adapter_config.json"])
    base = Path(settings["base_model_name_or_path"])
    assert json.loads(sent["adapter/adapter_config.json"]) == settings | {"base_model_name_or_path": base.name}
    assert not [name for name, content in sent.items() if str(base.parent).encode() in content]
    exported["adapter/adapter_config.json"] = sent["adapter/adapter_config.json"]
    assert hubs.uploads == {(hub, "acme/tiny"): {"private": True, "files": exported}}
    for name in (".env", "private.jsonl", "adapter/notes.txt", "data/config.json", "model.gguf"):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text("mine")
    exported["README.md"] = b"# My card"
    Path("model/README.md").write_bytes(exported["README.md"])
    status, _, err = espalier("export", "model", "--push", "acme/open", "--hub", hub, "--public")
    assert (status, [name for name in exported if f"  {name} (" not in err]) == (0, [])
    assert hubs.uploads[hub, "acme/open"] == {"private": False, "files": exported}
    hubs.uploads[hub, "acme/open"]["files"].clear()
    assert "is public" in espalier("export", "model", "--push", "acme/open", "--hub", hub)[2]
    assert not hubs.uploads[hub, "acme/open"]["files"]


@pytest.mark.parametrize("hub", ["huggingface", "modelscope"])
def test_an_earlier_uploads_model_is_replaced(espalier, hubs, saved, monkeypatch, hub):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "mock")
    stale = "model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json", "merges.txt"
    stale += "adapter/adapter_model.safetensors", "adapter/README.md", "1_Pooling/config.json"
    theirs = dict.fromkeys(["notes.md", "model.gguf", "results/config.json"], b"")
    earlier = dict.fromkeys(stale, b"") | theirs
    hubs.uploads[hub, "acme/tiny"] = {"private": True, "files": earlier}
    shutil.copytree(saved(), "unrecorded")
    Path("unrecorded/.env").write_text("KEY=1")
    Path("unrecorded/train.py").write_text("print()")
    status, _, err = espalier("export", "unrecorded", "--push", "acme/tiny", "--hub", hub)
    assert status == 0, err
    assert earlier == files_of(saved()) | theirs


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"use_dora": True, "modules_to_save": ["norm"]}, marks=pytest.mark.slow)]
)
def test_a_bare_adapter_is_merged_into_its_base(espalier, saved, options):
    shutil.copytree(saved(), "base")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(Path("base").resolve()), settings)
    adapted.save_pretrained("adapter")
    Path("base").rename("moved")
    assert "name that with --model" in espalier("export", "adapter", "merged")[2]
    status, out, err = espalier("export", "adapter", "merged", "--model", "moved")
    assert (status, out) == (0, "merged\n"), err
    ids = torch.arange(3, 20)[None]
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert torch.allclose(merged(ids).logits, adapted.eval()(input_ids=ids).logits, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "reward"])
def test_our_own_adapter_merges_into_the_runs_export(make, espalier, kind):
    trainer = make(
        kind, runs.chats(2) if kind == "sft" else runs.pairs(2), {"model.lora": {}, "train.optimizer.lr": 0.01}
    )
    trainer.train()
    assert espalier("export", trainer.folder.output / "adapter", "merged")[0] == 0
    ours, again = files_of(trainer.folder.output), files_of("merged")
    assert [name for name in ("model.safetensors", "configuration.json") if ours[name] != again[name]] == []


@pytest.mark.slow
def test_transformers_serves_an_export_to_an_openai_client(make, hubs):
    import openai

    messages = [runs.user("the plan")]
    options = {"train.max_iters": 40, "train.optimizer.lr": 1e-2, "train.checkpoint.period.interval": 40}
    options |= {"model.new_tokens": ["<|stop|>"], "model.lora": {}}
    options["preprocessor.chat_template"] = "{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}"
    trainer = make("sft", [{"messages": [*messages, runs.assistant("very north")]}], options, work_dir="run")
    trainer.train()
    assert pipeline("chat", "run/output")(messages)["message"]["content"] == "very north"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", "run/output", "--host", "127.0.0.1"]
    with subprocess.Popen([*command, "--port", str(port)]) as server:
        try:
            client, deadline = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"), time.time() + 180
            while True:
                try:
                    answer = client.chat.completions.create(model="run/output", messages=messages, temperature=0)
                    break
                except openai.APIConnectionError:
                    assert server.poll() is None
                    assert time.time() < deadline
        finally:
            server.kill()
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("very north", "stop")
