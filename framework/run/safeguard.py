"""`Safeguard`: saves a run when that is due, when it is asked to stop, and when it fails."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from framework.config.checkpointing import DEFAULT_MINUTES
from framework.core import Interrupted, TrainingError, UserError, say, warn
from framework.core.runtime import distributed
from framework.core.user_code import is_users
from framework.engine.dither import spaced_entries
from framework.engine.not_finite import NotFinite
from framework.hooks import Hook, Trainer
from framework.run import resume_from
from framework.run.checkpointer import Checkpointer
from framework.run.meeting import AnotherRankFailed, Meeting, first_failure, give_head_start
from framework.run.progress import Progress, Snapshot, by_key, states_of
from framework.run.signals import StopRequests, announce

_FAILURES = Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError


class Safeguard:
    """Keeps a snapshot of the run from after the latest call that has returned, which a failure can still save.

    The weights belong to that snapshot unless an update, a sharded pass or the user's code has been cut short after
    touching them. The engine knows of the first two. For the last, some entries of each weight are compared.

    Args:
        trainer: The run's trainer.
        checkpointer: What writes its checkpoints.

    Attributes:
        progress: What has been done since the latest step. The trainer keeps it up to date.
    """

    def __init__(self, trainer: Trainer, checkpointer: Checkpointer) -> None:
        self.trainer = trainer
        self.checkpointer = checkpointer
        self.engine = checkpointer.engine
        self.settings = trainer.cfg.train.checkpoint
        self.progress = Progress()
        self._meeting: Meeting | None = None
        self._requests = StopRequests()
        self._unsaved: Snapshot | None = None
        self._saved_at = time.monotonic()
        self._weights: Tensor | None = None
        # The step whose tensors this run has saved, as long as no code of the user's has run since.
        self._tensors_saved: int | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Note signals during the block, and save what can be saved if it fails."""
        if self.settings.enabled:
            self._snapshot()  # A state that cannot be saved is refused before it has cost a step.
        self._saved_at = time.monotonic()
        self._accept_weights()
        self._meeting = meeting = Meeting()
        try:
            # Signals are still only noted while a failure is saved.
            with self._requests, self._saving_on_failure(meeting):
                yield
        finally:
            self._meeting = None
            self._unsaved = None
            self._tensors_saved = None

    @contextmanager
    def _saving_on_failure(self, meeting: Meeting) -> Iterator[None]:
        try:
            yield
        except AnotherRankFailed as error:
            failure = self._rescue(error)
            give_head_start()
            raise failure from None
        except _FAILURES as error:
            can_save = self._unsaved is not None and not self._requests.is_forced and self._is_whole()
            if can_save and meeting.attend_after_failure():
                self._rescue(error)
            if isinstance(error, NotFinite):
                raise NotFinite(f"{error}\n{self._advice_after_nan()}") from None
            raise

    def meet(self) -> None:
        """Let a rank that has failed catch up with the others, before they begin something that needs all of them."""
        if self._meeting is not None:
            self._meeting.attend()

    def before_code_of(self, *components: object) -> None:
        """Note the weights if any of these functions or objects is the user's, whose code may change them."""
        if self._meeting is not None and self.settings.enabled and any(map(is_users, components)):
            self._tensors_saved = None
            if self._weights is None:
                self._weights = self._entries_of_weights()

    def count_step(self) -> None:
        """Count the update that has just been made."""
        self.engine.is_whole = True
        self.progress = Progress(self.progress.epochs_begun, self.progress.epochs_ended, "after_train_iter")
        self._accept_weights()
        self.note()

    def take_turns(self, turn: str, hooks: Sequence[Hook], call: Callable[[Hook], None]) -> None:
        """`call` each of the `hooks` that has not had this `turn` since the latest step, here or before a resume."""
        for key, hook in by_key(self.trainer.hooks).items():
            if any(hook is one for one in hooks) and f"{turn} {key}" not in self.progress.turns:
                self.progress.turns.append(f"{turn} {key}")
                metric_values = self.trainer.metric_values
                call(hook)
                # An evaluation calls the other hooks too, and the rewards.
                self.note(key if self.trainer.metric_values is metric_values else None)

    def note(self, only_hook: str | None = None) -> None:
        """Take the snapshot that a failure will save. With the key of `only_hook`, no other state has changed."""
        if self.settings.enabled:
            self._unsaved = self._snapshot(only_hook)

    def end_step(self, is_due: bool) -> None:
        """Save if that `is_due`, if it is time to, or if a signal has come, after which the run is interrupted."""
        assert self._meeting is not None
        minutes = self.settings.minutes
        is_overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        signal_number, is_overdue = self._meeting.attend(self._requests.received, is_overdue)
        self.progress.stage = None
        self.progress.is_stopped = False
        self._accept_weights()
        if self._unsaved is not None:
            self._unsaved = replace(self._unsaved, progress=self._progress_as_json())
        if signal_number:
            announce(signal_number, self.settings.enabled)
        if self.settings.enabled and (is_due or is_overdue or signal_number):
            is_asked_for = is_due or (is_overdue and minutes != DEFAULT_MINUTES)
            self._save(self._snapshot(), is_interim=not is_asked_for)
        if signal_number:
            raise Interrupted(signal_number)

    def save(self) -> Path:
        """Save the run as it is now, and return the checkpoint's folder."""
        self.meet()
        return self._save(self._snapshot(), is_interim=False)

    def _save(self, snapshot: Snapshot, is_interim: bool, least_kept: int = 1) -> Path:
        self._unsaved = None  # A save that fails is not tried again, since the ranks may have left it at any point.
        has_tensors = self._tensors_saved == snapshot.step
        path = self.checkpointer.save(snapshot, is_interim, has_tensors, least_kept)
        self._tensors_saved = None if is_users(self.trainer) else snapshot.step
        self._saved_at = time.monotonic()
        self._accept_weights()
        return path

    def _snapshot(self, only_hook: str | None = None) -> Snapshot:
        trainer = self.trainer
        hooks = by_key(trainer.hooks)
        if only_hook in hooks and self._unsaved is not None:
            hook_states = {**self._unsaved.hooks, **states_of({only_hook: hooks[only_hook]})}
            component_states = self._unsaved.components
        else:
            hook_states = states_of(hooks)
            component_states = states_of(self.checkpointer.stateful_components)
        return Snapshot(trainer.step, self._progress_as_json(), hook_states, component_states, trainer.log.size)

    def _progress_as_json(self) -> str:
        trainer = self.trainer
        entries = asdict(self.progress)
        entries["acted"] = [key for key, hook in by_key(trainer.hooks).items() if hook.acted_at == trainer.step]
        names = ("train_outputs", "metric_values", "evaluated_step") if self.progress.stage else ()
        entries["results"] = {name: getattr(trainer, name) for name in names}
        return json.dumps(entries, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))

    def _accept_weights(self) -> None:
        """Take the weights as they are for those of the snapshot. All ranks are at the same point of the run."""
        self._weights = None
        if is_users(self.trainer) and self.settings.enabled:  # Any of its methods may be the next to run.
            self._weights = self._entries_of_weights()

    def _entries_of_weights(self) -> Tensor:
        strategy = self.engine.strategy
        return spaced_entries(strategy, [name for name, tensor in strategy.held().items() if tensor.requires_grad])

    def _is_whole(self) -> bool:
        if not self.engine.is_whole:
            return False
        with suppress(RuntimeError):  # The device itself may have failed.
            return self._weights is None or torch.equal(self._weights, self._entries_of_weights())
        return False

    def _rescue(self, error: BaseException) -> Exception:
        """Save the latest snapshot if all ranks, which have met, have the weights for it. Return the first failure."""
        failure = first_failure(error)
        snapshot = self._unsaved
        steps = set(distributed.gather(snapshot.step if snapshot and self._is_whole() else None))
        if snapshot is not None and steps == {snapshot.step}:
            try:
                # The weights may have diverged, so they must not displace the only checkpoint that is sound.
                path = self._save(snapshot, is_interim=True, least_kept=2)
            except (RuntimeError, TrainingError, UserError) as problem:
                warn(f"step {snapshot.step} could not be saved before the run stopped: {problem}")
            else:
                with suppress(OSError):  # The failure may be that the terminal is gone.
                    say(f"step {snapshot.step} is saved in {path}")
        return failure

    def _advice_after_nan(self) -> str:
        path = self.checkpointer.latest_path
        if path is None:
            return "No step has been saved. Correct the rows or lower train.optimizer.lr, and run again."
        overrides = resume_from.overrides(path, self.checkpointer.folder.path)
        return (
            f"To go on after correcting or removing rows, or with a lower train.optimizer.lr, add: {overrides}\n"
            "If sound rows fail too, the weights have diverged. Then name an earlier checkpoint, or start anew."
        )
