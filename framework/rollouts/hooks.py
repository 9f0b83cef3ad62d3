"""The hooks of online training: one records the rollouts, and one hands the weights to a server."""

import json
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from framework.core.console import warn
from framework.core.files import staged_folder, write_text, writing
from framework.core.log import ROLLOUTS
from framework.core.runtime import distributed
from framework.hooks.base import Hook, Priority, Trainer
from framework.rollouts.vllm import VllmClient

_STEPS_WITHOUT_SIGNAL = 10


class RolloutLogHook(Hook):
    """Writes each step's completions, which `latest` returns, and warns if their rewards have stopped differing."""

    PRIORITY = Priority.HIGH

    def __init__(self, latest: Callable[[], Sequence[dict[str, Any]]]) -> None:
        self.latest, self.idle_steps = latest, 0

    def before_run(self, trainer: Trainer) -> None:
        for path in (trainer.folder.path / ROLLOUTS).glob("step-????????.jsonl") if trainer.is_main else ():
            if path.name > _file_name(trainer.step):  # It is from after the checkpoint that this run resumes from.
                path.unlink()

    def after_train_iter(self, trainer: Trainer) -> None:
        lines, path = self.latest(), trainer.folder.path / ROLLOUTS / _file_name(trainer.step)

        def write() -> None:
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                texts = (json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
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


class HandOverHook(Hook):
    """Gives the server the present weights before each step, and so also after resuming."""

    PRIORITY = Priority.LOWEST

    def __init__(self, client: VllmClient) -> None:
        self.client = client

    def before_run(self, trainer: Trainer) -> None:
        self.folder = trainer.folder.path / "rollout_weights"
        if trainer.is_main:
            trainer.cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)

    def before_train_iter(self, trainer: Trainer) -> None:
        distributed.run_on_main(partial(self._hand_over, trainer, trainer.exporter.gather_model(merged=True)))

    def _hand_over(self, trainer: Trainer, model: Any) -> None:
        with writing(self.folder), staged_folder(self.folder, trainer.folder.path) as stage:
            trainer.exporter.write_for_serving(model, stage)
        self.client.load_weights(self.folder)
