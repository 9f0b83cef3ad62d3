"""A step's loss and gradients are those of plain, unpadded transformers, however the step is cut."""

import math

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from framework.data.batch import TokenBudget
from tests.support import oracle, tiny
from tests.support.runs import (
    ONE_STEP,
    ROWS,
    assert_step_matches,
    assistant,
    chats,
    first_step,
    logged,
    pairs,
    read_log,
    user,
    weights,
)

# A row at a time, a few, and all.
BUDGETS = (1, 200, 10_000)


def expected_step(kind, model, reference, rows):
    tokenizer = tiny.tokenizer()
    loss = (
        oracle.sft_loss(model, tokenizer, rows) if kind == "sft" else oracle.dpo_loss(model, reference, tokenizer, rows)
    )
    return loss.item(), oracle.gradients(loss, model)


@pytest.mark.slow_except("qwen3_5_text-dpo")
@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_at_every_budget(family, kind, saved, make, capsys):
    rows = ROWS[kind](6)
    expected = expected_step(kind, oracle.load(saved(family)), oracle.load(saved(family, 1)), rows)
    options = ONE_STEP | {"model.name_or_path": saved(family)}
    if kind == "dpo":
        options["ref_model.name_or_path"] = saved(family, 1)
    for budget in BUDGETS:
        trainer = make(kind, rows, options | {"train.dataloader.max_tokens": budget})
        assert_step_matches(trainer, expected)

    (start,) = read_log(trainer.work_dir, "start")
    falls_back = family in tiny.WITHOUT_TREE
    assert (start["packing"], start["head"]) == ("padded" if falls_back else "tree", "chunked")
    assert ("Falling back to padded batches" in capsys.readouterr().err) == falls_back


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "lfm2", "bloom"])
def test_activation_checkpointing_runs_layers_twice_and_changes_nothing(family, saved, make):
    rows = pairs(4)
    expected = expected_step("dpo", oracle.load(saved(family)), oracle.load(saved(family)), rows)
    calls = {}
    for recompute in (False, True):
        options = {"model.name_or_path": saved(family), "train.activation_checkpointing": recompute}
        trainer = make("dpo", rows, ONE_STEP | options)
        modules = trainer.engine.load().packed.named_modules()
        norm = next(module for name, module in modules if ".0." in name and "Norm" in type(module).__name__)
        seen = calls[recompute] = []
        norm.register_forward_pre_hook(lambda *_, seen=seen: seen.extend([1] * torch.is_grad_enabled()))
        assert_step_matches(trainer, expected)
    assert len(calls[True]) == 2 * len(calls[False]) > 0


@pytest.fixture
def adapter(saved):
    """An adapter that is not zero and has dropout."""
    config = LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    get_peft_model(oracle.load(saved()), config).save_pretrained("adapter")
    return "adapter"


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_dpo_from_an_adapter_takes_the_adapter_as_its_reference(adapter, recompute, saved, make):
    rows = pairs(4)
    model = PeftModel.from_pretrained(oracle.load(saved()), adapter, is_trainable=True).eval()
    expected = expected_step("dpo", model, model, rows)
    assert expected[0] == pytest.approx(math.log(2))
    options = {"model.name_or_path": adapter, "train.activation_checkpointing": recompute}
    trainer = make("dpo", rows, ONE_STEP | options)
    assert_step_matches(trainer, expected)

    before, after = weights(model), weights(trainer.model)
    assert {name for name in after if not after[name].equal(before[name])} == {n for n in after if "lora_" in n}


def test_dropout_is_off_in_dpo_and_on_in_sft(saved, make):
    noisy = {"model.name_or_path": saved(attention_dropout=0.1)}
    rows = pairs(4)
    assert_step_matches(make("dpo", rows, ONE_STEP | noisy), expected_step("dpo", *[oracle.load(saved())] * 2, rows))
    quiet_loss, noisy_loss = (first_step(make("sft", chats(4), ONE_STEP | extra))[0] for extra in ({}, noisy))
    assert 1e-4 < abs(noisy_loss / quiet_loss - 1) < 0.1


@pytest.mark.parametrize("budget", [1, 10_000])
def test_tokens_weigh_the_same_in_short_and_long_answers(budget, saved, make):
    rows = [{"messages": [user("q"), assistant("x" * length)]} for length in (1, 3, 20, 50)]
    trainer = make("sft", rows, ONE_STEP | {"train.dataloader.max_tokens": budget})
    batches = trainer.engine.load().packed.cut(trainer.data.train.examples, TokenBudget(budget))
    assert len(batches) == (4 if budget == 1 else 1)
    assert_step_matches(trainer, expected_step("sft", oracle.load(saved()), None, rows))


def test_repeated_rows_count_each_time(saved, make):
    rows = chats(2) + chats(1) * 2
    assert_step_matches(make("sft", rows, ONE_STEP), expected_step("sft", oracle.load(saved()), None, rows))


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_run_follows_a_plain_loop(kind, saved, make):
    """Two epochs with a smaller last batch, clipping, momentum and weight decay."""
    rows, settings = ROWS[kind](5), {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
    model, reference = oracle.load(saved()), oracle.load(saved())
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    losses, norms = [], []
    for batch in [rows[:2], rows[2:4], rows[4:]] * 2:
        losses.append(expected_step(kind, model, reference, batch)[0])
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
    assert max(norms) > 0.5

    options = {
        "train.max_epochs": 2,
        "train.dataloader": {"global_batch_size": 2, "shuffle": False},
        "train.optimizer": {"type": "SGD", **settings, "options": {"grad_clip": {"max_norm": 0.5}}},
        "train.lr_scheduler": {"type": "constant"},
    }
    trainer = make(kind, rows, options)
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx(losses, rel=1e-4)
    assert logged(trainer, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert logged(trainer, "step") == [1, 2, 3, 4, 5, 6]
    assert logged(trainer, "epoch") == [1, 1, 1, 2, 2, 2]
    oracle.assert_tensors_match(weights(trainer.model), weights(model))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_as_close_to_fp32_as_plain_autocast(precision, device, saved, make):
    rows, model = chats(4), oracle.load(saved())
    exact_loss, exact = expected_step("sft", model, None, rows)
    with torch.autocast("cpu", {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]):
        plain_loss = oracle.sft_loss(model, tiny.tokenizer(), rows)
    trainer = make("sft", rows, ONE_STEP | {"train.precision": precision, "device": device})
    loss, ours = first_step(trainer)

    def error(gradients):
        return sum((gradients[name].cpu() - exact[name]).square().sum() for name in exact).sqrt()

    plain_error = error(oracle.gradients(plain_loss, model))
    assert plain_error / 10 < error(ours) < 2 * plain_error
    assert loss == pytest.approx(exact_loss, rel=2**-8)
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}


@pytest.mark.slow_except("None-fp32-*")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("lora", [None, {"dropout": 0.1}])
def test_dpo_starts_at_ln_2(lora, precision, device, make):
    options = {"model.lora": lora, "train.precision": precision, "device": device, "train.dataloader.max_tokens": 200}
    loss, gradients = first_step(make("dpo", pairs(6), ONE_STEP | options))
    assert loss == pytest.approx(math.log(2), rel=1e-6)
    assert any(gradient.any() for gradient in gradients.values())


def test_an_fp16_overflow_repeats_the_step_at_a_smaller_scale(saved, make):
    rows = pairs(2)
    trainer = make("dpo", rows, ONE_STEP | {"train.precision": "fp16", "train.loss.beta": 50.0})
    _, gradients = first_step(trainer)
    assert trainer.engine.scaler.get_scale() < 2**16
    model = oracle.load(saved())
    expected = oracle.gradients(oracle.dpo_loss(model, model, tiny.tokenizer(), rows, beta=50.0), model)
    oracle.assert_tensors_match(gradients, expected, tolerance=2e-2)


@pytest.mark.cuda
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_on_cuda(family, saved, make):
    rows = chats(6)
    trainer = make("sft", rows, ONE_STEP | {"model.name_or_path": saved(family), "device": "cuda"})
    assert_step_matches(trainer, expected_step("sft", oracle.load(saved(family)), None, rows))
