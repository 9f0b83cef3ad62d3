"""The hook that keeps the files of online training."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from framework.core import warn
from framework.core.files import write_text, writing
from framework.core.log import ROLLOUTS, SERVED_WEIGHTS
from framework.core.runtime import distributed
from framework.hooks import Hook, Priority, Trainer

_STEPS_WITHOUT_SIGNAL = 10


@dataclass(eq=False)
class RolloutLogHook(Hook):
    """Writes each step's completions to a file, and warns if their rewards have stopped differing.

    Attributes:
        latest: Returns the lines of the step just taken.
        idle_steps: For how many steps in a row all completions of each prompt have had the same reward.
    """

    PRIORITY = Priority.HIGH
    latest: Callable[[], Sequence[dict[str, Any]]]
    idle_steps: int = 0

    def before_run(self, trainer: Trainer) -> None:
        if trainer.is_main:
            trainer.cleanup.callback(shutil.rmtree, trainer.folder.path / SERVED_WEIGHTS, ignore_errors=True)
            for path in (trainer.folder.path / ROLLOUTS).glob("step-????????.jsonl"):
                if path.name > _file_name(trainer.step):  # It is from after the checkpoint that this run resumes from.
                    path.unlink()

    def after_train_iter(self, trainer: Trainer) -> None:
        path = trainer.folder.path / ROLLOUTS / _file_name(trainer.step)

        def write() -> None:
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                texts = (json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in self.latest())
                write_text(path, (text.encode(errors="backslashreplace").decode() for text in texts))

        distributed.run_on_main(write)
        self.idle_steps = self.idle_steps + 1 if trainer.train_outputs.get("no_signal_share") == 1 else 0
        is_whole_run = self.idle_steps == trainer.step == trainer.max_iters
        if self.idle_steps and (self.idle_steps % _STEPS_WITHOUT_SIGNAL == 0 or is_whole_run):
            warn(
                f"for {self.idle_steps} steps, the completions of each prompt have all had the same reward, so the "
                f"rewards teach nothing. Read {path}. Use prompts that the model sometimes gets right, a reward that "
                "gives partial credit, or a higher train.rollout.max_new_tokens or temperature."
            )


def _file_name(step: int) -> str:
    return f"step-{step:08d}.jsonl"
