"""`espalier convert`, on jobs with images. test_peers.py compares such jobs with the real tools' losses."""

import json
import re
from pathlib import Path

import peft
import pytest
import transformers
import yaml
from PIL import Image

import framework
from framework.convert import convert_job
from framework.models import CausalLMSource
from tests.convert.peer_jobs import options_of_losses
from tests.support import runs, seeing

SWIFT = "swift sft --template qwen3_vl --dataset rows.jsonl"
TURNED = Image.Exif()
TURNED[0x0112] = 6


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: seeing.save(tmp_path_factory.mktemp(name), name) for name in ("qwen3_vl", "gemma3", "gemma4")}
    older = tmp_path_factory.mktemp("qwen2_5_vl")
    config = transformers.Qwen2_5_VLConfig(text_config={"num_hidden_layers": 1}, vision_config={"depth": 2})
    config.save_pretrained(older)
    return folders | {"qwen2_5_vl": str(older)}


@pytest.fixture
def convert(models, tmp_path, monkeypatch):
    """Converts a script of ms-swift's, or the settings of another tool, with a row for each of the `images`."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("here.png", "data/there.png"):
        seeing.picture(0, (40, 36)).save(name)
    seeing.picture(0, (40, 36)).save("turned.jpg", exif=TURNED)
    Image.new("RGBA", (40, 36)).save("clear.png")
    Image.new("RGBA", (40, 36), "red").save("opaque.png")
    described = {"file_name": "../rows.jsonl", "formatting": "sharegpt"}
    described["columns"] = {"messages": "messages", "images": "images"}
    Path("data/dataset_info.json").write_text(json.dumps({"rows": described}))

    def run(job, images=("here.png",), family="qwen3_vl", question="What?", **columns):
        chat = {"messages": [runs.user(question), runs.assistant("the plan")], **columns}
        runs.write_jsonl("rows.jsonl", [chat | {"images": [image]} for image in images] or [chat])
        path = Path("job.sh" if isinstance(job, str) else "job.yaml")
        if isinstance(job, str):
            path.write_text(f"{job} --model {models[family]}")
        else:
            path.write_text(yaml.safe_dump(job | {"model_name_or_path": models[family]}))
        return convert_job(path, options_of_losses())

    return run


def trl(**settings):
    return {"dataset_name": "rows.jsonl", "assistant_only_loss": True, **settings}


def factory(**settings):
    return {"stage": "sft", "dataset": "rows", "template": "qwen3_vl_nothink", **settings}


@pytest.mark.parametrize(
    ("job", "given", "setting", "reason"),
    [
        (SWIFT, {"images": ["here.png", "turned.jpg"]}, "dataset", "EXIF"),
        (trl(), {"images": ["clear.png"]}, "dataset_name", "transparent"),
        (trl(), {"question": "<image>What?"}, "dataset_name", "keeps <image> as text"),
        (SWIFT, {"images": ["there.png"]}, "dataset", "'there.png' could not be read from '.'"),
        (factory(), {"images": ["here.png", "there.png"]}, "dataset", "lie in 'data' and in '.'"),
        (factory(), {"images": ["https://example.invalid/a.png"]}, "dataset", "by URL"),
        (SWIFT, {"videos": ["a.mp4"]}, "dataset", "video or audio"),
        (SWIFT, {"objects": {"ref": ["a"]}}, "dataset", "objects"),
        (f"{SWIFT} --max_pixels 1439", {}, "max_pixels", "scales it again"),
        (factory(image_min_pixels=1441), {}, "image_min_pixels", "scales it again"),
        (factory(template="qwen"), {}, "template", "may differ"),
        (f"{SWIFT} --target_modules proj q_proj", {}, "target_modules", "patch_embed.proj"),
        (factory(additional_target="merger"), {}, "additional_target", "merger whole"),
        (factory(finetuning_type="freeze", freeze_vision_tower=False), {}, "freeze_vision_tower", "freeze tuning"),
    ],
)
def test_what_would_differ_is_unconverted(convert, job, given, setting, reason):
    left = convert(job, **given).unconverted
    assert list(left) == [setting]
    assert reason in left[setting]


@pytest.mark.parametrize(
    ("job", "images", "dataset"),
    [
        (trl(), ["turned.jpg", "opaque.png"], {"image_folder": "."}),
        (f"ROOT_IMAGE_DIR=data {SWIFT} --max_pixels 1440", ["there.png"], {"image_folder": "data"}),
        (factory(media_dir="."), ["data/there.png"], {"image_folder": "."}),
        (SWIFT, ["https://example.invalid/a.png"], {"fetch_images": True}),
    ],
)
def test_images_are_found_where_the_peer_finds_them(convert, job, images, dataset):
    converted = convert(job, images)
    assert not converted.unconverted
    assert {key: value for key, value in converted.config.dataset.items() if "image" in key} == dataset


def test_a_job_without_images_gets_no_key_for_them(convert):
    job = convert(f"MAX_PIXELS=4096 {SWIFT} --max_pixels 9 --freeze_vit false --vit_lr 1e-5", images=[])
    assert sorted(job.unconverted) == ["freeze_vit", "template", "vit_lr"]
    assert "train_towers" not in job.config.model
    assert "image" not in job.config.preprocessor


def test_vllm_and_megatron_make_way_for_images(convert):
    job = convert(trl(assistant_only_loss=None, reward_funcs=["accuracy_reward"], use_vllm=True, vllm_mode="server"))
    assert list(job.unconverted) == ["use_vllm"]
    assert "engine" not in job.config.train.rollout
    job = convert(SWIFT.replace("swift", "megatron") + " --tensor_model_parallel_size 2")
    assert "megatron" not in job.config
    assert job.config.parallel.type == "FullyShardedDataParallel"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "targets"),
    [
        (trl(use_peft=True, lora_target_modules=["1.attn.qkv", "v_proj"]), ["1.attn.qkv", "v_proj"]),
        (f"{SWIFT} --freeze_llm true --freeze_aligner false", r".*merger.*linear_fc\d"),
    ],
)
def test_the_adapter_covers_the_layers_that_it_does_in_peft(convert, models, job, targets):
    config = convert(job).config
    options = {"device": "cpu", "train.work_dir": "run", "train.precision": "fp32"}
    ours = framework.build_trainer("sft-trainer", {"cfg_file": config, "cfg_options": options}).model
    theirs = peft.get_peft_model(seeing.load(models["qwen3_vl"]), peft.LoraConfig(target_modules=targets))
    assert trained_names(ours) == trained_names(theirs)


def trained_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_a_projector_without_a_linear_layer_stays_frozen_under_lora(convert):
    job = convert(trl(use_peft=True), family="gemma3")
    assert not job.unconverted
    model = CausalLMSource(**job.config.model.to_dict()).load_model()
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert any("vision_tower" in name for name in trained)
    assert all(".q_proj.lora_" in name or ".v_proj.lora_" in name for name in trained)


def test_pefts_own_targets_for_gemma_4_spare_its_towers(convert):
    job = convert(trl(use_peft=True), family="gemma4")
    assert not job.unconverted
    assert "train_towers" not in job.config.model


def test_a_towers_norm_is_decayed_if_transformers_decays_it(convert):
    """Qwen2.5-VL's are neither a LayerNorm nor named as transformers expects."""
    first, _ = convert(trl(weight_decay=0.5), family="qwen2_5_vl").config.train.optimizer.options.groups
    names = "blocks.1.norm1.weight", "merger.ln_q.weight", "blocks.1.attn.qkv.bias"
    assert [bool(re.search(first["pattern"], f"model.visual.{name}")) for name in names] == [True, True, False]
    assert first["weight_decay"] == 0.5
