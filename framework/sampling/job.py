"""The course of `espalier sample`: the checks, a loop over batches of rows, and the summary."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from framework.checkpoint import Checkpoint
from framework.config import Config
from framework.config.recipe import differences
from framework.core import say, warn
from framework.core.partial_output import PartialOutput, json_line
from framework.core.progress import ProgressBar
from framework.core.runtime import distributed
from framework.core.runtime.device import seed_everything
from framework.data import Example, Rows
from framework.run.choice import Which
from framework.run.progress import states_of
from framework.sampling.answering import REMARKS, Answerer
from framework.sampling.attempt import Attempt
from framework.sampling.chosen_model import choose_model
from framework.sampling.chosen_rows import ChosenRows
from framework.sampling.lines import Form, LineMaker
from framework.sampling.passing import PassRule
from framework.sampling.preparing import build_quiet_trainer, require_no_input
from framework.sampling.tally import Tally, count
from framework.sampling.training_rows import LeftOut, Line
from framework.trainers import EpochBasedTrainer

_REASONS = {
    "not_scored": "have no completion that was judged",
    "truncated": "have only truncated completions",
    "none_passed": "have no finished completion that passed",
    "no_worse_answer": "have no finished completion with a lower reward than their best",
    "different_prompts": "began their better and their worse episodes with different prompts",
    "untrainable": "could not be trained",
}


@dataclass(frozen=True)
class Job:
    """The command's flags. docs/guides/sample.md explains them."""

    output: Path
    form: Form
    split: str
    model: str | None
    which: Which | None
    samples: int | None
    replies: Path | None
    pass_on: tuple[str, ...]
    pass_at: float | None
    may_overwrite: bool
    config_file: Path


def sample(cfg: Config, job: Job) -> dict[str, object]:
    """Write the job's output, going on from a partial one, and return the summary. All ranks call it together."""
    distributed.join()
    checkpoint = choose_model(cfg, job.model, job.which)
    output = PartialOutput(job.output, job.may_overwrite, "sample")
    require_no_input(output, cfg, [job.config_file, job.replies])
    with ExitStack() as stack:
        saved = stack.enter_context(distributed.entered_on_main(output.claimed()))
        first_day = saved["run"]["config"]["preprocessor"]["date"] if saved else None
        trainer = build_quiet_trainer(cfg, job.output, first_day)
        chosen = ChosenRows(trainer, job.split, checkpoint)
        answerer = stack.enter_context(closing(Answerer(trainer, chosen, job.samples, job.replies)))
        rule = answerer.pass_rule(job.pass_on, job.pass_at)
        lines = LineMaker(job.form, trainer, rule, job.output.parent)
        answerer.load(checkpoint)
        run = _Run(trainer, answerer, rule, lines, output, _settings(job, answerer, rule, checkpoint))
        if saved and not run.go_on_from(saved):
            output.start_anew()
        run.finish(answerer.rows)
    _report(run.tally, job, rule)
    return run.tally.summary()


@dataclass(eq=False)
class _Run:
    """Answers the rows batch by batch, and saves after each all that a resumed command needs."""

    trainer: EpochBasedTrainer
    answerer: Answerer
    rule: PassRule
    lines: LineMaker
    output: PartialOutput
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        self.tally = Tally()

    def go_on_from(self, saved: Mapping[str, Any]) -> bool:
        """Take up the saved progress, and return whether it is this job's. If it is not, it must be dispensable."""
        identity = self.trainer.identity
        changes = [*differences(saved["settings"], self.settings), *identity.changes(saved["run"])]
        if changes and self.output.may_overwrite and not self.trainer.cfg.train.resume_despite:
            return False
        problem = f"'{self.output.lines}' holds {saved['tally']['rows']:,} rows that were sampled with other settings"
        identity.require_meant(changes, problem, "Change these back to go on, or start anew with --overwrite.")
        self.tally = Tally(**saved["tally"])
        for key, part in self.trainer.checkpointer.stateful_components.items():
            if key in saved["components"]:
                part.load_state_dict(json.loads(saved["components"][key]))
        say(f"going on after {self.tally.rows:,} rows of {self.output.lines}")
        return True

    def finish(self, rows: Rows) -> None:
        """Answer the rows that are not done, and give the output its name."""
        train = self.trainer.cfg.train
        size = train.dataloader.global_batch_size
        with ProgressBar("sample", len(rows), self.tally.rows) as bar:
            for start in range(self.tally.rows, len(rows), size):
                batch = rows[start : start + size]
                seed_everything(train.seed, "sample", start)  # For rewards and tools that draw numbers.
                groups = self.answerer(batch, self.rule, partial(count, self.tally.remarks))
                lines = [line for row, group in zip(batch, groups, strict=True) for line in self._count(row, group)]
                progress = self._progress(is_finished=self.tally.rows == len(rows))
                distributed.run_on_main(partial(self.output.append, list(map(json_line, lines)), progress))
                reward = self.tally.mean("reward")
                bar.advance(len(batch), "" if reward is None else f"reward {reward:.3f}")
        distributed.run_on_main(self.output.finish)

    def _count(self, row: Example, group: Sequence[Attempt]) -> list[Line]:
        """Add a row to the tally, and return its lines."""
        self.tally.add(group)
        try:
            lines = self.lines(row, group)
        except LeftOut as left_out:
            if left_out.detail and left_out.reason not in self.tally.left_out:
                warn(f"{row.place} is left out, since its row could not be trained: {left_out.detail}")
            count(self.tally.left_out, left_out.reason)
            return []
        self.tally.written += len(lines)
        return lines

    def _progress(self, is_finished: bool) -> dict[str, object]:
        return {
            "is_finished": is_finished,
            "settings": self.settings,
            "run": self.trainer.identity.state_dict(),
            "tally": asdict(self.tally),
            "components": states_of(self.trainer.checkpointer.stateful_components),
        }


def _settings(job: Job, answerer: Answerer, rule: PassRule, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Return what decides the output besides the run's identity, under the names that a message should show."""
    return {
        "--as": job.form,
        "--split": job.split,
        "--samples": None if answerer.replies else answerer.samples,
        "--replies": answerer.replies and answerer.replies.fingerprint,
        "--model": checkpoint and checkpoint.state["checksum"],
        "--pass-on": sorted(rule.judges),
        "--pass-at": rule.threshold,
        "the rows' hash": answerer.chosen.fingerprint,
        "the precision": answerer.trainer.runtime.precision,
    }


def _report(tally: Tally, job: Job, rule: PassRule) -> None:
    say(f"wrote {tally.written:,} lines to {job.output}, from {tally.completions:,} completions of {tally.rows:,} rows")
    for reason, rows in tally.left_out.items():
        say(f"left out {rows:,} rows that {_REASONS[reason]}", style="yellow")
    for remark, replies in tally.remarks.items():
        warn(f"--replies: {replies:,} replies {REMARKS[remark]}")
    if tally.faulted:
        warn(f"{tally.faulted:,} completions have no reward, because of a fault that is not the model's.")
    if tally.summary()["pass@1"] == 0:
        say(f"nothing has passed, which takes {rule}. For another bar, set --pass-on or --pass-at.", style="yellow")
