"""Chooses the model that a command takes from a work folder, the best or the last, and says which it is."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from framework.config import Config
from framework.config.parsing import read_mapping
from framework.core import UserError, say
from framework.core.files import read_json_file
from framework.core.log import format_metric, read_log
from framework.core.secret import hidden
from framework.run.exports import RunExports
from framework.run.layout import CONFIG, IDENTITY, LOG, OUTPUT, OUTPUT_BEST, is_log

Which = Literal["best", "last"]


@dataclass(frozen=True)
class Choice:
    """One of a run's models.

    Attributes:
        which: Whether it is the best or the last.
        step: The step after which the run had it.
        export: The run's export of it, if that is whole and current.
        checkpoint: The checkpoint of that step, if there is one. It is not verified.
        sentence: What to tell the user about this choice.
    """

    which: Which
    step: int
    export: Path | None
    checkpoint: Path | None
    sentence: str


def is_work_folder(path: Path) -> bool:
    return is_log(path / LOG)


def choose(work_dir: Path, wanted: Which | None = None) -> Choice:
    """Return the `wanted` model. By default that is the best one if the run keeps it, and else the last.

    Raises:
        UserError: The best model is asked for, and the run has none.
    """
    exports = RunExports(work_dir)
    line = exports.best_line()
    if line and (wanted == "best" or (wanted is None and stored_config(work_dir).safe_get("train.checkpoint.best"))):
        text = f"the best model, of step {line['step']} ({line['metric_key']} {format_metric(line['value'])})"
        best = _choice(exports, "best", line["step"], f"taking {text}. --last takes the last one.")
        if best.export or best.checkpoint:
            return best
        raise UserError(f"'{work_dir}' no longer holds {text}. Take the last one with --last.")
    if wanted == "best":
        raise UserError(f"--best: the run in '{work_dir}' has kept no best model (train.checkpoint.best). Remove it.")
    step = last_step(work_dir)
    other = f" --best takes that of step {line['step']}." if line else ""
    return _choice(exports, "last", step, f"taking the last model, of step {step}.{other}")


def exported_model(name: str, wanted: Which | None = None) -> str:
    """Return the current export of a work folder, and any other model's name as it is."""
    work_dir = Path(name).expanduser()
    if not is_work_folder(work_dir):
        if wanted:
            raise UserError(f"--{wanted}: '{name}' is no work folder. Name one, or remove it.")
        return name
    choice = choose(work_dir, wanted)
    if choice.export:
        say(f"{choice.sentence} It is in {choice.export}")
        return str(choice.export)
    folder = work_dir / (OUTPUT_BEST if choice.which == "best" else OUTPUT)
    advice = f"Make a model of its checkpoint with: espalier export {shlex.quote(str(work_dir))} --{choice.which}"
    if step := RunExports(work_dir).record(folder.name).about.get("step"):
        raise UserError(
            f"'{folder}', of step {step}, is stale or incomplete: the run's {choice.which} model is of step "
            f"{choice.step}. To use that folder all the same, name it. {advice}"
        )
    raise UserError(f"the run in '{work_dir}' has not finished, or has exported no model. {advice}")


def last_step(work_dir: Path) -> int:
    """Return the step of the run's latest model: that of a checkpoint or its export, or else of its log."""
    steps = [int(path.parent.name.removeprefix("step-")) for path in work_dir.glob(_checkpoint("[0-9]" * 8))]
    if not steps:
        steps = [line["step"] for line in read_log(work_dir / LOG, mode="train")]
    return max([*steps, RunExports(work_dir).step_of(OUTPUT) or 0])


def stored_config(work_dir: Path) -> Config:
    """Return the run's config. That in its identity comes first, since the user may have edited `config.json`."""
    with suppress(KeyError, TypeError, UserError):
        return Config(hidden(read_json_file(work_dir / IDENTITY)["config"]))
    return Config(hidden(read_mapping(work_dir / CONFIG)))


def _choice(exports: RunExports, which: Which, step: int, sentence: str) -> Choice:
    name = OUTPUT_BEST if which == "best" else OUTPUT
    state = exports.path / _checkpoint(f"{step:08d}")
    export = exports.path / name if exports.step_of(name) == step else None
    return Choice(which, step, export, state.parent if state.exists() else None, sentence)


def _checkpoint(number: str) -> str:
    return f"checkpoints/step-{number}/state.json"
