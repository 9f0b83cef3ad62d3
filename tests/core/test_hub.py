"""Models and data sets by id, through the hubs' real clients, against loopback mocks."""

import json
from pathlib import Path

import huggingface_hub
import pytest

from framework import pipeline
from framework.core import ConfigError, DataError, UserError
from framework.core.hub import locate
from tests.support import oracle, tiny
from tests.support.gpt3 import write_gpt3
from tests.support.runs import chats, logged, write_jsonl

BOTH = pytest.mark.parametrize("hub", ["huggingface", "modelscope"])
ID = {"model.name_or_path": "acme/tiny"}


def first_loss(trainer):
    trainer.train()
    return logged(trainer, "loss")[0]


def loss_of(folder):
    return pytest.approx(oracle.sft_loss(oracle.load(folder), tiny.tokenizer(), chats(2)).item(), rel=1e-5)


@pytest.mark.slow_except("huggingface")
@BOTH
def test_a_model_by_id_and_revision_and_then_from_the_cache(hub, hubs, make, saved, capsys):
    hubs.publish(hub, "acme/tiny", saved())
    hubs.publish(hub, "acme/tiny", saved(seed=1), "v2")
    trainer = make("sft", chats(2), {**ID, "model.hub": hub})
    assert (hub, "config.json") in hubs.sent
    assert (hub, "model.safetensors") not in hubs.sent  # Checking a config, or a preview, fetches no weights.
    assert first_loss(trainer) == loss_of(saved())
    assert first_loss(make("sft", chats(2), {**ID, "model.hub": hub, "model.revision": "v2"})) == loss_of(saved(seed=1))

    hubs.is_down = True
    assert first_loss(make("sft", chats(2), {**ID, "model.revision": "v2"})) == loss_of(saved(seed=1))
    assert "cannot be reached, so 'acme/tiny' comes from its cache" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="cannot be reached, and its cache has no copy"):
        make("sft", chats(2), {**ID, "model.hub": hub, "model.revision": "v3"})


@BOTH
def test_offline_mode_asks_no_hub(hub, hubs, saved, monkeypatch):
    hubs.publish(hub, "acme/tiny", saved())
    expected = pipeline("text-generation", "acme/tiny", hub=hub)("the", max_new_tokens=4)
    hubs.publish(hub, "acme/tiny", saved(seed=1))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pipeline("text-generation", "acme/tiny")("the", max_new_tokens=4) == expected


def test_the_hub_is_not_asked_for_a_file_that_its_listing_lacks(hubs, saved, monkeypatch):
    hubs.publish("huggingface", "acme/tiny", saved())
    location = locate("acme/tiny")
    assert location.file("tokenizer.json").read_bytes() == Path(saved(), "tokenizer.json").read_bytes()
    monkeypatch.setattr("transformers.utils.cached_file", lambda *arguments, **options: pytest.fail("it was asked"))
    assert location.file("modules.json") is None


def test_a_mirror_that_lists_no_files_still_serves_them(hubs, saved, monkeypatch):
    hubs.publish("huggingface", "acme/tiny", saved())
    list_files = huggingface_hub.list_repo_files
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: list_files("acme/unlisted"))
    location = locate("acme/tiny")
    assert location.listing is None
    assert location.file("tokenizer.json").read_bytes() == Path(saved(), "tokenizer.json").read_bytes()


NAMES_THE_FIX = "set its `hub` to modelscope, or ESPALIER_HUB=modelscope"


@pytest.mark.parametrize("kind", ["model", "dataset"])
@pytest.mark.parametrize("answer", [401, 403, 404, 429, 503, "down"])
def test_auto_never_takes_the_other_hubs_owner_of_an_id(answer, kind, hubs, saved, monkeypatch):
    def fail(*arguments, **options):
        error = ConnectionError("refused")
        error.status_code = None if answer == "down" else answer
        raise error

    hubs.publish("modelscope", "acme/tiny", saved(), kind=kind)
    if answer != 401:  # That is the mock's own answer, as it is the hub's, for an id that it lacks or hides.
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fail)
    with pytest.raises(UserError, match=NAMES_THE_FIX):
        locate("acme/tiny", kind=kind)
    assert hubs.sent == []


def test_the_variable_chooses_the_hub_unless_the_config_does(hubs, make, saved, monkeypatch):
    hubs.publish("huggingface", "acme/tiny", saved())
    hubs.publish("modelscope", "acme/tiny", saved(seed=1))
    monkeypatch.setenv("ESPALIER_HUB", "modelscope")
    assert locate("acme/tiny", hub="huggingface").hub == "huggingface"
    assert first_loss(make("sft", chats(2), ID)) == loss_of(saved(seed=1))
    monkeypatch.setenv("ESPALIER_HUB", "ms")
    with pytest.raises(UserError, match=r"ESPALIER_HUB is 'ms'\. Set it to huggingface or modelscope"):
        locate("acme/tiny")


def test_modelscope_shows_progress_and_skips_other_copies_of_the_weights(hubs, make, capfd):
    folder = Path(tiny.save("published"))
    for name in ("pytorch_model.bin", "model.gguf"):
        (folder / name).write_bytes(b"large")
    hubs.publish("modelscope", "acme/tiny", folder)
    make("sft", chats(2), {**ID, "model.hub": "modelscope"}).train()
    assert {name for _, name in hubs.sent} & {"pytorch_model.bin", "model.gguf", "model.safetensors"} == {
        "model.safetensors"
    }
    assert "Downloading: 100%" in capfd.readouterr().err


@pytest.mark.slow
def test_an_adapter_finds_its_base_on_the_hub_that_it_came_from(hubs, make, saved):
    hubs.publish("modelscope", "acme/tiny", saved())
    hubs.publish("huggingface", "acme/tiny", saved(seed=1))
    pipeline("text-generation", "acme/tiny")  # The other hub's model of that name is cached too.
    trainer = make("sft", chats(2), {**ID, "model.hub": "modelscope", "model.lora": {}})
    trainer.train()
    adapter = trainer.folder.output / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == "acme/tiny"
    hubs.publish("huggingface", "acme/adapter", adapter)
    assert first_loss(make("sft", chats(2), {"model.name_or_path": "acme/adapter"})) == loss_of(trainer.folder.output)


def test_gpt3_by_its_modelscope_id(hubs, make, monkeypatch):
    monkeypatch.setenv("ESPALIER_HUB", "modelscope")
    hubs.publish("modelscope", "damo/gpt3", write_gpt3("gpt3"))
    rows = [{"src_txt": "a b", "tgt_txt": "c"}]
    losses = [first_loss(make("sft", rows, {"model.name_or_path": name})) for name in ("damo/gpt3", "gpt3")]
    assert losses[0] == losses[1]


@BOTH
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.name_or_path": "acme/none"}, "has no such model. Check the name"),
        ({"model.revision": "v9"}, "has no such model at the revision 'v9'"),
        ({"model.name_or_path": "acme/gated"}, "it is gated or private on .* Ask for access .* login`"),
    ],
)
def test_a_plain_message(options, message, hub, hubs, make, saved):
    hubs.publish(hub, "acme/tiny", saved())
    hubs.gated.add("acme/gated")
    with pytest.raises(ConfigError, match=rf"^model\.name_or_path: cannot load 'acme/.*{message}") as caught:
        make("sft", chats(2), {**ID, "model.hub": hub, **options})
    assert "\n" not in str(caught.value)


def test_no_network_names_both_hubs(hubs, make):
    hubs.is_down = True
    with pytest.raises(ConfigError, match=f"Hugging Face cannot be reached.*network.*{NAMES_THE_FIX}"):
        make("sft", chats(2), ID)


@BOTH
def test_a_data_set_by_id_revision_and_split(hub, hubs, make):
    for revision, count in ((None, 3), ("v2", 5)):
        (folder := Path(f"set-{hub}-{revision}")).mkdir()
        write_jsonl(folder / "train.jsonl", chats(count))
        write_jsonl(folder / "test.jsonl", chats(2, seed=1))
        hubs.publish(hub, "acme/chats", folder, revision, "dataset")
    options = {
        "dataset.train": {"name_or_path": "acme/chats", "revision": "v2", "hub": hub},
        "dataset.val": {"name_or_path": "acme/chats", "split": "test", "hub": hub},
    }
    assert [len(data.examples) for data in make("sft", None, options).data.sets] == [5, 2]
    with pytest.raises(DataError, match=r"dataset\.train: 'acme/none' is no file here, and .* no such data set"):
        make("sft", None, {"dataset.train": "acme/none"})
    if hub == "modelscope":
        hubs.is_down = True
        assert [len(data.examples) for data in make("sft", None, options).data.sets] == [5, 2]
