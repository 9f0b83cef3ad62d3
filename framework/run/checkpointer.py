"""`Checkpointer`: saving a run, restoring it, and checking that it is the same run."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from framework.checkpoint import Checkpoint, open_checkpoint
from framework.checkpoint.tensors import save_tensors
from framework.config.recipe import differences
from framework.core import ConfigError, StepNotTaken, TrainingError, UserError, bullets, say, warn
from framework.core.runtime import distributed
from framework.engine import Engine
from framework.engine.output_probe import take_probe
from framework.hooks import Hook
from framework.models import Fingerprint
from framework.run.identity import RunIdentity
from framework.run.summary import summarize_run
from framework.run.upgrade import upgraded
from framework.run.work_folder import WorkFolder


@dataclass(eq=False)
class Checkpointer:
    """Decides what a checkpoint holds. `framework.checkpoint` has the file format. All ranks make the same calls.

    A run resumes only with the same `identity`. `saved_step` is the step that this process has saved last.
    """

    engine: Engine
    folder: WorkFolder
    identity: RunIdentity
    saved_step: int = 0

    def find_resumable(self, steps_done: int, max_steps: int) -> Checkpoint | None:
        """Return the latest checkpoint, if there is one, after all the checks that need no weights."""
        checkpoint = self.folder.latest_checkpoint()
        saved_steps = checkpoint.state["step"] if checkpoint else 0
        if saved_steps < steps_done:
            raise TrainingError("this trainer's weights are ahead of its last checkpoint. Build a new one to resume.")
        self.identity.add_data()
        self._require_same_run(checkpoint, warns=False)
        if saved_steps > max_steps:
            raise ConfigError(
                f"train.max_iters, train.max_epochs: they end the run at step {max_steps}, but '{self.folder.path}' "
                f"is at step {saved_steps}. Raise them, or set another train.work_dir."
            )
        return checkpoint

    def check_models(self, checkpoint: Checkpoint | None, reference: Fingerprint | None) -> None:
        """Complete the identity with the loaded model and any separate `reference`, and compare it once more."""
        self.identity.add_models(reference)
        self._require_same_run(checkpoint, warns=True)

    def save(self, step: int, hooks: Sequence[Hook]) -> Path:
        """Save the state after `step` steps, and return the checkpoint's folder."""
        engine = self.engine
        engine.dither.ensure()
        hook_states = {key: hook.state_dict() for key, hook in _by_key(hooks).items()}
        state = {
            **self.identity.state_dict(),
            "probe": take_probe(engine),
            "log_size": self.folder.log.sync(),
            **engine.state_dict(),
            "origin": asdict(summarize_run(self.identity, self.folder, step)),
            "hooks": {key: hook_state for key, hook_state in hook_states.items() if hook_state},
        }
        self.saved_step = step

        def write_tensors(folder: Path) -> None:
            save_tensors(folder, engine.strategy.state(engine.setup.model, engine.optimizer))

        return self.folder.checkpoints.save(
            step, state, write_tensors, self.engine.cfg.train.checkpoint.period.max_checkpoint_num
        )

    @contextmanager
    def keeping_steps(self, steps_done: Callable[[], int], save: Callable[[], object]) -> Iterator[None]:
        """Call `save` if the block fails in a way that has left the state whole, and the state is not saved yet."""
        try:
            yield
        except StepNotTaken:
            if steps_done() > self.saved_step:
                save()
            raise

    def restore(self, checkpoint: Checkpoint, hooks: Sequence[Hook], max_steps: int) -> None:
        """Restore the weights, the optimizer, the loss scale and the hooks."""
        engine = self.engine
        state = checkpoint.state
        engine.load_tensors(checkpoint, engine.optimizer)
        if state["loss_scale"] and engine.scaler.is_enabled():
            engine.scaler.load_state_dict(state["loss_scale"])
        for key, hook in _by_key(hooks).items():
            if key in state["hooks"]:
                hook.load_state_dict(state["hooks"][key])
        step = state["step"]
        if step < max_steps:
            say(f"resuming from {checkpoint.path}")
        else:
            say(f"this run finished at step {step}. To train further, raise train.max_epochs or train.max_iters.")

    @staticmethod
    def open(checkpoint: str | os.PathLike[str] | Checkpoint | None) -> Checkpoint | None:
        """Open and verify a checkpoint that is given by its folder."""
        if isinstance(checkpoint, str | os.PathLike):
            checkpoint = open_checkpoint(Path(checkpoint))
        return upgraded(checkpoint) if checkpoint else None

    def started_from_this_model(self, checkpoint: Checkpoint) -> bool:
        """Load the configured model, and return whether the checkpoint's run began with the same weights."""
        self.engine.load()
        key = "model.name_or_path"
        return self.identity.has_content(key, checkpoint.state["contents"][key], self.engine.fingerprint.weights)

    def load_weights(self, checkpoint: Checkpoint) -> int:
        """Load a checkpoint's weights for evaluation, and return its step."""
        if not self.started_from_this_model(checkpoint):
            raise UserError(f"{checkpoint.path} was trained from another model. Set model.name_or_path to that one.")
        for key in ("lora", "quantization"):
            saved = checkpoint.state["config"]["model"].get(key)
            if differences(saved, self.engine.cfg.model.get(key), f"model.{key}"):
                trained = f"{checkpoint.path} was trained with {json.dumps(saved)}"
                raise ConfigError(f"model.{key}: {trained}. Set it to that.")
        self.identity.add_models(None)
        if changes := self.identity.model_changes(checkpoint.state):
            warn(f"{checkpoint.path} was trained with other settings of the model:\n{bullets(changes)}")
        self.engine.load_tensors(checkpoint, None)
        say(f"evaluating {checkpoint.path}")
        return checkpoint.state["step"]

    def _require_same_run(self, checkpoint: Checkpoint | None, warns: bool) -> None:
        if checkpoint:
            self.identity.require_same(checkpoint.state, f"'{self.folder.path}' holds a run with another recipe", warns)
        elif saved := distributed.run_on_main(self.folder.identity_of_outputs):
            problem = f"'{self.folder.path}' holds the model of a run with another recipe, which would be overwritten"
            self.identity.require_same(saved, problem, warns)


def _by_key(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Key each hook as checkpoints do, such as `EarlyStopHook.1`. Renaming a hook's class therefore loses its state."""
    counts: Counter[str] = Counter()
    keyed = {}
    for hook in hooks:
        name = type(hook).__name__
        counts[name] += 1
        keyed[f"{name}.{counts[name]}"] = hook
    return keyed
