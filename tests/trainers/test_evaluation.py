import math

import pytest
import torch

from framework.core import ConfigError
from tests.support import oracle, tiny
from tests.support.runs import chats, logged, pairs, read_log, write_jsonl

LOADERS = [{}, {"global_batch_size": 2, "max_tokens": 1}]


@pytest.mark.parametrize("loader", LOADERS)
def test_sft_metrics_weigh_by_token(loader, saved, make):
    held_out = chats(5, seed=1)
    options = {"evaluation": {"metrics": ["ppl", "loss-metric"], "dataloader": loader}}
    loss = oracle.sft_loss(oracle.load(saved()), tiny.tokenizer(), held_out).item()
    results = make("sft", chats(2), options, eval_dataset=held_out).evaluate()
    assert results == pytest.approx({"loss": loss, "avg_loss": loss, "ppl": math.exp(loss)}, rel=1e-5)


@pytest.mark.parametrize("loader", LOADERS)
@torch.no_grad()
def test_dpo_figures_are_means_over_pairs(loader, saved, make):
    held_out = pairs(7, seed=1)
    logps, before = (oracle.pair_logps(oracle.load(saved(seed=s)), tiny.tokenizer(), held_out) for s in (0, 1))
    chosen, rejected = (0.3 * (logps - before)).unbind(1)
    expected = {
        "loss": torch.log1p(torch.exp(rejected - chosen)),
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": (chosen > rejected).double(),
        "rewards/margins": chosen - rejected,
    }
    options = {"ref_model.name_or_path": saved(seed=1), "train.loss.beta": 0.3, "evaluation.dataloader": loader}
    results = make("dpo", pairs(2), options, eval_dataset=held_out).evaluate()
    assert results == pytest.approx({name: rows.mean().item() for name, rows in expected.items()}, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("period", "steps"), [({}, [3, 6, 9]), ({"interval": 2}, [6, 9]), ({"by_epoch": False, "interval": 4}, [4, 8, 9])]
)
def test_evaluation_is_periodic_and_leaves_training_as_it_was(period, steps, saved, make):
    options = {
        "model.name_or_path": saved(attention_dropout=0.1),
        "train.max_epochs": 3,
        "train.dataloader.global_batch_size": 2,
    }
    plain = make("sft", chats(6), options)
    watched = make("sft", chats(6), options | {"evaluation.period": period}, eval_dataset=chats(2, seed=1))
    plain.train()
    watched.train()
    assert logged(watched, "step", "eval") == steps
    assert logged(watched, "loss") == logged(plain, "loss")
    assert read_log(watched.work_dir, "eval")[-1]["loss"] == watched.evaluate()["loss"]


@pytest.mark.slow
def test_the_untrained_model_can_be_evaluated_as_step_0(saved, make):
    held_out = chats(2, seed=1)
    for epochs in (1, 2):
        options = {"evaluation.at_start": True, "train.max_epochs": epochs}
        trainer = make("sft", chats(2), options, eval_dataset=held_out, work_dir="run")
        trainer.train()
    assert logged(trainer, "step", "eval") == [0, 1, 2]
    untrained = oracle.sft_loss(oracle.load(saved()), tiny.tokenizer(), held_out).item()
    assert logged(trainer, "loss", "eval")[0] == pytest.approx(untrained, rel=1e-6)


def test_val_ratio_holds_rows_out_of_training(make):
    data = make("sft", chats(20), {"dataset.val_ratio": 0.25}).data
    train, val = ({example.row for example in part.examples} for part in data.sets)
    assert len(val) == 5
    assert train == set(range(1, 21)) - val


def test_named_sets_are_evaluated_apart(make):
    sets = {"near": chats(3, seed=1), "far": [{"text": "Something else entirely."}]}
    files = {name: write_jsonl(f"{name}.jsonl", rows) for name, rows in sets.items()}
    alone = {name: make("sft", chats(2), eval_dataset=rows).evaluate() for name, rows in sets.items()}
    expected = {f"{name}/{key}": value for name, results in alone.items() for key, value in results.items()}
    assert make("sft", chats(2), {"dataset.val": files}).evaluate() == expected
    assert make("sft", chats(2), eval_dataset=sets).evaluate() == expected
    with pytest.raises(ConfigError, match="cannot name a set"):
        make("sft", chats(2), eval_dataset={"../up": chats(1)})


def test_a_validation_set_need_not_have_the_renamed_columns(make):
    options = {"dataset.columns": {"prompt": "question"}}
    trainer = make("sft", [{"question": "Q", "completion": "A"}], options, eval_dataset=chats(2))
    assert [len(data.examples) for data in trainer.data.sets] == [1, 2]


def test_nothing_to_evaluate(make):
    with pytest.raises(ConfigError, match=r"dataset\.val: there is nothing to evaluate"):
        make("sft", chats(2)).evaluate()
