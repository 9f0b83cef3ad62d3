"""A run knows what it was made from, and resumes or overwrites only the same."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from framework import UserError
from framework.core.errors import DataError
from framework.data.readers import sources
from framework.hooks import Hook
from tests.support import oracle, sentences, tiny
from tests.support.runs import ROWS, KillBefore, Killed, chats, logged, pairs, read_log, weights, write_jsonl

RUN = {"train.work_dir": "run", "train.max_iters": 1}
LONGER = RUN | {"train.max_iters": 2}
LOSS = """
from framework import LOSSES
from framework.losses import LikelihoodLoss

@LOSSES.register_module(module_name="mine", force=True)
class Mine(LikelihoodLoss):
    def per_token(self, logps):
        return -FACTOR * logps
"""
BUILDER = """
from framework import TRAINERS
from framework.trainers import DpoTrainer

@TRAINERS.register_module(module_name="mine-trainer", force=True)
class Mine(DpoTrainer):
    def build_model(self):
        model = super().build_model()
        model.model.layers[0].self_attn.scaling *= FACTOR
        return model
"""


def plugin(text, factor):
    """Write the plug-in as an edit would leave it for a new process."""
    for name in [name for name in sys.modules if name.startswith("espalier_plugin_")]:
        del sys.modules[name]
    shutil.rmtree("__pycache__", ignore_errors=True)
    Path("mine.py").write_text(text.replace("FACTOR", factor))
    return {"plugins": "mine.py"}


@pytest.mark.slow
def test_an_edited_loss_is_named_and_can_be_meant(make, capsys):
    loss = {"train.loss.type": "mine"}
    make("sft", chats(2), RUN | loss | plugin(LOSS, "1")).train()
    with pytest.raises(UserError, match=r"""code: Mine.per_token has been edited\n.*resume_despite='\["code"\]'"""):
        make("sft", chats(2), LONGER | loss | plugin(LOSS, "2.0")).train()
    make("sft", chats(2), LONGER | loss | {"train.resume_despite": "code"}).train()
    assert "going on despite these changes" in capsys.readouterr().err
    make("sft", chats(2), LONGER | loss | {"train.max_iters": 3}).train()
    assert [line["step"] for line in read_log("run")] == [1, 2, 3]
    with pytest.raises(UserError, match=r"train\.seed: was 42, now 1\nChange these back .* anew with --overwrite"):
        make("sft", chats(2), LONGER | loss | {"train.seed": 1, "train.resume_despite": "code"}).train()


@pytest.mark.slow
def test_an_edited_build_model_gets_its_own_reference_scores(make):
    scored = []
    for factor in ("1", "3.0", "3.0"):
        (trainer := make("mine", pairs(3), plugin(BUILDER, factor))).train()
        assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
        scored += logged(trainer, "scored", "reference")
        assert Path(trainer.work_dir, "output").exists()
    assert scored == [3, 3, 0]


@pytest.mark.slow
def test_a_model_that_was_changed_in_memory_shares_no_reference_scores(make, saved):
    (changed := oracle.load(saved())).model.norm.variance_epsilon = 0.5
    for model in (changed, None):
        trainer = make(
            "dpo", pairs(3), LONGER | {"train.work_dir": f"run-{model is None}"}, model=model, callbacks=KillBefore(2)
        )
        with pytest.raises(Killed):
            trainer.train()
        assert logged(trainer, "loss") == pytest.approx([math.log(2)], abs=1e-5)


@pytest.mark.slow
def test_an_edited_model_config_is_named(make):
    options = {"model.name_or_path": tiny.save("model")}
    make("sft", chats(2), RUN | options).train()
    tiny.save("model", rms_norm_eps=0.1)
    with pytest.raises(UserError, match=r"model\.config\.rms_norm_eps: was 1e-06, now 0\.1"):
        make("sft", chats(2), LONGER | options).train()
    make("sft", chats(2), LONGER | options | {"train.resume_despite": ["model.config"]}).train()
    assert oracle.load("run/output").config.rms_norm_eps == 0.1


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"32": 1, "16": 1}, {"32": 1}, {"32": 1, "8": 1, "4": 1}])
def test_other_matryoshka_sizes_are_named(sizes, embedding):
    embedding(sentences.triples(4), RUN | {"train.loss.mrl_dims": {"32": 1, "8": 1}}).train()
    with pytest.raises(UserError, match=r"train\.loss\.mrl_dims: was"):
        embedding(sentences.triples(4), LONGER | {"train.loss.mrl_dims": sizes}).train()


@pytest.mark.slow
def test_a_passed_optimizer_and_schedule_are_part_of_the_recipe_and_of_the_card(make, saved):
    def run(options, lr=0.03, gamma=0.5):
        optimizer = torch.optim.SGD((model := oracle.load(saved())).parameters(), lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
        make("sft", chats(2), options, model=model, optimizers=(optimizer, scheduler)).train()

    run(RUN)
    with pytest.raises(UserError, match=r"optimizers\.optimizer\.group 0\.lr: was 0\.03, now 0\.1"):
        run(LONGER, lr=0.1)
    with pytest.raises(UserError, match=r"optimizers\.scheduler\.gamma: was 0\.5, now 0\.9"):
        run(LONGER, gamma=0.9)
    run(LONGER)
    assert "| Optimizer | `SGD` |\n| Learning rate | `0.03` |" in Path("run/output/README.md").read_text()


@pytest.mark.slow
def test_every_option_of_a_passed_adapter_is_part_of_the_recipe(make, saved):
    def run(options, **lora):
        torch.manual_seed(0)
        model = get_peft_model(oracle.load(saved()), LoraConfig(target_modules=["q_proj", "v_proj"], **lora))
        make("sft", chats(2), options, model=model).train()

    run(RUN)
    with pytest.raises(UserError, match=r"peft_config\.use_rslora: was false, now true"):
        run(LONGER, use_rslora=True)
    run(LONGER)


@pytest.mark.slow
def test_outputs_without_a_checkpoint_are_not_overwritten_by_another_recipe(make, saved):
    make("sft", chats(2), RUN).train()
    shutil.rmtree("run/checkpoints")
    exported = Path("run/output/model.safetensors").read_bytes()
    for rows, options in ((chats(3), {}), (chats(2), {"model.name_or_path": saved(seed=1)})):
        with pytest.raises(UserError, match="holds the model of a run with another recipe"):
            make("sft", rows, RUN | options).train()
    Path("run/identity.json").unlink()  # Release 0.1.0 wrote none.
    with pytest.raises(UserError, match=r"train\.optimizer\.lr: was"):
        make("sft", chats(2), RUN | {"train.optimizer.lr": 0.1}).train()
    assert Path("run/output/model.safetensors").read_bytes() == exported
    make("sft", chats(2), RUN).train()


@pytest.mark.slow
def test_other_validation_rows_start_the_best_score_anew(make):
    options = RUN | {"train.checkpoint.best.metric_key": "loss", "train.optimizer.lr": 1e-2}
    options["train.hooks"] = [{"type": "EarlyStopHook", "metric_key": "loss", "patience": 1}]
    options["train.lr_scheduler.type"] = "constant"
    make("sft", chats(2), options | {"train.max_iters": 3}, eval_dataset=chats(2)).train()
    make("sft", chats(2), options | {"train.max_iters": 5}, eval_dataset=[{"text": "QZXJ%$#@!~"}]).train()
    best = {line["step"]: line["value"] for line in read_log("run", "best")}
    assert best[4] > best[3]
    assert read_log("run")[-1]["step"] == 5


def test_a_data_file_that_is_edited_while_it_is_read_is_refused_and_not_cached(make, monkeypatch):
    read_file = sources.read_file

    def edited_meanwhile(*arguments):
        yield from read_file(*arguments)
        write_jsonl("rows.jsonl", chats(4, seed=1))

    options = {"dataset.train": write_jsonl("rows.jsonl", chats(3))}
    monkeypatch.setattr(sources, "read_file", edited_meanwhile)
    with pytest.raises(DataError, match=r"rows\.jsonl: it changed while it was being read"):
        make("sft", None, options)
    assert [path.suffix for path in Path("cache/tokens").iterdir()] in ([], [".lock"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_two_splits_of_one_hub_data_set(kind, make, hubs):
    Path("hub").mkdir()
    write_jsonl("hub/train.jsonl", ROWS[kind](4))
    write_jsonl("hub/test.jsonl", ROWS[kind](4, seed=1))
    hubs.publish("huggingface", "team/rows", "hub", kind="dataset")
    options = {"dataset": {"train": "team/rows", "val": {"name_or_path": "team/rows", "split": "test"}}}
    (trainer := make(kind, None, options)).train()
    assert logged(trainer, "loss", "baseline") == pytest.approx([math.log(2) if kind == "dpo" else 0.5], abs=1e-5)


def test_each_trainer_keeps_its_own_schedule_and_template(make):
    def trainer(factor, template):
        schedule = {"train.lr_scheduler": {"type": "LambdaLR", "lr_lambda": lambda step: factor}}
        options = schedule | {"train.optimizer.lr": 1.0, "preprocessor.chat_template": template}
        return make("sft", chats(2), options, tokenizer=tokenizer)

    tokenizer = tiny.tokenizer()
    first, _ = trainer(0.001, f"One {tiny.CHATML}"), trainer(0.002, f"Two {tiny.CHATML}")
    first.train()
    assert logged(first, "lr") == [0.001]
    assert Path(first.work_dir, "output/chat_template.jinja").read_text().startswith("One ")
    assert tokenizer.chat_template == tiny.CHATML


@pytest.mark.slow_except("after_train_iter")
@pytest.mark.parametrize("stage", ["before_train_epoch", "before_train_iter", "after_train_iter", "after_train_epoch"])
def test_a_stopped_run_logs_evaluates_and_saves_its_last_step(stage, make):
    class Stopper(Hook):
        PRIORITY = "LOWEST"

    setattr(Stopper, stage, lambda self, trainer: trainer.stop() if trainer.step == 2 else None)
    rarely = {"by_epoch": False, "interval": 9, "optional": True}
    options = {"train.max_epochs": 3, "train.dataloader.global_batch_size": 1, "train.logging.interval": 9}
    options |= {"evaluation.period": rarely, "train.checkpoint": {"period": rarely, "best": {"metric_key": "loss"}}}
    (trainer := make("sft", chats(2), options, eval_dataset=chats(1), callbacks=Stopper())).train()
    assert [logged(trainer, "step", mode) for mode in ("train", "eval", "best")] == [[2], [2], [2]]
    (checkpoint,) = Path(trainer.work_dir, "checkpoints").iterdir()
    state = json.loads((checkpoint / "state.json").read_text())
    assert (state["step"], state["log_size"]) == (2, trainer.log.size)
    oracle.assert_tensors_match(weights(oracle.load(f"{trainer.work_dir}/output")), weights(trainer.model))
