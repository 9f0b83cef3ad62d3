"""The methods of other libraries' trainers: those of ModelScope's that are called here, and those that are refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from framework.core import ConfigError
from framework.core.user_code import functions_of, is_users, names_in

# What takes the place of each group of methods that ModelScope, transformers, TRL or ms-swift would call on a trainer.
_OF_TRAINERS = {
    "Register a loss in LOSSES and name it in train.loss, or override Objective.loss": (
        *("compute_loss", "compute_loss_func", "_compute_loss", "loss_func", "concatenated_forward"),
        *("get_batch_loss_metrics", "get_batch_logps", "dpo_loss", "kto_loss", "cpo_loss", "simpo_loss"),
        *("odds_ratio_loss", "compute_preference_loss", "generalized_jsd_loss"),
    ),
    "Override create_optimizer_and_scheduler": ("create_optimizer", "create_scheduler", "build_lr_scheduler"),
    "Set the section preprocessor, or register a row layout in LAYOUTS": (
        *("build_preprocessor", "get_preprocessors", "get_data_collator", "tokenize_row", "_prepare_inputs"),
    ),
    "Pass the rows as train_dataset or eval_dataset, or override Objective.prepare_dataset": (
        *("build_dataset", "build_dataset_from_cfg", "to_task_dataset", "_prepare_dataset"),
    ),
    "Set train.dataloader or evaluation.dataloader, or override Objective.epoch_rows": (
        *("get_train_dataloader", "get_eval_dataloader", "get_eval_data_loader", "_build_dataloader_with_dataset"),
        *("_get_train_sampler", "_get_eval_sampler"),
    ),
    "Override train_step": ("training_step", "train_loop", "_inner_training_loop"),
    "Override evaluation_step, or register a metric in METRICS": (
        *("prediction_step", "evaluation_loop", "compute_metrics"),
    ),
    "Override build_model": ("model_init", "call_model_init"),
    "Override to_parallel": ("_wrap_model", "init_dist"),
    "Override save_checkpoint": ("_save_checkpoint",),
    "Call register_hook, or set train.hooks": ("register_optimizers_hook", "register_hook_from_cfg"),
    "Register a reward function in REWARDS": ("_calculate_rewards", "_generate_and_score_completions"),
}
OF_TRAINERS = {name: advice for advice, names in _OF_TRAINERS.items() for name in names}
OF_HOOKS = {
    theirs: f"Name it {ours}, which takes the trainer"
    for theirs, ours in {
        "on_init_end": "after_init",
        "on_train_begin": "before_run",
        "on_train_end": "after_run",
        "on_epoch_begin": "before_train_epoch",
        "on_epoch_end": "after_train_epoch",
        "on_step_begin": "before_train_iter",
        "on_step_end": "after_train_iter",
        "on_log": "after_train_iter",
        "on_evaluate": "after_val",
        "on_prediction_step": "after_val_iter",
    }.items()
}


def refuse_uncalled(cls: type, advice_by_name: Mapping[str, str]) -> None:
    """Raise a ConfigError if the user's class defines one of these methods, and none of its other methods calls it."""
    classes = list(filter(is_users, cls.__mro__))
    used = {name for method in functions_of(cls) for name in names_in(method.__code__) if name != method.__name__}
    problems = [
        f"{base.__name__}.{name}: another library calls this method, and Espalier never would. {advice_by_name[name]}."
        for base in classes
        for name in base.__dict__
        if name in advice_by_name and name not in used and callable(getattr(cls, name)) and name not in _ours(cls)
    ]
    if problems:
        raise ConfigError(problems)


def _ours(cls: type) -> set[str]:
    return {name for base in cls.__mro__ if not is_users(base) for name in base.__dict__}


@dataclass(frozen=True)
class OwnOptimizers:
    """What a subclass's `create_optimizer_and_scheduler` has returned.

    Attributes:
        optimizer: The optimizer.
        scheduler: Its scheduler, or None for the config's.
        by_epoch: Whether that scheduler moves once an epoch, as it does in ModelScope unless its options say otherwise.
    """

    optimizer: Optimizer
    scheduler: LRScheduler | None
    by_epoch: bool

    @staticmethod
    def of(returned: Any) -> "OwnOptimizers":
        """Check the method's result: an optimizer, a scheduler, and optionally the options of each."""
        method = "create_optimizer_and_scheduler"
        parts = list(returned) if isinstance(returned, tuple | list) else []
        if len(parts) not in (2, 4) or not isinstance(parts[0], Optimizer):
            raise ConfigError(
                f"{method}: it returned {returned!r:.60}. Return (optimizer, scheduler or None, {{}}, {{}})."
            )
        optimizer = parts[0]
        scheduler, optimizer_options, scheduler_options = [*parts[1:], None, None][:3]
        scheduler_options = dict(scheduler_options or {})
        by_epoch = scheduler_options.pop("by_epoch", True) if scheduler is not None else False
        for section, options in (("optimizer", optimizer_options), ("lr_scheduler", scheduler_options)):
            if options:
                raise ConfigError(
                    f"{method}: it returns the option '{next(iter(options))}', which only the config can set. Move it "
                    f"to train.{section}.options."
                )
        return OwnOptimizers(optimizer, scheduler, bool(by_epoch))
