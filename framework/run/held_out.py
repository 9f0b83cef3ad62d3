"""Keeps the rows that `dataset.val_ratio` has held out of a run, for the runs that go on from it.

Drawn again from other rows or with another seed, they would include rows that its weights were trained on.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np

from framework.checkpoint import Checkpoint, CheckpointStore
from framework.checkpoint.store import read_state, work_dir_named
from framework.core import ConfigError, UserError, say
from framework.core.runtime import distributed
from framework.data import RunData
from framework.run.batches import PLACE_FILE, Place


def held_out_keys(data: RunData) -> np.ndarray:
    """Return what the held-out rows are known by. There are none without `dataset.val_ratio`."""
    if not (data.cfg.dataset.val_ratio and data.val):
        return np.zeros(0, np.int64)
    return np.unique(data.val[""].examples.column("group"))


def keep_held_out(data: RunData, own: CheckpointStore | None) -> bool:
    """Hold out the rows that the run of the checkpoint to go on from did, as far as they are still there.

    Args:
        data: The tokenized sets, which are changed.
        own: The work folder's checkpoints, unless its run will be overwritten.

    Returns:
        Whether the rows have been changed to those of one of the `own` checkpoints.
    """
    drawn = held_out_keys(data)
    if not len(drawn):
        return False
    keys, is_own = distributed.run_on_main(lambda: _recorded(own, data.cfg.train.resume_from))
    groups = data.rows.examples.column("group")
    is_held_out = np.isin(groups, keys)
    if not is_held_out.any() or is_held_out.all() or np.array_equal(keys, drawn):
        return False
    data.hold_out(np.flatnonzero(is_held_out))
    say("dataset.val_ratio: the rows that were held out before the checkpoint stay so, and no others are drawn")
    return is_own


def require_record(checkpoint: Checkpoint, data: RunData) -> None:
    """Refuse validation rows from `dataset.val_ratio` that the checkpoint's run is not known to have held out."""
    is_same_split = checkpoint.state["contents"].get("dataset.train") == data.train.fingerprint()
    recorded = Place.load(checkpoint.path).held_out if PLACE_FILE in checkpoint.state["files"] else np.zeros(0)
    if not (is_same_split or np.isin(held_out_keys(data), recorded).all()):
        raise ConfigError(
            f"dataset.val_ratio: it could draw rows that {checkpoint.path} was trained on. Set it to 0, and name rows "
            "that were never trained in dataset.val."
        )


def _recorded(own: CheckpointStore | None, resume_from: str | None) -> tuple[np.ndarray, bool]:
    """Return the keys, and whether they are from an `own` checkpoint. Damage is reported when the run resumes."""
    paths = own.paths() if own else []
    is_own = bool(paths)
    if not is_own and resume_from is not None:
        named = Path(resume_from).expanduser()
        paths = CheckpointStore(work_dir_named(named)).paths() or [named]
    for path in reversed(paths):
        with suppress(AttributeError, KeyError, OSError, TypeError, UserError, ValueError):
            if is_own and not read_state(path).get("is_continued"):
                break
            return Place.load(path).held_out, is_own
    return np.zeros(0, np.int64), False
