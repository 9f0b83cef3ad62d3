"""fp16 loses no step to an overflow, and holds what a model's range allows."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

from framework import pipeline
from framework.core.errors import TrainingError
from framework.hooks import Hook
from tests.support import sentences, tiny
from tests.support.runs import KillBefore, Killed, chats, logged, pairs

FP16 = {"train.precision": "fp16", "train.max_iters": 3, "train.dataloader.global_batch_size": 4}
ROWS = chats(12)


class Scale(Hook):
    """Sets the loss scale before the first step, and lists it after each."""

    def __init__(self, first):
        self.first = first
        self.seen = []

    def before_train_iter(self, trainer):
        if trainer.step == 0:
            trainer.engine.scaler.load_state_dict(trainer.engine.scaler.state_dict() | {"scale": self.first})

    def after_train_iter(self, trainer):
        self.seen.append(trainer.engine.scaler.get_scale())


def exported(trainer):
    return load_file(f"{trainer.work_dir}/output/model.safetensors")


@pytest.mark.slow
def test_a_step_that_overflows_is_taken_again_with_the_same_dropout(make, saved):
    options = FP16 | {"model.name_or_path": saved("gpt2", resid_pdrop=0.3)}
    overflowing = Scale(2.0**30)
    first = make("sft", ROWS, options, callbacks=overflowing)
    first.train()
    assert overflowing.seen[0] < 2.0**25
    second = make("sft", ROWS, options, callbacks=Scale(overflowing.seen[0]))
    second.train()
    assert logged(first, "loss") == logged(second, "loss")
    assert logged(first, "step") == [1, 2, 3]


@pytest.mark.slow
def test_a_resumed_run_has_the_same_scale_and_bits(make):
    options = FP16 | {"train.checkpoint.period": {"by_epoch": False, "interval": 1}}
    scales = [Scale(2.0**30) for _ in range(3)]
    whole = make("sft", ROWS, options, callbacks=scales[0])
    whole.train()
    options["train.work_dir"] = "broken"
    with contextlib.suppress(Killed):
        make("sft", ROWS, options, callbacks=[scales[1], KillBefore(2)]).train()
    resumed = make("sft", ROWS, options, callbacks=scales[2])
    resumed.train()
    assert scales[1].seen + scales[2].seen == scales[0].seen
    torch.testing.assert_close(exported(resumed), exported(whole), rtol=0, atol=0)


def save_changed(family, pattern, factor):
    model = tiny.model(family)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if pattern in name:
                weight.mul_(factor)
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    return {"model.name_or_path": "model"}


@pytest.mark.slow
def test_gemma_trains_although_its_residual_stream_exceeds_the_range(make):
    options = save_changed("gemma3_text", "post_feedforward_layernorm", 1e6)
    half = make("sft", ROWS, FP16 | options)
    half.train()
    exact = make("sft", ROWS, FP16 | options | {"train.precision": "fp32"})
    exact.train()
    assert logged(half, "loss") == pytest.approx(logged(exact, "loss"), rel=4e-3)


@pytest.mark.slow
def test_a_model_whose_products_overflow_stops_with_advice_that_works(make):
    options = FP16 | save_changed("llama", "down_proj", 5e4) | {"train.work_dir": "run"}
    with pytest.raises(TrainingError, match=r"train\.precision=fp32 train\.resume_despite=train\.precision"):
        make("sft", ROWS, options).train()
    advised = make("sft", ROWS, options | {"train.precision": "fp32", "train.resume_despite": "train.precision"})
    advised.train()
    assert logged(advised, "step") == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "given", "options"),
    [
        ("text-generation", "the plan", {"max_new_tokens": 3}),
        ("text-generation", "the plan", {"max_new_tokens": 3, "temperature": 0.7}),
        ("text-generation", "the plan", {"max_new_tokens": 3, "repetition_penalty": 1.2}),
        ("sentence-embedding", {"source_sentence": ["the plan"]}, {}),
    ],
)
def test_a_pipeline_that_overflows_gives_an_error_and_no_answer(task, given, options):
    save_changed("llama", "down_proj", 5e4)
    with pytest.raises(TrainingError, match="exceed the range of fp16"):
        pipeline(task, model="model", device="cpu", precision="fp16")(given, **options)
    assert pipeline(task, model="model", device="cpu", precision="fp32")(given, **options)


@pytest.mark.slow
def test_a_streamed_answer_that_overflows_is_an_error(espalier):
    save_changed("llama", "down_proj", 5e4)
    status, answer, errors = espalier("infer", "model", "--prompt", "the", "--device", "cpu", "--precision", "fp16")
    assert (status, answer.strip()) == (1, "")
    assert "--precision fp32" in errors


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rows"), [("sft", ROWS), ("reward", pairs(4)), ("embedding", sentences.triples(4))])
def test_an_evaluation_that_overflows_gives_an_error_and_no_metrics(make, kind, rows):
    trainer = make(kind, rows, FP16 | save_changed("llama", "down_proj", 5e4), eval_dataset=rows)
    with pytest.raises(TrainingError, match="in evaluation, the model's outputs exceed the range of fp16"):
        trainer.evaluate()
