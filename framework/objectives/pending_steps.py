"""The steps of online training that `train.rollout.lag` samples ahead, and their files in a checkpoint."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from framework.checkpoint import Checkpoint
from framework.core import UserError, warn
from framework.core.files import write_text
from framework.core.runtime import distributed
from framework.core.secret import scrubbed
from framework.data import Example, RowFlag, TokenSequence
from framework.engine import Step
from framework.losses import PolicyTotals
from framework.objectives.policy_step import PolicyTargets
from framework.rl.records import without_credentials
from framework.rl.routing import SampledRoutes

STATE_FILE = "pending.json"
ARRAYS_FILE = "pending.safetensors"
_Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class SampledStep:
    """A step whose rows are episodes, the lines of its file of rollouts, and the rows that have `SampledRoutes`."""

    step: Step
    lines: Sequence[dict[str, Any]]
    routed: Sequence[Example] = ()


@dataclass(frozen=True)
class _Pending:
    prompts_hash: str
    sampled: SampledStep


class PendingSteps:
    """Holds what has been sampled for a step until the next one begins, since a failure saves the run as before it.

    Steps count from 0. All ranks make the same calls.

    Attributes:
        next_rows: The prompts of the step after the one under way.
    """

    def __init__(self) -> None:
        self.next_rows: Sequence[Example] = ()
        self._by_step: dict[int, _Pending] = {}

    def put(self, step: int, prompts: Sequence[Example], sampled: SampledStep) -> None:
        """Keep what was sampled for the `prompts` of `step`.

        Token ids that spell a credential must not be saved. Such a step is dropped here and not when a checkpoint is
        written, so that a run gives the same result whether or not it is resumed.
        """
        self._by_step.pop(step, None)
        if place := distributed.run_on_main(lambda: _place_of_credential(sampled.lines)):
            warn(
                f"train.rollout.lag: an episode of {place} quotes a credential, which no checkpoint may hold. Its "
                "step is sampled again when it begins. To save that time, keep credentials out of prompts and results."
            )
        else:
            self._by_step[step] = _Pending(_hash_of(prompts), sampled)

    def get(self, step: int, prompts: Sequence[Example]) -> SampledStep | None:
        """Return what was sampled for `step`, unless that was for other `prompts`, and forget all other steps."""
        pending = self._by_step.get(step)
        self._by_step = {step: pending} if pending else {}
        if pending and pending.prompts_hash == _hash_of(prompts):
            return _with_images(pending.sampled, prompts)
        if step:
            warn(
                f"train.rollout.lag: no episodes from the step before fit the rows and settings of step {step + 1}, "
                "so it samples its own with the present weights."
            )
        return None

    def save(self, folder: Path, step: int) -> None:
        """Write what was sampled for `step` into the folder of the checkpoint from which that step goes on."""
        if step not in self._by_step:
            return
        pending = self._by_step[step]
        saved = pending.sampled.step
        arrays: _Arrays = {}
        state = {
            "prompts_hash": pending.prompts_hash,
            "rows": [_row_as_json(row, str(index), arrays) for index, row in enumerate(saved.rows)],
            "totals": asdict(saved.totals),
            "updates": saved.updates,
            "metrics": dict(saved.metrics),
            "lines": [without_credentials(line) for line in pending.sampled.lines],
        }
        if routed := pending.sampled.routed:
            state["routed"] = [_row_as_json(row, f"routed{index}", arrays) for index, row in enumerate(routed)]
        write_text(folder / STATE_FILE, json.dumps(state, default=str))
        try:
            save_file(arrays, folder / ARRAYS_FILE)
        except SafetensorError as error:  # Only an OSError reaches the other ranks.
            raise OSError(str(error)) from None

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Hold what this checkpoint holds, and nothing else."""
        self._by_step = {}
        if checkpoint is None or STATE_FILE not in checkpoint.state["files"]:
            return
        state, arrays = distributed.run_on_main(lambda: _read(checkpoint.path))
        rows = [_row_from_json(entry, str(index), arrays, PolicyTargets) for index, entry in enumerate(state["rows"])]
        routed = [
            _row_from_json(entry, f"routed{index}", arrays, SampledRoutes)
            for index, entry in enumerate(state.get("routed", ()))
        ]
        totals = PolicyTotals(**state["totals"] | {"labels": tuple(state["totals"]["labels"])})
        step = Step(rows, totals, updates=state["updates"], metrics=state["metrics"])
        sampled = SampledStep(step, state["lines"], routed)
        self._by_step[checkpoint.state["step"]] = _Pending(state["prompts_hash"], sampled)


def _with_images(sampled: SampledStep, prompts: Sequence[Example]) -> SampledStep:
    """Give the episodes their prompts' images, which a checkpoint does not hold."""
    images = {prompt.row: prompt.images for prompt in prompts}
    if not any(images.values()):
        return sampled

    def shown(rows: Sequence[Example]) -> list[Example]:
        return [
            replace(row, answers=[[replace(sequence, images=images[row.row]) for sequence in row.sequences]])
            for row in rows
        ]

    return replace(sampled, step=replace(sampled.step, rows=shown(sampled.step.rows)), routed=shown(sampled.routed))


def _hash_of(prompts: Sequence[Example]) -> str:
    described = [(row.row, row.weight, row.sequences[0].content_keys.tolist(), dict(row.extras)) for row in prompts]
    return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()


def _place_of_credential(lines: Sequence[dict[str, Any]]) -> str | None:
    quoting = (line for line in lines if without_credentials(line)["messages"] != line["messages"])
    return next((line["place"] for line in quoting), None)


def _read(folder: Path) -> tuple[dict[str, Any], _Arrays]:
    try:
        return json.loads((folder / STATE_FILE).read_bytes()), load_file(folder / ARRAYS_FILE)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder} was removed while it was read ({error}). Take the run's newest one.") from None


def _row_as_json(row: Example, key: str, arrays: _Arrays) -> dict[str, Any]:
    """Return an episode's row without its arrays, which are added to `arrays` under names that begin with `key`."""
    for turn, sequence in enumerate(row.sequences):
        arrays[f"{key}.{turn}.input_ids"] = sequence.input_ids
        arrays[f"{key}.{turn}.trained"] = sequence.trained
    plain_targets = {}
    assert row.targets is not None
    for name in (field.name for field in fields(row.targets)):
        value = getattr(row.targets, name)
        if isinstance(value, np.ndarray):
            arrays[f"{key}.{name}"] = np.ascontiguousarray(value)
        else:
            plain_targets[name] = None if value is None else float(value)
    return {
        "row": int(row.row),
        "place": scrubbed(row.place),
        "weight": float(row.weight),
        "turns": len(row.sequences),
        "targets": plain_targets,
    }


def _row_from_json(
    entry: dict[str, Any], key: str, arrays: _Arrays, kind: type[PolicyTargets | SampledRoutes]
) -> Example:
    turns = range(entry["turns"])
    sequences = [TokenSequence(arrays[f"{key}.{turn}.input_ids"], arrays[f"{key}.{turn}.trained"]) for turn in turns]
    names = [field.name for field in fields(kind) if f"{key}.{field.name}" in arrays]
    targets = kind(**entry["targets"] | {name: arrays[f"{key}.{name}"] for name in names})
    return Example(
        entry["row"], entry["place"], [sequences], targets=targets, remarks=RowFlag.SAMPLED, weight=entry["weight"]
    )
