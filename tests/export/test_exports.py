"""An export is the model that was trained, whatever happens to its files meanwhile, or else the run says so."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import framework
from framework.core.errors import ConfigError, TrainingError
from framework.hooks import Hook
from framework.models.saving import weights as export_weights
from tests.support import families, oracle, tiny
from tests.support.runs import chats

IDS = torch.arange(5, 45)[None]
FAST = {"train.optimizer.lr": 0.02, "train.max_iters": 2, "train.work_dir": "run"}
HALF_LORA = FAST | {"model.lora": {"r": 4}, "train.precision": "bf16", "model.name_or_path": "base"}


class AfterFirstStep(Hook):
    def __init__(self, action):
        self.action = action

    def after_train_iter(self, trainer):
        if trainer.step == 1:
            self.action()


def overwrite(folder, source):
    """As `cp` does, into the same files."""
    return AfterFirstStep(lambda: [shutil.copyfile(path, Path(folder, path.name)) for path in Path(source).iterdir()])


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits.float()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.slow_except("full")
@pytest.mark.parametrize("options", [{}, {"model.lora": {}}], ids=["full", "lora"])
def test_overwriting_the_models_files_changes_nothing(options, make, saved):
    other = saved(seed=1, rms_norm_eps=0.1)
    given = FAST | options | {"model.name_or_path": tiny.save("base")}
    make("sft", chats(2), given, callbacks=overwrite("base", other)).train()
    make("sft", chats(2), FAST | options | {"train.work_dir": "calm"}).train()
    assert logits(oracle.load("run/output")).equal(logits(oracle.load("calm/output")))


@pytest.mark.slow
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_base_that_changes_under_rounded_weights_leaves_the_adapter(is_removed, make, saved):
    tiny.save("base")
    hook = AfterFirstStep(lambda: shutil.rmtree("base")) if is_removed else overwrite("base", saved(seed=1))
    with pytest.raises(TrainingError, match=r"the adapter cannot be merged: .* It is in run/output-adapter"):
        make("sft", chats(2), HALF_LORA, callbacks=hook).train()
    assert not Path("run/output").exists()
    tiny.save("base")
    make("sft", chats(2), HALF_LORA).train()
    kept = PeftModel.from_pretrained(oracle.load("base"), "run/output-adapter")
    assert distance(logits(kept), logits(oracle.load("run/output"))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("hub", ["huggingface", "modelscope"])
@pytest.mark.parametrize("is_down", [False, True])
def test_a_hub_that_moves_on_or_goes_down_changes_nothing(hub, is_down, make, saved, hubs):
    def trouble():
        hubs.publish(hub, "acme/tiny", saved(seed=1))
        hubs.is_down = is_down

    hubs.publish(hub, "acme/tiny", saved())
    by_id = {"model.name_or_path": "acme/tiny", "model.hub": hub}
    make("sft", chats(2), HALF_LORA | by_id, callbacks=AfterFirstStep(trouble)).train()
    expected = PeftModel.from_pretrained(oracle.load(saved()), "run/output/adapter")
    assert distance(logits(oracle.load("run/output")), logits(expected)) < 1e-5


@pytest.mark.slow
def test_towers_that_change_are_not_exported(make):
    def change_tower():
        tensors = {name: tensor.clone() for name, tensor in load_file("base/model.safetensors").items()}
        tensors[next(name for name in tensors if "vision_tower" in name)] += 1
        save_file(tensors, "base/model.safetensors", {"format": "pt"})

    options = FAST | {"model.name_or_path": families.save("base", "gemma3")}
    with pytest.raises(TrainingError, match="have changed since the run began, and the export copies their towers"):
        make("sft", chats(2), options, callbacks=AfterFirstStep(change_tower)).train()
    with pytest.raises(framework.UserError, match="its towers or other untrained layers differ"):
        make("sft", chats(2), options).train()


@pytest.mark.slow
def test_an_adapter_names_a_base_that_has_changed(make):
    make("sft", chats(2), FAST | {"model.lora": {}, "model.name_or_path": tiny.save("base")}).train()
    framework.pipeline("text-generation", "run/output/adapter")
    tiny.save("base", seed=1)
    with pytest.raises(ConfigError, match=r"'run/output/adapter' was trained on other weights than '.*base' has now"):
        framework.pipeline("text-generation", "run/output/adapter")
    with pytest.raises(ConfigError, match="was trained on other weights"):
        make("sft", chats(2), {"model.name_or_path": "run/output/adapter"}).train()


@pytest.mark.slow
def test_an_export_that_is_another_model_fails_and_is_kept_aside(make, monkeypatch, espalier):
    merged = export_weights._merged

    def with_a_quarter(model, dtype):
        for module in model.modules():
            if hasattr(module, "scaling") and hasattr(module, "lora_A"):
                module.scaling = {"default": module.scaling["default"] / 4}
        return merged(model, dtype)

    monkeypatch.setattr(export_weights, "_merged", with_a_quarter)
    with pytest.raises(TrainingError, match=r"its outputs differ from the trained model's .* run/output-unverified"):
        make("sft", chats(2), FAST | {"model.lora": {}}).train()
    assert Path("run/output-unverified/model.safetensors").exists()
    status, _, errors = espalier("export", "run", "again")
    assert (status, "the export is not the model that was trained" in errors) == (1, True)
    assert not Path("run/output").exists()
    assert not Path("again").exists()
    monkeypatch.setattr(export_weights, "_merged", merged)
    assert espalier("export", "run", "again")[0] == 0


def test_a_hook_of_the_users_in_the_model_gives_only_a_warning(make, saved, capsys):
    model = oracle.load(saved())
    model.model.layers[0].mlp.register_forward_hook(lambda module, given, output: 3 * output)
    make("sft", chats(2), FAST, model=model).train()
    assert "run/output alone is not the model that was trained" in capsys.readouterr().err
    assert Path("run/output/model.safetensors").exists()


def test_an_adapter_that_its_files_do_not_describe_is_named_beside_its_merged_model(make, saved, capsys):
    model = get_peft_model(oracle.load(saved()), LoraConfig(target_modules=["v_proj"]))
    model.base_model.model.model.layers[0].self_attn.v_proj.set_scale("default", 3)
    make("sft", chats(2), FAST, model=model).train()
    assert "run/output/adapter on its base is not the model that was trained" in capsys.readouterr().err
    assert distance(logits(oracle.load("run/output")), logits(model)) < 1e-5


def random_adapter(draw):
    choices = {
        "use_rslora": True,
        "use_dora": True,
        "alpha_pattern": {"q_proj": 64},
        "rank_pattern": {"v_proj": 2},
        "modules_to_save": ["lm_head"],
        "layers_to_transform": [1],
        "bias": "all",
        "init_lora_weights": draw.choice(["pissa", "olora", "gaussian", False]),
        "trainable_token_indices": [4, 100],
    }
    chosen = {name: value for name, value in choices.items() if draw.random() < 0.4}
    return LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **chosen)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_every_export_is_the_trained_model(seed, make, espalier):
    """The adapter is a peft object with random options for three seeds in four, and else the config's or none."""
    draw = random.Random(seed)
    family, precision, dtype = draw.choice(["llama", "phi"]), *draw.choices(["fp32", "fp32", "bf16", "fp16"], k=2)
    tiny.model(family).to(draw.choice([torch.float32, torch.bfloat16])).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    options = FAST | {"model.name_or_path": "base", "train.precision": precision, "train.export.dtype": dtype}
    options["train.optimizer.lr"] = 0.05
    options |= {"train.checkpoint.best.metric_key": "loss", "evaluation.period": {"interval": 2}}
    model, has_adapter = None, seed % 8 != 0
    if seed % 4:
        model = get_peft_model(oracle.load("base"), random_adapter(draw))
    elif has_adapter:
        options["model.lora"] = {"r": 4, "target_modules": ["q_proj", "lm_head"]}
    options["train.export.merge_lora"] = not has_adapter or draw.random() < 0.7
    (trainer := make("sft", chats(4), options, model=model, eval_dataset=chats(1))).train()
    expected, untrained = logits(trainer.model.float()), logits(oracle.load("base"))
    folders = ["run/output", "run/output_best", "merged", *["run/output/adapter", "adapter"] * has_adapter]
    assert espalier("export", "run", "merged", "--dtype", dtype)[0] == 0
    assert not has_adapter or espalier("export", "run", "adapter", "--no-merge", "--dtype", dtype)[0] == 0
    rounds_frozen = model is None and has_adapter and precision != "fp32"
    tolerance = max({"fp32": 1e-5, "fp16": 3e-3, "bf16": 2e-2}[one] for one in (dtype, *[precision] * rounds_frozen))
    assert distance(untrained, expected) > 3 * tolerance
    for folder in folders:
        is_adapter = Path(folder, "adapter_config.json").exists()
        plain = PeftModel.from_pretrained(oracle.load("base"), folder) if is_adapter else oracle.load(folder)
        for reloaded in (plain, framework.pipeline("text-generation", folder).model):
            assert distance(logits(reloaded), expected) < tolerance, folder


@pytest.mark.slow
def test_a_checkpoint_without_an_identity_takes_its_adapters_options_from_the_runs_export(make, saved, espalier):
    model = get_peft_model(oracle.load(saved()), LoraConfig(r=16, target_modules=["q_proj"], use_rslora=True))
    make("sft", chats(2), FAST, model=model).train()
    path = Path("run/checkpoints/step-00000002/state.json")
    later = "identity", "probe", "checksum", "is_interim"
    state = {key: value for key, value in json.loads(path.read_text()).items() if key not in later}
    path.write_text(json.dumps(state))
    assert espalier("export", "run", "again")[0] == 0
    assert distance(logits(oracle.load("again")), logits(model)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "lora", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [269]}]
)
def test_an_adapter_with_added_tokens_loads(family, lora, make, saved):
    tokenizer, model = tiny.tokenizer(), oracle.load(saved(family))
    tokenizer.add_tokens(["<new>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", **lora))
    rows = [{"prompt": "the <new>", "completion": "<new> is"}]
    make("sft", rows, FAST | {"model.name_or_path": saved(family)}, model=model, tokenizer=tokenizer).train()
    model.save_pretrained("by_peft", save_embedding_layers=True)
    tokenizer.save_pretrained("by_peft")
    for folder in ("by_peft", "run/output/adapter"):
        assert distance(logits(framework.pipeline("text-generation", folder).model), logits(model)) < 1e-5
    (continued := make("sft", rows, {"model.name_or_path": "by_peft", "train.precision": "bf16"})).train()
    reloaded = framework.pipeline("text-generation", f"{continued.work_dir}/output/adapter").model
    assert distance(logits(reloaded), logits(continued.model.float())) < 2e-2


def test_a_model_that_is_passed_as_an_object_keeps_its_processor_too(make):
    Path(tiny.save("base"), "preprocessor_config.json").write_text("{}")
    make("sft", chats(2), FAST, model=oracle.load("base")).train()
    assert Path("run/output/preprocessor_config.json").read_text() == "{}"


def test_the_bases_vocabulary_and_processor_files_are_kept(make):
    files = {"tokenizer.model": b"\x00pieces", "preprocessor_config.json": b'{"size": 3}'}
    tiny.save("base")
    for name, content in files.items():
        Path("base", name).write_bytes(content)
    remove = AfterFirstStep(lambda: [Path("base", name).unlink() for name in files])
    make("sft", chats(2), HALF_LORA, callbacks=remove).train()
    for folder in ("run/output", "run/output/adapter"):
        assert {name: Path(folder, name).read_bytes() for name in files} == files


def test_a_chain_of_runs_names_its_first_model(make):
    make("sft", chats(2), {"model.name_or_path": tiny.save("acorn"), "train.work_dir": "sft"}).train()
    make("sft", chats(2), {"model.name_or_path": "sft/output", "train.work_dir": "next"}).train()
    card = Path("next/output/README.md").read_text()
    assert "# A fine-tune of `acorn`" in card
    assert "| Started from | `sft/output` |" in card


def test_a_full_disk_while_the_tokenizer_is_saved_gets_a_message(make, monkeypatch):
    trainer = make("sft", chats(2))
    backend = trainer.tokenizer.backend_tokenizer
    monkeypatch.setattr(trainer.tokenizer, "save_pretrained", lambda folder: backend.save("/dev/full"))
    with pytest.raises(TrainingError, match=r"cannot write .*output \(No space left on device"):
        trainer.train()


@pytest.mark.slow
def test_an_adapter_that_is_continued_or_passed_has_the_default_rate_of_lora(make, saved):
    model = get_peft_model(oracle.load(saved()), LoraConfig(task_type="CAUSAL_LM"))
    model.save_pretrained("adapter")
    rate = make("sft", chats(2), {"model.lora": {}}).cfg.train.optimizer.lr
    assert rate == 10 * make("sft", chats(2)).cfg.train.optimizer.lr
    assert make("sft", chats(2), {"model.name_or_path": "adapter"}).cfg.train.optimizer.lr == rate
    assert make("sft", chats(2), model=model).cfg.train.optimizer.lr == rate
    assert make("sft", chats(2), {"train.optimizer.lr": 2e-5}, model=model).cfg.train.optimizer.lr == 2e-5
