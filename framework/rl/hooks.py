"""The hooks that keep the files of online training, and clear up after it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.core import warn
from framework.core.files import is_in_place, writing
from framework.core.log import ROLLOUTS, SERVED_PATCHES, SERVED_WEIGHTS
from framework.core.owned import Record, remove_folder
from framework.core.runtime import distributed
from framework.hooks import Hook, Priority, Trainer
from framework.rl.records import without_credentials

_STEPS_WITHOUT_SIGNAL = 10
# The most that a run keeps of its rollouts. The first step's and the latest always stay.
MAX_ROLLOUT_BYTES = 2**30
MAX_ROLLOUT_FILES = 1000


@dataclass(eq=False)
class CleanUpHook(Hook):
    """Calls `clean_up` when training ends, for whatever reason, while the ranks are still connected."""

    clean_up: Callable[[], None]

    def before_run(self, trainer: Trainer) -> None:
        trainer.cleanup.callback(self.clean_up)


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
            trainer.cleanup.callback(_remove_served_weights, trainer.folder.path)

    def after_train_iter(self, trainer: Trainer) -> None:
        name = f"{ROLLOUTS}/step-{trainer.step:08d}.jsonl"
        path = trainer.folder.path / name

        def write() -> None:
            if not self.latest():  # The run has resumed within this step's hooks.
                return
            with writing(path):
                record = Record.read(trainer.folder.path)
                texts = (
                    json.dumps(without_credentials(line), ensure_ascii=False, default=str) + "\n"
                    for line in self.latest()
                )
                record.write(name, (text.encode(errors="backslashreplace").decode() for text in texts))
                _remove_oldest_rollouts(record)

        distributed.run_on_main(write)
        self.idle_steps = self.idle_steps + 1 if trainer.train_outputs.get("no_signal_share") == 1 else 0
        if self.idle_steps and self.idle_steps % _STEPS_WITHOUT_SIGNAL == 0:
            warn(
                f"for {self.idle_steps} steps, the completions of each prompt have all had the same reward, so the "
                f"rewards teach nothing. Read {path}. Use prompts that the model sometimes gets right, a reward that "
                "gives partial credit, or a higher train.rollout.max_new_tokens or temperature."
            )


def _remove_served_weights(work_dir: Path) -> None:
    if is_in_place(work_dir):
        remove_folder(work_dir / SERVED_WEIGHTS, work_dir)
        remove_folder(work_dir / SERVED_PATCHES, work_dir)


def _remove_oldest_rollouts(record: Record) -> None:
    sizes = {name: record.size_of(name) for name in sorted(record.files) if name.startswith(f"{ROLLOUTS}/")}
    total = sum(sizes.values())
    oldest: list[str] = []
    for name in list(sizes)[1:-1]:
        if total <= MAX_ROLLOUT_BYTES and len(sizes) - len(oldest) <= MAX_ROLLOUT_FILES:
            break
        oldest.append(name)
        total -= sizes[name]
    if oldest:
        record.remove(oldest)
        record.save()
