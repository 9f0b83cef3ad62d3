"""Online RL against TRL, which is given the same completions, and its promises about layouts and resuming."""

from pathlib import Path
from statistics import fmean

import datasets
import pytest
import torch
import trl

from framework import REWARDS
from framework.config.checkpointing import NEVER
from framework.core import ConfigError
from tests.support import online, oracle, tiny
from tests.support.runs import KillBefore, Killed, first_step, logged, read_log, weights, without_timings

BASE = {"train.rewards": online.REWARD, "train.rollout": online.ROLLOUT, "train.dataloader.global_batch_size": 3}
SGD = {"type": "SGD", "lr": 0.3, "options": {"grad_clip": None}}


def spread(completion_ids, solution, **columns):
    """It is constant for the first prompt, and has no opinion on some completions."""
    scores = [None if ids[0] % 5 == 0 else ids[0] % 7 / 3 for ids in completion_ids]
    return [0.1 if one == "0" else score for one, score in zip(solution, scores, strict=True)]


@pytest.fixture(scope="module")
def stopping_model(tmp_path_factory):
    """A third of its completions end before their limit."""
    model, folder = tiny.model("phi", eos_token_id=4), tmp_path_factory.mktemp("stopping")
    model.lm_head.bias.data[4] += 3.5
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def trl_run(folder, lines, loss, reference):
    is_rloo, options = loss["type"] == "rloo", {key: value for key, value in loss.items() if key != "type"}

    class Replaying(trl.RLOOTrainer if is_rloo else trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *others):
            assert prompt_ids == [line["prompt_ids"] for line in lines]
            ids = [line["completion_ids"] for line in lines]
            return ids if is_rloo else (ids, None, None)

    arguments = (trl.RLOOConfig if is_rloo else trl.GRPOConfig)(
        **options,
        **({} if is_rloo else {"loss_type": loss["type"]}),
        output_dir="trl",
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=6,
        temperature=0.8,
        shuffle_dataset=False,
        max_steps=loss.get("num_iterations", 1),
        optim="sgd",
        learning_rate=SGD["lr"],
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    trainer = Replaying(folder, spread, arguments, datasets.Dataset.from_list(online.prompts(3)))
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(oracle.load(reference).state_dict())
    trainer.train()
    return trainer.model, [line for line in trainer.state.log_history if "loss" in line]


LOSSES = [
    *({"type": name} for name in ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "rloo")),
    *({"type": name, "num_iterations": 3, "beta": 0.3} for name in ("dapo", "grpo", "dr_grpo", "sapo", "rloo")),
    {"type": "cispo", "num_iterations": 3, "epsilon_high": 1.1},
    {
        "type": "dapo",
        "num_iterations": 3,
        "epsilon": 0.05,
        "epsilon_high": 0.1,
        "delta": 1.15,
        "scale_rewards": "batch",
    },
    {
        "type": "grpo",
        "num_iterations": 3,
        "importance_sampling_level": "sequence",
        "scale_rewards": "none",
        "beta": 0.1,
    },
    {"type": "dapo", "mask_truncated_completions": True, "beta": 0.2, "use_bias_correction_kl": False},
    {"type": "grpo", "mask_truncated_completions": True},
    {"type": "rloo", "mask_truncated_completions": True, "normalize_advantages": True, "reward_clip_range": [0.2, 1.5]},
]


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("number", range(len(LOSSES)))
def test_each_loss_is_trls_in_value_and_update(number, make, stopping_model, saved):
    loss, reference = LOSSES[number], saved("phi", 1)
    REWARDS.register_module(module_cls=spread)
    options = BASE | {"model.name_or_path": stopping_model, "train.rewards": "spread", "train.loss": loss}
    options |= {"train.optimizer": SGD, "train.lr_scheduler.type": "constant", "train.rollout.temperature": 0.8}
    options |= {"train.dataloader.shuffle": False, "train.dataloader.max_tokens": 30 if number % 2 else 1024}
    if loss.get("beta") or loss["type"] == "rloo":
        options["ref_model"] = reference
    (trainer := make("grpo", online.prompts(3), options)).train()
    lines = online.rollouts(trainer.work_dir)
    assert {line["truncated"] for line in lines} == {True, False}
    assert None in [line["reward"] for line in lines]

    model, history = trl_run(stopping_model, lines, loss, reference)
    start = weights(oracle.load(stopping_model))
    updates = ({name: new - start[name] for name, new in weights(one).items()} for one in (trainer.model, model))
    oracle.assert_tensors_match(*updates)
    (ours,) = read_log(trainer.work_dir)
    for name in ("loss", "grad_norm", *(["kl"] if "kl" in ours else [])):
        assert ours[name] == pytest.approx(fmean(line[name] for line in history if name in line), rel=2e-4, abs=1e-6), (
            name
        )
    assert ours["reward"] == pytest.approx(history[0]["reward"], rel=1e-5)
    if not loss.get("mask_truncated_completions"):
        assert ours["entropy"] == pytest.approx(history[0]["entropy"], rel=1e-4)


@pytest.mark.slow_except("gemma2-*")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text", "bloom"])
def test_the_gradient_is_the_formulas_on_the_sampled_tokens(family, device, make, saved):
    options = {"model.name_or_path": saved(family), "train.rollout.temperature": 0.7, "train.optimizer": SGD}
    _, gradients = first_step(trainer := make("grpo", online.prompts(3), BASE | options | {"device": device}))
    model, lines = oracle.load(saved(family)), online.rollouts(trainer.work_dir)
    terms = [
        -one["advantage"] * online.token_logps(model, one["prompt_ids"], one["completion_ids"], 0.7) for one in lines
    ]
    expected = oracle.gradients(torch.cat(terms).mean(), model)
    oracle.assert_tensors_match({name: gradient.cpu() for name, gradient in gradients.items()}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_killed_run_resumes_bit_for_bit(lora, make):
    options = BASE | {"model.lora": lora, "train.loss.beta": 0.1, "train.optimizer.lr": 1e-2, "train.max_iters": 4}
    (whole := make("grpo", online.prompts(6), options)).train()
    options["train.work_dir"] = "killed"
    with pytest.raises(Killed):
        make("grpo", online.prompts(6), options, callbacks=KillBefore(4)).train()
    (resumed := make("grpo", online.prompts(6), options)).train()
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    assert [*map(without_timings, read_log("killed"))] == [*map(without_timings, read_log(whole.work_dir))]
    assert online.rollouts("killed", 4) == online.rollouts(whole.work_dir, 4)
    assert logged(whole, "kl")[0] < 1e-9 < 1e-5 < logged(whole, "kl")[-1]
    assert (whole.objective.live_reference.resident_bytes(whole.engine.setup) == 0) == (lora is not None)


@pytest.mark.slow
def test_an_adapter_that_is_trained_further_is_its_own_reference(make):
    options = BASE | {"model.lora": {"r": 2}, "train.optimizer.lr": 0.1, "train.export.merge_lora": False}
    (first := make("grpo", online.prompts(3), options)).train()
    further = BASE | {"model.name_or_path": str(first.folder.output), "train.loss.beta": 0.1}
    (second := make("grpo", online.prompts(3), further)).train()
    assert logged(second, "kl")[0] < 1e-9


def test_a_rows_samples_do_not_depend_on_its_batch(make):
    samples = []
    for size, max_tokens in ((1, 1), (4, 4096)):
        loader = {"global_batch_size": size, "max_tokens": max_tokens, "shuffle": False}
        (trainer := make("grpo", online.prompts(4), BASE | {"train.dataloader": loader, "train.max_iters": 1})).train()
        samples.append([line["completion_ids"] for line in online.rollouts(trainer.work_dir) if line["row"] == 1])
    assert samples[0] == samples[1]
    assert len(set(map(tuple, samples[0]))) == 4


def test_groups_without_signal_take_no_pass_and_are_warned_of(make, capsys):
    options = BASE | {"train.rewards": {"type": "regex", "pattern": "never this"}, "train.max_iters": 10}
    trainer = make("grpo", online.prompts(6), options | {"train.rollout.patience": None})
    start = weights(trainer.model)
    trainer.train()
    assert trainer.engine.latest_rows == []
    assert logged(trainer, "grad_norm") == [0] * 10
    torch.testing.assert_close(weights(trainer.model), start, rtol=0, atol=0)
    assert "for 10 steps, the completions of each prompt have all had the same reward" in capsys.readouterr().err


@pytest.mark.slow
def test_validation_rewards_rise_and_reach_the_report(make, espalier):
    options = BASE | {"train.optimizer.lr": 2e-2, "train.max_iters": 12, "evaluation.period.interval": NEVER}
    options |= {"train.rewards": {"type": "regex", "pattern": "^[a-z]"}, "train.rollout.num_generations": 16}
    options |= {"train.rollout.max_new_tokens": 2, "train.rollout.num_generations_eval": 8}
    options |= {"train.checkpoint": {"period": {"interval": NEVER}, "best": {"metric_key": "reward"}}}
    rows = [{"prompt": f"<b>{number}</b>"} for number in range(9)]
    (trainer := make("grpo", rows[:6], options, eval_dataset=rows[6:])).train()
    assert logged(trainer, "reward", "baseline")[0] < 0.4 < 0.8 < logged(trainer, "rewards/regex", "eval")[-1]
    assert espalier("report", trainer.work_dir)[0] == 0
    page = Path(trainer.work_dir, "report.html").read_text()
    assert "Best completions" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("grpo", {}, "train.rewards: missing"),
        ("grpo", {"train.rewards": "maths"}, "Did you mean 'math'"),
        ("grpo", {"train.rewards": ["math", "math"]}, "Give one of them a 'name'"),
        ("grpo", {"train.rewards": {"type": "regex", "pattern": "("}}, "not a regular expression"),
        ("grpo", {**BASE, "train.rollout.num_generations": 1}, "train.rollout.num_generations"),
        ("grpo", {**BASE, "train.rollout.engine": {"type": "vllm", "retries": 1}}, "Add the server's `url`"),
        ("grpo", {**BASE, "train.rollout.tools": ["absent"]}, "'absent' is not in TOOLS"),
        ("grpo", {**BASE, "train.loss": {"type": "rloo", "scale_rewards": "none"}}, "means nothing for rloo"),
        ("grpo", {**BASE, "ref_model": "acme/other", "train.loss": "sigmoid"}, "no PolicyLoss"),
        ("sft", {"train.rewards": "math"}, "sft-trainer does not use it"),
    ],
)
def test_a_mistake_is_named_before_weights_load(kind, options, message, make, no_weights, hubs):
    with pytest.raises(ConfigError, match=message):
        make(kind, online.prompts(3), options)
