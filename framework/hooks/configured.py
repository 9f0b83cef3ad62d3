"""Builds the hooks that a config asks for."""

from framework.core.config.checker import Checker
from framework.core.config.lora import split_commas
from framework.core.config.resolved import RunConfig
from framework.hooks.base import HOOKS, Hook, Trainer, priority_value
from framework.hooks.checkpoint import CheckpointHook
from framework.hooks.evaluation import EvaluationHook
from framework.hooks.logger import LogHook, ProgressHook
from framework.hooks.summary import SummaryHook
from framework.hooks.tensorboard import TensorboardHook
from framework.hooks.trackers import TrackerHook
from framework.hooks.watchers import BestModelHook


def configured_hooks(cfg: RunConfig, has_validation: bool) -> list[Hook]:
    """Return the built-in hooks for the config's sections, followed by those of `train.hooks`."""
    logging, checkpoint, evaluation = cfg.train.logging, cfg.train.checkpoint, cfg.evaluation
    hooks = [LogHook(by_epoch=False, interval=logging.interval), ProgressHook(), SummaryHook()]
    if logging.tensorboard:
        hooks.append(TensorboardHook())
    hooks.extend(map(TrackerHook, dict.fromkeys(split_commas(logging.report_to))))
    hooks.append(CheckpointHook(checkpoint.period.by_epoch, checkpoint.period.interval))
    if has_validation:
        hooks.append(EvaluationHook(evaluation.period.by_epoch, evaluation.period.interval, evaluation.at_start))
    if checkpoint.best is not None:
        hooks.append(BestModelHook(checkpoint.best.metric_key, checkpoint.best.rule))
    checker = Checker()
    for index, section in enumerate(cfg.to_dict()["train"]["hooks"]):
        priority = section.pop("priority")
        with checker.at(f"train.hooks[{index}]"):
            hook = HOOKS.build_from_cfg(section)
            if priority is not None:
                hook.PRIORITY = priority
            priority_value(hook.PRIORITY)
            hooks.append(hook)
    checker.finish()
    return hooks


def finish_stopped_run(trainer: Trainer) -> None:
    """Log, evaluate and save the last step, if `trainer.stop` came after the turn of the hooks that do so."""
    late = [hook for hook in trainer.hooks if getattr(hook, "acted_at", None) not in (None, trainer.step)]
    for hook in late:
        hook.after_train_iter(trainer)
    if trainer.checkpointer.saved_step != trainer.step or any(hook.acted_at == trainer.step for hook in late):
        trainer.save_checkpoint()


def sort_hooks(hooks: list[Hook]) -> None:
    """Sort by priority. Hooks of equal priority keep their order."""
    hooks.sort(key=lambda hook: priority_value(hook.PRIORITY))
