"""`Checkpointer`: saving a run, restoring it, and checking that it is the same run."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from framework.checkpoint import Checkpoint, open_checkpoint
from framework.core.config.recipe import recipe_changes
from framework.core.console import say
from framework.core.errors import ConfigError, TrainingError, UserError, bullets
from framework.core.runtime import distributed
from framework.data import TokenizedSet
from framework.engine import Engine
from framework.hooks import Hook
from framework.models import Fingerprint, model_source
from framework.models.export.manifest import RunSummary
from framework.trainers.work_folder import WorkFolder


class Checkpointer:
    """Decides what a checkpoint holds. `framework.checkpoint` has the file format. All ranks make the same calls.

    A run resumes only with the same recipe: the same config, apart from the keys that may change, and the same
    content in its data and models. Those are compared by their hashes, so their files may move.
    """

    def __init__(self, engine: Engine, folder: WorkFolder) -> None:
        self.engine, self.folder, self.cfg = engine, folder, engine.cfg
        self.saved_step = 0
        self._content_hashes: dict[str, str] = {}  # By the config key that names the content.

    def find_resumable(self, train_set: TokenizedSet, steps_done: int, max_steps: int) -> Checkpoint | None:
        """Return the latest checkpoint, if there is one, after all the checks that need no weights."""
        checkpoint = self.folder.checkpoints.latest()
        saved_steps = checkpoint.state["step"] if checkpoint else 0
        if saved_steps < steps_done:
            raise TrainingError("this trainer's weights are ahead of its last checkpoint. Build a new one to resume.")
        self._content_hashes = {"dataset.train": train_set.fingerprint()}
        if len(set(distributed.gather(self._content_hashes["dataset.train"]))) > 1:
            raise ConfigError("dataset.train: the ranks have read different rows. Give every machine the same files.")
        if checkpoint:
            self._check_recipe(checkpoint)
        if saved_steps > max_steps:
            raise ConfigError(
                f"train.max_iters, train.max_epochs: they end the run at step {max_steps}, but '{self.folder.path}' "
                f"is at step {saved_steps}. Raise them, or set another train.work_dir."
            )
        return checkpoint

    def check_models(self, checkpoint: Checkpoint | None, reference: Fingerprint | None) -> None:
        """Add the loaded model and any separate `reference` to the recipe, and compare that with the checkpoint's."""
        if reference is not None:
            self._content_hashes["ref_model.name_or_path"] = reference.weights
        self._content_hashes["model.name_or_path"] = self.engine.fingerprint.weights
        if checkpoint:
            self._check_recipe(checkpoint)

    def save(self, step: int, hooks: Sequence[Hook], summary: RunSummary) -> Path:
        """Save the state after `step` steps, and return the checkpoint's folder."""
        engine = self.engine
        hook_states = {key: hook.state_dict() for key, hook in _by_key(hooks).items()}
        state = {
            "config": self.cfg.to_dict(),
            "contents": self._content_hashes,
            "log_size": self.folder.log.sync(),
            "loss_scale": engine.scaler.state_dict(),
            "budget": engine.budget.state_dict(),
            "origin": asdict(summary),
            "hooks": {key: hook_state for key, hook_state in hook_states.items() if hook_state},
        }
        self.saved_step = step
        write_tensors = partial(engine.strategy.save_tensors, model=engine.setup.model, optimizer=engine.optimizer)
        return self.folder.checkpoints.save(
            step, state, write_tensors, self.cfg.train.checkpoint.period.max_checkpoint_num
        )

    def restore(self, checkpoint: Checkpoint, hooks: Sequence[Hook], max_steps: int) -> None:
        """Restore the weights, the optimizer, the loss scale and the hooks."""
        engine, state = self.engine, checkpoint.state
        engine.has_initial_weights = False
        engine.strategy.load_tensors(checkpoint.path, engine.setup.model, engine.optimizer)
        if state["loss_scale"]:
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
        return open_checkpoint(Path(checkpoint)) if isinstance(checkpoint, str | os.PathLike) else checkpoint

    def started_from_this_model(self, checkpoint: Checkpoint) -> bool:
        """Load the configured model, and return whether the checkpoint's run began with the same weights."""
        self.engine.load()
        key = "model.name_or_path"
        return self._is_same(key, checkpoint.state["contents"][key], self.engine.fingerprint.weights)

    def load_weights(self, checkpoint: Checkpoint) -> int:
        """Load a checkpoint's weights for evaluation, and return its step."""
        if not self.started_from_this_model(checkpoint):
            raise UserError(f"{checkpoint.path} was trained from another model. Set model.name_or_path to that one.")
        for key in ("lora", "quantization"):
            saved = checkpoint.state["config"]["model"].get(key)
            if recipe_changes({key: saved}, {key: self.cfg.to_dict()["model"].get(key)}):
                trained = f"{checkpoint.path} was trained with {json.dumps(saved)}"
                raise ConfigError(f"model.{key}: {trained}. Set it to that.")
        self.engine.has_initial_weights = False
        self.engine.strategy.load_tensors(checkpoint.path, self.engine.setup.model)
        say(f"evaluating {checkpoint.path}")
        return checkpoint.state["step"]

    def _is_same(self, key: str, saved_hash: str, present_hash: str) -> bool:
        """Return whether the content that the config's `key` names is what a checkpoint has `saved_hash` for."""
        if saved_hash == present_hash:
            return True
        if key == "ref_model.name_or_path":
            return model_source(self.cfg.ref_model, "ref_model").had_weights_hash(saved_hash)
        return key == "model.name_or_path" and self.engine.setup.source.had_weights_hash(saved_hash)

    def _check_recipe(self, checkpoint: Checkpoint) -> None:
        changes, saved = recipe_changes(checkpoint.state["config"], self.cfg.to_dict()), checkpoint.state["contents"]
        for key, content_hash in self._content_hashes.items():
            if not self._is_same(key, saved.get(key, content_hash), content_hash):
                changes.append(f"{key}: its content differs")
        if changes:
            raise UserError(
                f"'{self.folder.path}' holds a run with another recipe:\n{bullets(changes)}\n"
                "Change these back to continue it, or set another train.work_dir to start anew."
            )


def _by_key(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Key each hook as checkpoints do, such as `EarlyStopHook.1`. Renaming a hook's class therefore loses its state."""
    counts: Counter[str] = Counter()
    keyed = {}
    for hook in hooks:
        name = type(hook).__name__
        counts[name] += 1
        keyed[f"{name}.{counts[name]}"] = hook
    return keyed
