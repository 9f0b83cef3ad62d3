"""`Checkpointer`: saving a run, restoring it, and checking that it is the same run."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from framework.checkpoint import Checkpoint, open_checkpoint
from framework.checkpoint.tensors import save_tensors
from framework.config.recipe import Difference, differences
from framework.core import ConfigError, TrainingError, UserError, bullets, say, warn
from framework.core.runtime import distributed
from framework.engine import Engine
from framework.engine.output_probe import take_probe
from framework.hooks import Hook
from framework.models import Fingerprint
from framework.run import resume_from
from framework.run.batches import RunBatches
from framework.run.held_out import held_out_keys, require_record
from framework.run.identity import RunIdentity
from framework.run.progress import Progress, Snapshot, Stateful, by_key, stateful_parts
from framework.run.summary import summarize_run
from framework.run.upgrade import upgraded
from framework.run.work_folder import WorkFolder

# After any other change, an evaluation's result may mean something else than before.
_KEEPING_SCORES = "optimizers", "train.precision"


@dataclass(eq=False)
class Checkpointer:
    """Decides what a checkpoint holds. `framework.checkpoint` has the file format. All ranks make the same calls.

    A run resumes from its own checkpoint only with the same `identity`.

    Attributes:
        is_of_another_run: Whether the checkpoint that `find_resumable` has returned is that of `train.resume_from`.
        latest_path: The checkpoint that this process has saved or restored last.
    """

    engine: Engine
    folder: WorkFolder
    identity: RunIdentity
    batches: RunBatches
    is_of_another_run: bool = False
    latest_path: Path | None = None
    _changes: Sequence[Difference] = ()

    @cached_property
    def stateful_components(self) -> dict[str, Stateful]:
        """The rewards and tools whose state a checkpoint keeps, by their keys in it."""
        return stateful_parts(self.identity.objective.users_components())

    def find_resumable(self, steps_done: int, max_steps: int, overwrite: bool = False) -> Checkpoint | None:
        """Return the checkpoint to go on from, if any, after all the checks that need no weights.

        That is the work folder's latest, unless its run is about to be overwritten, or else `train.resume_from`. The
        `batches` go on from its place in the data, and if that moves them, their end replaces `max_steps`.
        """
        named = self.engine.cfg.train.resume_from
        own = None if overwrite else self.folder.latest_checkpoint()
        if own is not None:
            resume_from.require_same_origin(own, named, self.folder.path)
        self.is_of_another_run = own is None and named is not None
        checkpoint = resume_from.find(named, self.folder.path) if own is None and named is not None else own
        if (checkpoint.state["step"] if checkpoint else 0) < steps_done:
            raise TrainingError("this trainer's weights are ahead of its last checkpoint. Build a new one to resume.")
        self.identity.add_data()
        self._compare(checkpoint, looks_at_outputs=not overwrite)
        if checkpoint and self.is_of_another_run:
            require_record(checkpoint, self.identity.objective.data)
        self.batches.begin_anew()
        if checkpoint and (self.is_of_another_run or checkpoint.state.get("is_continued")):
            self.batches.go_on(checkpoint.state["step"], resume_from.place_of(checkpoint, self.batches))
            max_steps = self.batches.last_step
        if checkpoint:
            self._require_steps_left(checkpoint, max_steps)
        if not overwrite:
            distributed.run_on_main(lambda: self.folder.require_no_longer_run(own, max_steps))
        return checkpoint

    def _require_steps_left(self, checkpoint: Checkpoint, max_steps: int) -> None:
        step = checkpoint.state["step"]
        ending = f"train.max_iters, train.max_epochs: they end the run at step {max_steps}"
        is_evaluated = not checkpoint.state.get("progress", {}).get("stage")
        if self.is_of_another_run and (step > max_steps or (step == max_steps and is_evaluated)):
            raise ConfigError(
                f"{ending}, and train.resume_from is at step {step}. They count the other run's steps and epochs too, "
                "so raise them."
            )
        if step > max_steps:
            raise ConfigError(
                f"{ending}, but '{self.folder.path}' is at step {step}. Raise them, or set another train.work_dir."
            )

    def check_models(self, checkpoint: Checkpoint | None, reference: Fingerprint | None) -> None:
        """Complete the identity with the loaded model and any separate `reference`, and compare it once more."""
        self.identity.add_models(reference)
        self._compare(checkpoint, looks_at_outputs=True)
        if self._changes and self.is_of_another_run:
            say(f"this run differs from that of train.resume_from:\n{bullets(self._changes)}")
        elif self._changes:
            warn(f"going on despite these changes:\n{bullets(self._changes)}")

    def save(self, snapshot: Snapshot, is_interim: bool, has_tensors: bool, least_kept: int) -> Path:
        """Save a snapshot with the present weights, and return the checkpoint's folder.

        Args:
            snapshot: All that is not a tensor.
            is_interim: Whether the checkpoint only guards against a loss of work.
            has_tensors: Whether the present tensors are in this step's checkpoint already.
            least_kept: How many checkpoints pruning leaves at least.
        """
        engine = self.engine
        step = snapshot.step
        engine.dither.ensure()
        self.folder.log.sync()
        state = {
            **self.identity.state_dict(),
            "probe": take_probe(engine),
            **engine.state_dict(),
            "origin": asdict(summarize_run(self.identity, self.folder, step)),
            "is_continued": self.batches.is_continued,
            **snapshot.entries(),
        }

        def write_tensors(folder: Path) -> None:
            keys = held_out_keys(self.identity.objective.tokenized)
            distributed.run_on_main(lambda: replace(self.batches.place_after(step), held_out=keys).save(folder))
            if lookahead := self.identity.objective.lookahead:
                distributed.run_on_main(lambda: lookahead.save(folder, step))
            save_tensors(folder, engine.strategy.state(engine.setup.model, engine.optimizer))

        keep = engine.cfg.train.checkpoint.period.max_checkpoint_num
        write = None if all(distributed.gather(has_tensors)) else write_tensors
        self.latest_path = self.folder.checkpoints.save(step, state, write, keep and max(keep, least_kept), is_interim)
        return self.latest_path

    def restore(self, checkpoint: Checkpoint, hooks: Sequence[Hook], max_steps: int) -> Progress:
        """Restore the weights, the optimizer, the loss scale, hooks, rewards and tools. Return what is left to call."""
        engine = self.engine
        state = checkpoint.state
        takes_optimizer = resume_from.has_same_optimizer_state(state, self.identity.state_dict())
        if not takes_optimizer:
            say("the optimizer is of another kind than the checkpoint's, so its state starts anew")
        engine.load_tensors(checkpoint, engine.optimizer if takes_optimizer else None)
        if state["loss_scale"] and engine.scaler.is_enabled():
            engine.scaler.load_state_dict(state["loss_scale"])
        keeps_scores = not self.is_of_another_run and all(one.key.startswith(_KEEPING_SCORES) for one in self._changes)
        progress = self._progress_of(checkpoint)
        progress.is_stopped &= keeps_scores
        for key, hook in by_key(hooks).items():
            if key in progress.acted and hook.acted_at is not None:
                hook.acted_at = state["step"]
            if key in state["hooks"] and (keeps_scores or not hook.follows_scores):
                hook.load_state_dict(state["hooks"][key])
        if not keeps_scores and any(hook.follows_scores for hook in hooks):
            say("earlier evaluations do not compare with this run's, so the best model and early stopping start anew")
        for key, component in self.stateful_components.items():
            if key in state.get("components", {}):
                component.load_state_dict(state["components"][key])
        if lookahead := self.identity.objective.lookahead:
            lookahead.restore(None if self._changes else checkpoint)
        self.latest_path = checkpoint.path
        step = state["step"]
        if step < max_steps or progress.stage:
            say(f"resuming from {checkpoint.path}")
        else:
            say(f"this run finished at step {step}. To train further, raise train.max_epochs or train.max_iters.")
        return progress

    def _progress_of(self, checkpoint: Checkpoint) -> Progress:
        saved = checkpoint.state.get("progress")
        if saved and (saved["stage"] or not self.is_of_another_run):
            return Progress(**saved)
        epoch, step_in_epoch = self.batches.locate(checkpoint.state["step"])
        return Progress(epochs_begun=epoch + (step_in_epoch > 0), epochs_ended=epoch)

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
        changes = self.identity.model_changes(checkpoint.state)
        problem = f"{checkpoint.path} was trained with other settings of the model"
        self.identity.require_meant(changes, problem, "Change these back to evaluate it.")
        self.engine.load_tensors(checkpoint, None)
        say(f"evaluating {checkpoint.path}")
        return checkpoint.state["step"]

    def _compare(self, checkpoint: Checkpoint | None, looks_at_outputs: bool) -> None:
        """Refuse the changes that are known so far and that the run cannot go on with, and note the others."""
        identity = self.identity
        self._changes = identity.changes(checkpoint.state) if checkpoint else []
        anew = "start anew with --overwrite or another train.work_dir"
        if checkpoint and not self.is_of_another_run:
            problem = f"'{self.folder.path}' holds a run with another recipe"
            overrides = resume_from.overrides(checkpoint.path, self.folder.path)
            can_go_on = not resume_from.obstacles(self._changes)
            going_on = "To go on with them in a new work folder, see that train.max_epochs leaves steps to take"
            elsewhere = f"{going_on}, and add: {overrides}" if can_go_on else ""
            identity.require_meant(self._changes, problem, f"Change these back to continue it, or {anew}.", elsewhere)
            return
        if checkpoint:
            problem = f"train.resume_from: the weights in {checkpoint.path} belong to another model"
            advice = "Change these back, or remove this key and start from that run's export as model.name_or_path."
            identity.require_meant(resume_from.obstacles(self._changes), problem, advice)
        if looks_at_outputs and (saved := distributed.run_on_main(self.folder.identity_of_outputs)):
            problem = f"'{self.folder.path}' holds the model of a run with another recipe, which would be overwritten"
            identity.require_meant(identity.changes(saved), problem, f"Change these back, or {anew}.")
