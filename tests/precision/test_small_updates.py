"""DPO's updates at its default rates are far below bf16's resolution. They must survive every rounding."""

import contextlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from framework import pipeline
from framework.core.errors import TrainingError
from framework.hooks import Hook
from framework.models import export_model
from framework.models.saving import weights as export_weights
from tests.precision.support import as_served, dtypes_in, share_of_update
from tests.support import families, online, tiny
from tests.support.runs import KillBefore, Killed, logged, pairs, read_log
from tests.support.vllm_mock import VllmServer

ROWS = pairs(8)
EXACT = {"train.precision": "fp32", "train.export.dtype": "fp32"}
KINDS = {
    "full": {},
    "lora": {"model.lora": {}},
    "dora": {"model.lora": {"use_dora": True}},
    "saved_head": {"model.lora": {"modules_to_save": ["lm_head"]}},
    "nf4": {"model.lora": {}, "model.quantization": "nf4"},
    "experts": {"model.lora": {"target_modules": [], "target_parameters": ["experts.down_proj"]}},
}


@pytest.fixture
def dpo(make, base):
    def trainer(options, family="qwen3", dtype=torch.bfloat16, **settings):
        shared = {"model.name_or_path": base(family, dtype, **settings), "train.dataloader.global_batch_size": 2}
        return make("dpo", ROWS, shared | options, eval_dataset=ROWS)

    return trainer


def trained(trainer):
    trainer.train()
    return trainer


def margin(trainer):
    return logged(trainer, "rewards/margins", "eval")[-1]


def output(trainer):
    return Path(trainer.work_dir, "output")


@pytest.mark.slow_except("full-bf16")
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_the_default_export_loaded_in_bf16_has_the_fp32_update(dpo, base, espalier, kind, precision):
    exact = trained(dpo(KINDS[kind] | EXACT))
    run = trained(dpo(KINDS[kind] | {"train.precision": precision}))
    assert share_of_update(as_served(output(exact)), base(), output(exact)) < 0.5, "rounding to nearest would do"
    assert share_of_update(as_served(output(run)), base(), output(exact)) == pytest.approx(1, abs=0.2)
    assert dtypes_in(output(run) / "model.safetensors") == {torch.bfloat16}
    assert espalier("export", run.work_dir, "again")[0] == 0
    assert as_served("again").equal(as_served(output(run)))
    if kind == "lora":
        assert dtypes_in(output(run) / "adapter/adapter_model.safetensors") == {torch.float32}
        assert espalier("export", output(run) / "adapter", "merged")[0] == 0
        assert as_served("merged").equal(as_served(output(run)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("full", "qwen3", {}),
        ("full", "gpt2", {"n_embd": 128}),
        ("full", "mixtral", {}),
        ("lora", "qwen3", {}),
        ("lora", "qwen3", {"attention_bias": True}),
        ("lora", "gpt2", {"n_embd": 128}),
        ("dora", "qwen3", {}),
        ("saved_head", "qwen3", {}),
        ("nf4", "qwen3", {}),
        ("experts", "mixtral", {"num_experts_per_tok": 4}),  # Otherwise rounding changes routes, and hides the rest.
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_evaluation_in_bf16_shows_the_margin_of_fp32(dpo, kind, family, settings):
    longer = KINDS[kind] | {"train.max_epochs": 3, "evaluation.period.interval": 3, "train.export": False}
    exact = trained(dpo(longer, family, **settings))
    run = trained(dpo(longer | {"train.precision": "bf16"}, family, **settings))
    assert read_log(run.work_dir, "baseline")[0]["rewards/margins"] == 0
    assert margin(run) == pytest.approx(margin(exact), rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_dithered_model_starts_bit_for_bit_as_its_base_and_without_updates_ends_so(dpo, base, family, precision):
    """Both families look their tokens up in the output layer's weight, and Gemma scales the result."""
    options = {"train.precision": precision, "train.optimizer.lr": 0.0, "ref_model": base(family)}
    run = trained(dpo(options, family))
    assert set(logged(run, "rewards/chosen")) == {0}
    # fp16 has fewer digits than bf16 only for the few entries under 1e-5.
    assert (as_served(output(run)) - as_served(base(family))).abs().max() <= (0 if precision == "bf16" else 2**-25)


@pytest.mark.slow
def test_a_base_in_fp16_is_exported_in_fp16_with_its_update(dpo, base):
    options = {"train.optimizer.lr": 2e-7}
    exact = trained(dpo(options | EXACT, dtype=torch.float16))
    run = trained(dpo(options | {"train.precision": "fp16"}, dtype=torch.float16))
    assert dtypes_in(output(run) / "model.safetensors") == {torch.float16}
    served = as_served(output(run), torch.float16)
    assert share_of_update(served, base("qwen3", torch.float16), output(exact)) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_a_model_that_was_passed_in_fp32_is_known_by_its_values(make, dpo, base):
    exact = trained(dpo(EXACT))
    model = AutoModelForCausalLM.from_pretrained(base(), dtype=torch.float32)
    options = {"model.name_or_path": base(), "train.dataloader.global_batch_size": 2, "train.precision": "bf16"}
    run = trained(make("dpo", ROWS, options, model=model))
    assert share_of_update(as_served(output(run)), base(), output(exact)) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_an_export_in_fp32_keeps_its_update_wherever_it_is_loaded_in_bf16(dpo, base, espalier):
    exact = trained(dpo(EXACT))

    def share(model):
        weights = sorted((name, weight) for name, weight in model.named_parameters())
        served = torch.cat([weight.detach().bfloat16().double().flatten() for _, weight in weights])
        return share_of_update(served, base(), output(exact))

    chat = pipeline("text-generation", model=str(output(exact)), device="cpu", precision="bf16")
    assert share(chat.model) == pytest.approx(1, abs=0.2)
    following = {"model.name_or_path": str(output(exact)), "train.precision": "bf16"}
    assert share(dpo(following).engine.load().packed.model) == pytest.approx(1, abs=0.2)
    assert espalier("export", exact.work_dir, "half", "--dtype", "bf16")[0] == 0
    assert share_of_update(as_served("half"), base(), output(exact)) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("bf16", "bf16"), ("fp32", "bf16"), ("bf16", "fp16"), ("bf16", "fp32")])
def test_a_run_that_resumes_in_any_precision_keeps_its_update(dpo, base, first, second):
    exact = trained(dpo(EXACT))
    options = {"train.work_dir": "moved", "train.checkpoint.period": {"by_epoch": False, "interval": 2}}
    begun = dpo(options | {"train.precision": first})
    begun.register_hook(KillBefore(3))
    with contextlib.suppress(Killed):
        begun.train()
    run = trained(dpo(options | {"train.precision": second, "train.resume_despite": "train.precision"}))
    served = as_served(output(run))
    assert share_of_update(served, base(), output(exact)) == pytest.approx(1, abs=0.2)
    start = as_served(base())
    cells = 2 ** start.abs().log2().floor() * torch.finfo(torch.bfloat16).eps
    chances = ((as_served(output(exact), torch.float32) - start).abs() / cells).nan_to_num().clamp(max=1)
    assert (served != start).sum() < 1.1 * chances.sum(), "the dither has got into the export"
    if first == second:
        assert served.equal(as_served(output(trained(dpo({"train.precision": first})))))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_server_in_bf16_is_sent_the_update(make, base, kind, precision):
    server = VllmServer(base())
    options = {
        "model.name_or_path": base(),
        "train.precision": precision,
        "train.rewards": online.REWARD,
        "train.rollout": online.ROLLOUT | {"engine": {"type": "vllm", "url": server.url}},
        "train.dataloader.global_batch_size": 2,
        "train.lr_scheduler.type": "constant",
        "train.checkpoint.period": {"by_epoch": False, "interval": 1},
        "train.max_iters": 2,
    }
    try:
        run = trained(make("grpo", online.prompts(4), options | KINDS[kind]))
    finally:
        server.shutdown()
    first, second = (
        torch.cat([weight.detach().bfloat16().double().flatten() for _, weight in sorted(model.named_parameters())])
        for model in server.models
    )
    assert first.equal(as_served(base()))
    checkpoint = Path(run.work_dir, "checkpoints/step-00000001")
    update = _first_update(base(), checkpoint, kind, run)
    assert float((second - first) @ update / (update @ update)) == pytest.approx(1, abs=0.2)


def _first_update(base, checkpoint, kind, run):
    """Return the first step's update from the formulas of LoRA and of Adam, whose first step follows the sign."""
    start = load_file(f"{base}/model.safetensors")
    if kind == "full":
        state = load_file(checkpoint / "optimizer.safetensors")
        rate = logged(run, "lr")[0]
        gradients = {name: state[f"{name}/exp_avg"].double() / 0.1 for name in start}
        return torch.cat([(-rate * one / (one.abs() + 1e-8)).flatten() for _, one in sorted(gradients.items())])
    adapter = load_file(checkpoint / "model.safetensors")
    scale = run.cfg.model.lora.alpha / run.cfg.model.lora.r
    parts = []
    for name, weight in sorted(start.items()):
        prefix = f"base_model.model.{name.removesuffix('.weight')}"
        if f"{prefix}.lora_A.default.weight" in adapter:
            up, down = (adapter[f"{prefix}.lora_{side}.default.weight"] for side in "BA")
            parts.append((scale * up @ down).double().flatten())
        else:
            parts.append(torch.zeros(weight.numel(), dtype=torch.float64))
    return torch.cat(parts)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["base", "nearest"])
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_the_check_refuses_an_export_that_has_lost_the_change(dpo, base, espalier, monkeypatch, kind, fault):
    save_weights = export_weights.save_weights

    def save_the_base(model, folder):
        save_weights(model, folder)
        save_file(load_file(f"{base()}/model.safetensors"), folder / "model.safetensors", {"format": "pt"})

    if fault == "base":
        monkeypatch.setattr(export_weights, "save_weights", save_the_base)
    else:
        monkeypatch.setattr(export_weights, "round_keeping_updates", lambda weight, dtype, name: weight.to(dtype))
    run = dpo(KINDS[kind] | {"train.precision": "bf16" if fault == "base" else "fp32"})
    with pytest.raises(TrainingError, match="% of the change from the base model"):
        run.train()
    assert not output(run).exists()
    status, _, errors = espalier("export", run.work_dir, "again")
    assert status == 1
    assert "% of the change from the base model" in errors


@pytest.mark.slow
def test_a_new_adapter_does_not_depend_on_the_precision(make):
    """Gemma 3's vision tower draws numbers as it is built, which only a run in half precision does a second time."""
    families.model("gemma3").bfloat16().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    adapters = []
    for precision in ("fp32", "bf16"):
        model = make("dpo", ROWS, {"model.name_or_path": "model", "model.lora": {}, "train.precision": precision}).model
        adapters.append({name: weight for name, weight in model.named_parameters() if weight.requires_grad})
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


class Pull(Hook):
    """After step `step`, moves the weights by `share` of the way back to the base's, past autograd's counters."""

    def __init__(self, base, step, share):
        self.base = load_file(f"{base}/model.safetensors")
        self.step = step
        self.share = share

    def after_train_iter(self, trainer):
        if trainer.step == self.step:
            for name, weight in trainer.model.named_parameters():
                weight.data.lerp_(self.base[name].float(), self.share)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "share"), [(1, 1.0), (2, 0.5), (4, 0.5)])
def test_a_hook_that_writes_weights_does_not_lose_the_update(dpo, base, step, share):
    runs = [dpo(options | {"train.optimizer.lr": 2e-5}) for options in (EXACT, {"train.precision": "bf16"})]
    for run in runs:
        run.register_hook(Pull(base(), step, share))
        run.train()
    assert share_of_update(as_served(output(runs[1])), base(), output(runs[0])) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_a_model_that_was_passed_is_unchanged_by_evaluating_and_is_the_export_after_training(make, base):
    model = AutoModelForCausalLM.from_pretrained(base(), dtype=torch.float32)

    def as_vector():
        return torch.cat([weight.detach().double().flatten() for _, weight in sorted(model.named_parameters())])

    options = {"model.name_or_path": base(), "train.precision": "bf16", "train.export.dtype": "fp32"}
    run = make("dpo", ROWS, options, model=model, eval_dataset=ROWS)
    run.evaluate()
    assert as_vector().equal(as_served(base()))
    run.train()
    assert as_vector().equal(as_served(output(run), torch.float32))


@pytest.mark.slow
def test_a_model_that_was_trained_in_fp16_is_exported_by_hand_as_the_run_exported_it(dpo):
    run = trained(dpo({"train.precision": "fp16"}))
    export_model(run.model, run.tokenizer, [], Path("by_hand"))
    assert dtypes_in("by_hand/model.safetensors") == {torch.bfloat16}
    assert as_served("by_hand").equal(as_served(output(run)))
