"""What a watched result of evaluation is made from, and which way it is better."""

import hashlib
import json
from dataclasses import dataclass

from framework.core.user_code import describe_code, describe_evaluation_code, describe_helpers, is_users
from framework.hooks.trainer_protocol import Trainer
from framework.metrics.directions import USUAL, Direction, declared_name


@dataclass(frozen=True)
class Watched:
    """Describes one result. Its values can be compared only as long as nothing that it is made from changes.

    Attributes:
        direction: Which way it is better, or None if nothing says so.
        validation: The fingerprint of each validation set that it may depend on, by its name.
        sources: A hash of each metric that may give it, and of the user's code that evaluates.
    """

    direction: Direction | None
    validation: dict[str, str]
    sources: list[str]


def describe_result(trainer: Trainer, key: str) -> Watched:
    """Describe the result `key` of the trainer's evaluations."""
    cfg = trainer.cfg
    directions: list[Direction | None] = []
    declaring = []
    silent = []
    for index, section in enumerate(cfg.evaluation.metrics):
        metric = trainer.objective.build_metric(section)
        declared = getattr(metric, "directions", {})
        generation = cfg.safe_get("evaluation.generation") if getattr(metric, "needs_text", False) else None
        members = list(getattr(metric, "members", {}).values()) or [metric]
        code = describe_code(*members) | describe_evaluation_code(*members) | describe_helpers(*members)
        source = _hash([cfg.safe_get(f"evaluation.metrics[{index}]"), generation, code])
        if (name := declared_name(key, declared)) is not None:
            directions.append(declared[name])
            declaring.append(source)
        elif not declared or any(map(is_users, members)):
            silent.append(source)
    for table in (getattr(trainer.objective.criterion, "directions", {}), USUAL):
        if (name := declared_name(key, table)) is not None:
            directions.append(table[name])
    sets = trainer.data.val
    # A named set's result depends on that set alone.
    names = [name for name in sets if key.startswith(f"{name}/")] or list(sets)
    is_loss = key.rpartition("/")[2] == "loss"
    objective = trainer.objective
    # A resume compares the rewards and the loss themselves, and not what they call.
    helpers = describe_helpers(objective.criterion, *objective.users_components())
    evaluating_code = _hash(describe_evaluation_code(trainer, objective) | helpers)
    return Watched(
        directions[0] if directions else None,
        {name: sets[name].fingerprint() for name in names},
        [evaluating_code, *(declaring or ([] if is_loss else silent))],
    )


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
