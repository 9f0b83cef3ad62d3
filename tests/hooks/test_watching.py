"""TensorBoard's curves, and the summary at the end."""

import shlex
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework.hooks import Hook
from tests.support import oracle, tiny
from tests.support.runs import KillBefore, Killed, chats, logged, read_log


def curve(trainer, name):
    events = EventAccumulator(str(trainer.folder.path / "tensorboard")).Reload().Scalars(name)
    return [event.step for event in events], pytest.approx([event.value for event in events], rel=1e-6)


@pytest.mark.slow
def test_the_curves_are_the_log_also_after_a_kill(make):
    options = {
        "train.work_dir": "run",
        "train.dataloader.global_batch_size": 1,
        "train.checkpoint.period": {"by_epoch": False, "interval": 3},
    }
    for step in (3, 6):  # Before the first checkpoint, and after it.
        with pytest.raises(Killed):
            make("sft", chats(7), options, eval_dataset=chats(2), callbacks=KillBefore(step)).train()
    trainer = make("sft", chats(7), options, eval_dataset=chats(2))
    trainer.train()
    assert curve(trainer, "train/loss") == ([1, 2, 3, 4, 5, 6, 7], logged(trainer, "loss"))
    assert curve(trainer, "eval/ppl") == ([0, 7], logged(trainer, "ppl", "baseline") + logged(trainer, "ppl", "eval"))


@pytest.mark.slow
def test_curves_can_be_turned_off_and_never_end_a_run(make, capsys):
    off, blocked = make("sft", chats(2), {"train.logging.tensorboard": False}), make("sft", chats(2))
    blocked.folder.path.mkdir()
    (blocked.folder.path / "tensorboard").write_text("a file")
    off.train()
    blocked.train()
    assert not (off.folder.path / "tensorboard").exists()
    assert blocked.folder.output.is_dir()
    assert "cannot write TensorBoard's files" in capsys.readouterr().err


@pytest.mark.slow
def test_the_summary_has_before_after_and_commands_that_run(make, saved, espalier, capsys):
    seen = []

    class Watch(Hook):
        def before_val(self, trainer):
            seen.append(trainer.step)

    trainer = make(
        "sft",
        chats(4),
        {"train.work_dir": "my run;", "train.optimizer.lr": 0.01},
        eval_dataset=chats(3, 1),
        callbacks=[Watch()],
    )
    trainer.train()
    lines = capsys.readouterr().err.splitlines()
    losses = [
        oracle.sft_loss(oracle.load(folder), tiny.tokenizer(), chats(3, 1)).item()
        for folder in (saved(), trainer.folder.output)
    ]
    shown = next(line.split()[1:] for line in lines if line.startswith("  loss "))
    assert list(map(float, shown)) == pytest.approx(losses, abs=1e-4)
    assert seen == [line["step"] for line in read_log(trainer.work_dir, "eval")] == [1]
    infer, report = (shlex.split(line)[1:] for line in lines[-2:])
    assert espalier(*infer, "--prompt", "a", "max_new_tokens=1")[0] == espalier(*report, "--samples", 0)[0] == 0
    assert Path("my run;/report.html").exists()
