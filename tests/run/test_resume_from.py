"""A new work folder goes on from another run's checkpoint, and the advice of each refusal works."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framework import TRAINERS
from framework.core import ConfigError, TrainingError, UserError
from framework.objectives import SftObjective
from framework.trainers import SftTrainer
from tests.support import tiny
from tests.support.runs import KillBefore, Killed, chats, logged
from tests.support.short_runs import SHORT, advised_overrides, last_weights, saved_steps

pytestmark = pytest.mark.slow
EVERY_STEP = SHORT | {"train.checkpoint.period": {"by_epoch": False, "interval": 1, "max_checkpoint_num": None}}
ROWS = chats(8)


def trained_questions(trainer):
    """Train, and return the number with which the last question of each trained row begins."""
    numbers = []
    step = trainer.train_step

    def noting(model, inputs):
        texts = (trainer.tokenizer.decode(row.sequences[-1].input_ids) for row in inputs)
        numbers.extend(int(text.rpartition("user\n")[2].split()[0]) for text in texts)
        return step(model, inputs)

    trainer.train_step = noting
    trainer.train()
    return numbers


@pytest.fixture
def first(make, tmp_path_factory, _runs={}):  # noqa: B006
    """The folder of a finished run of four steps, and its rows in the order in which it took them."""
    if not _runs:
        folder = tmp_path_factory.mktemp("first")
        _runs.update(folder=folder, order=trained_questions(make("sft", ROWS, EVERY_STEP, work_dir=folder)))
    return _runs["folder"], _runs["order"]


@pytest.fixture
def going_on(make, first):
    def trainer(options=None, rows=ROWS, **arguments):
        origin = {"train.resume_from": str(first[0] / "checkpoints/step-00000002")}
        return make("sft", rows, EVERY_STEP | origin | (options or {}), work_dir="run", **arguments)

    return trainer


def test_the_same_config_gives_the_same_bits(going_on, first):
    (trainer := going_on()).train()
    assert logged(trainer, "step") == [3, 4]
    assert last_weights("run") == last_weights(first[0])


def test_a_refusals_advice_applies_a_changed_rate_to_the_saved_moments(make, first):
    shutil.copytree(first[0], "run", ignore=shutil.ignore_patterns("step-00000003", "step-00000004"))
    options = EVERY_STEP | {"train.optimizer.lr": 1e-3, "train.work_dir": "run"}
    with pytest.raises(UserError, match=r"train\.optimizer\.lr: was 0\.01, now 0\.001") as refusal:
        make("sft", ROWS, options).train()
    make("sft", ROWS, options | advised_overrides(refusal.value)).train()
    before, theirs, ours = (
        load_file(Path(folder, f"checkpoints/step-0000000{step}/model.safetensors"))
        for folder, step in ((first[0], 2), (first[0], 3), ("run-2", 3))
    )
    for name in before:
        torch.testing.assert_close(10 * (ours[name] - before[name]), theirs[name] - before[name], rtol=0, atol=2e-6)


@pytest.mark.parametrize("change", ["batch", "seed", "removed", "added", "edited", "replaced"])
def test_the_rest_of_the_epoch_has_each_other_row_once(change, going_on, first):
    order = first[1]
    rows = list(ROWS)
    rest = order[4:]
    if change == "removed":
        del rows[order[0]]
    elif change == "added":
        rows.insert(0, chats(9)[8])
        rest = [*rest, 8]
    elif change == "edited":
        rows[order[0]] = chats(8, seed=1)[order[0]]
        rest = [*rest, order[0]]
    elif change == "replaced":
        rows = chats(8, seed=1)
        rest = order
    options = {"batch": {"train.dataloader.global_batch_size": 3}, "seed": {"train.seed": 1}}.get(change)
    assert Counter(trained_questions(going_on(options, rows))) == Counter(rest)


def test_it_resumes_by_itself_without_the_other_run(going_on, first):
    options = {"train.dataloader.global_batch_size": 3, "train.max_epochs": 2}
    with pytest.raises(Killed):
        going_on(options | {"train.optimizer": {"type": "SGD", "lr": 0.1}}, callbacks=KillBefore(4)).train()
    options |= {"train.optimizer": {"type": "SGD", "lr": 0.1}}
    with pytest.raises(ConfigError, match="'run' holds one already"):
        going_on(options | {"train.resume_from": str(first[0])}).train()
    numbers = trained_questions(going_on(options | {"train.resume_from": None}))
    assert (numbers[0], sorted(numbers[1:])) == (first[1][-1], list(range(8)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.lora": {}}, r"belong to another model:\n  - model\.lora"),
        ({"train.max_iters": 2}, "train.resume_from is at step 2"),
        ({"train.resume_from": "nothing"}, "train.resume_from: nothing is not a whole checkpoint"),
        ({"train.resume_from": "run/checkpoints/step-00000001"}, "Set another train.work_dir"),
    ],
)
@pytest.mark.usefixtures("first", "no_weights")
def test_what_cannot_go_on_is_refused_before_weights_load(options, message, going_on):
    with pytest.raises(UserError, match=message):
        going_on(options).train()


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_nan_names_its_row_and_the_run_goes_on_without_it(fault, make):
    class Poisoned(SftObjective):
        def loss(self, output, batch, step):
            share = super().loss(output, batch, step)
            if any("poison" in self.data.tokenizer.decode(one.input_ids) for one in batch.sequences):
                zero = 0 * share.loss
                return type(share)(share.loss + (zero / 0 if fault == "loss" else zero.sqrt()))
            return share

    TRAINERS.register_module(
        module_name="poisoned-trainer", module_cls=type("P", (SftTrainer,), {"objective_class": Poisoned})
    )
    options = SHORT | {"train.dataloader.shuffle": False, "train.work_dir": "run"}
    rows = [*ROWS[:5], {"prompt": "5 poison", "completion": "no"}, *ROWS[6:]]
    with pytest.raises(TrainingError, match=r"step 3 gave .*are not:\n  - [^\n]*row 6\nTo go on") as failure:
        make("poisoned", rows, options).train()
    assert saved_steps("run") == [2]
    del rows[5]
    assert trained_questions(make("poisoned", rows, options | advised_overrides(failure.value))) == [4, 6, 7]


def test_rows_that_were_held_out_stay_so(make, first):
    def held_out(trainer):
        return set(trainer.data.val[""].examples.column("content").tolist())

    options = SHORT | {"dataset.val_ratio": 0.25, "train.max_iters": 1}
    (earlier := make("sft", ROWS, options, work_dir="earlier")).train()
    options |= {"train.seed": 1, "train.max_iters": 2}
    rows = [row for number, row in enumerate(ROWS, 1) if number != earlier.data.train.examples[0].row]
    assert held_out(make("sft", rows, options)) != held_out(earlier)
    (later := make("sft", rows, options | {"train.resume_from": "earlier"}, work_dir="later")).train()
    assert held_out(later) == held_out(make("sft", rows, options, work_dir="later")) == held_out(earlier)
    with pytest.raises(ConfigError, match=r"dataset\.val_ratio: it could draw rows that .* was trained on"):
        make("sft", ROWS, options | {"train.resume_from": str(first[0]), "train.max_iters": 9}).train()

    options |= {"train.resume_from": "earlier"}
    trained = [ROWS[example.row - 1] for example in earlier.data.train.examples]
    for other_rows, change in [(trained, {}), (ROWS, {"preprocessor.chat_template": "Chat: " + tiny.CHATML})]:
        with pytest.raises(ConfigError, match="it could draw rows"):
            make("sft", other_rows, options | change).train()
