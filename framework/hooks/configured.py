"""Builds the hooks that a config asks for."""

from framework.config import Checker, RunConfig
from framework.config.lora import split_commas
from framework.hooks.base import HOOKS, Hook, priority_value
from framework.hooks.periodic import EvaluationHook, LogHook, SaveBeforeLastEvaluationHook
from framework.hooks.tensorboard import TensorboardHook
from framework.hooks.terminal import ProgressHook, SummaryHook
from framework.hooks.trackers import TrackerHook
from framework.hooks.watchers import BestModelHook


def configured_hooks(cfg: RunConfig, has_validation: bool) -> list[Hook]:
    """Return the built-in hooks for the config's sections, followed by those of `train.hooks`."""
    logging = cfg.train.logging
    checkpoint = cfg.train.checkpoint
    evaluation = cfg.evaluation
    hooks = [LogHook(by_epoch=False, interval=logging.interval), ProgressHook(), SummaryHook()]
    if logging.tensorboard:
        hooks.append(TensorboardHook())
    hooks.extend(map(TrackerHook, dict.fromkeys(split_commas(logging.report_to))))
    if has_validation and checkpoint.enabled:
        hooks.append(SaveBeforeLastEvaluationHook())
    if has_validation:
        hooks.append(EvaluationHook(evaluation.period.by_epoch, evaluation.period.interval, evaluation.at_start))
    if checkpoint.best is not None:
        hooks.append(BestModelHook(checkpoint.best.metric_key, checkpoint.best.rule))
    checker = Checker()
    for index, section in enumerate(cfg.train.hooks):
        arguments = dict(section)
        priority = arguments.pop("priority")
        with checker.at(f"train.hooks[{index}]"):
            hook = HOOKS.build_from_cfg(arguments)
            if priority is not None:
                hook.PRIORITY = priority
            priority_value(hook.PRIORITY)
            hooks.append(hook)
    checker.finish()
    return hooks
