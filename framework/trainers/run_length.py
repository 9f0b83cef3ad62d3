"""Which rows each step of a run gets, and how many steps there are."""

from framework.config.optimizing import steps_in
from framework.data import GlobalBatches
from framework.objectives import Objective


def plan_run(objective: Objective) -> tuple[GlobalBatches, int]:
    """Return the global batches of the training rows, and the number of steps after which the run ends."""
    train = objective.cfg.train
    rows = objective.data.train.examples
    global_batches = GlobalBatches(
        rows,
        train.dataloader.global_batch_size,
        train.dataloader.shuffle,
        train.seed,
        train.train_iters_per_epoch,
        objective.epoch_rows,
        rows.column("weight"),
    )
    limits = [train.max_iters]
    if train.max_epochs is not None:
        limits.append(steps_in(train.max_epochs, global_batches.steps_per_epoch))
    return global_batches, min(limit for limit in limits if limit is not None)
