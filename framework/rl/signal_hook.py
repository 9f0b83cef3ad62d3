"""The hook that stops an online run which cannot learn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from framework.config import Rollout
from framework.core import TrainingError, warn
from framework.core.log import ROLLOUTS
from framework.hooks import Hook, Priority, Trainer

_SHORTER = (
    "Raise train.rollout.max_new_tokens, or turn reasoning off in preprocessor.chat_template_kwargs. If the model "
    "never ends an answer, train it with sft-trainer first."
)


@dataclass
class _Seen:
    """What a run's steps have shown so far.

    Attributes:
        steps: The number of steps.
        has_finished: Whether any turn of a completion has ended by itself.
        has_signal: Whether any step has trained on answers that differ in reward.
    """

    steps: int = 0
    has_finished: bool = False
    has_signal: bool = False


@dataclass(eq=False)
class SignalHook(Hook):
    """Fails a run that has learnt nothing after `train.rollout.patience` steps or at its end, before it is exported.

    A run that has had a signal once has learnt, even if all its answers earn the same later.

    Attributes:
        latest: Returns the lines of the step just taken.
    """

    PRIORITY = Priority.HIGHEST
    latest: Callable[[], Sequence[Mapping[str, Any]]]
    seen: _Seen = field(default_factory=_Seen)

    def before_run(self, trainer: Trainer) -> None:
        trainer.cleanup.push(partial(self._check_end, trainer))

    def after_train_iter(self, trainer: Trainer) -> None:
        metrics = trainer.train_outputs
        lines = self.latest()  # There are none if the run has resumed within this step's hooks.
        # Some losses also compare the completions of different prompts.
        is_ranked = any(line["advantage"] for line in lines) if lines else metrics.get("no_signal_share", 1) < 1
        # An agent that has ended a turn has acted, even if it is out of turns in the end.
        has_finished = metrics.get("truncated_share", 1) < 1 or any("turns" in line for line in lines)
        has_answer = has_finished or not lines or any(line["completion"].strip() for line in lines)
        has_update = metrics.get("reward_std", 0) > 0 and metrics.get("grad_norm") != 0
        self.seen.steps += 1
        self.seen.has_finished |= has_finished
        self.seen.has_signal |= is_ranked and has_answer and has_update

    def before_train_iter(self, trainer: Trainer) -> None:
        settings = _settings(trainer)
        if settings.patience is not None and self.seen.steps >= settings.patience and not self._has_learnt(settings):
            raise self._failure(trainer)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.seen)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seen = _Seen(**state_dict)

    def _check_end(self, trainer: Trainer, error_type: type[BaseException] | None, *details: object) -> None:
        settings = _settings(trainer)
        if error_type is not None or not self.seen.steps or settings.patience is None:
            return
        if not self._has_learnt(settings):
            raise self._failure(trainer)
        if not self.seen.has_finished:
            warn(f"every completion was truncated, so the rewards have judged only how answers begin. {_SHORTER}")

    def _has_learnt(self, settings: Rollout) -> bool:
        # A limit below the default has been chosen, perhaps to reward how a text begins.
        may_cut_off = settings.max_new_tokens < Rollout.max_new_tokens
        return self.seen.has_signal and (self.seen.has_finished or may_cut_off)

    def _failure(self, trainer: Trainer) -> TrainingError:
        if self.seen.has_finished:
            cause = "no completion that is trained has had a higher reward than another, so nothing was learnt"
            fix = (
                "Check the rewards with `espalier sample`. Use prompts that the model sometimes gets right and "
                "sometimes wrong, a reward that gives partial credit, or a higher train.rollout.num_generations."
            )
        else:
            cause = "every completion was truncated"
            cause += "" if self.seen.has_signal else ", and no answer that is trained has earned more than another"
            fix = _SHORTER
        steps = "its one step" if self.seen.steps == 1 else f"its {self.seen.steps:,} steps"
        return TrainingError(
            f"the run cannot learn, and is not exported: in {steps}, {cause}. The completions are in "
            f"{trainer.folder.path / ROLLOUTS}.\n{fix} With other settings, start anew with --overwrite.\n"
            "To go on as it is, as with a reward that is seldom earned, raise train.rollout.patience or set it to null."
        )


def _settings(trainer: Trainer) -> Rollout:
    assert trainer.cfg.train.rollout is not None
    return trainer.cfg.train.rollout
