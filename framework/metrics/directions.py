"""Whether a higher or a lower value of an evaluation's result is better."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Literal

Direction = Literal["max", "min"]
Directions = Mapping[str, Direction | None]
"""By a result's name or a pattern of names, which way is better. None says that neither is."""

# The results of the built-in losses, and names that mean the same wherever they come from.
USUAL: Directions = {
    "*loss": "min",
    "*ppl": "min",
    "accuracy": "max",
    "margin": "max",
    "rewards/accuracies": "max",
    "rewards/margins": "max",
    "rewards/chosen": "max",
    "rewards/rejected": "min",
    "logps/chosen": "max",
    "logps/rejected": "min",
}


def declared_name(key: str, directions: Directions) -> str | None:
    """Return the entry for the result `key`, before which the names of a validation set and of a size may stand."""
    parts = key.split("/")
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    return next((name for ending in endings for name in directions if fnmatchcase(ending, name)), None)
