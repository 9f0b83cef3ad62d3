"""Makes the environment in which every Python process has a simulated card."""

import os
from collections.abc import Mapping
from pathlib import Path

from tests.simulator import native
from tests.simulator.cards import CARD_VARIABLE, COUNT_VARIABLE, MEMORY_VARIABLE

_STARTUP = Path(__file__).absolute().with_name("startup")
_CHECKOUT = _STARTUP.parents[2]


def environment(
    card: str, base: Mapping[str, str] = os.environ, devices: int | None = None, memory: int | None = None
) -> dict[str, str]:
    """Return the variables `base`, and those that give a process `devices` such cards of `memory` bytes each."""
    variables = dict(base)
    variables[CARD_VARIABLE] = card
    variables[native.CACHE_VARIABLE] = str(native.cache_folder())
    if devices is not None:
        variables[COUNT_VARIABLE] = str(devices)
    if memory is not None:
        variables[MEMORY_VARIABLE] = str(memory)
    paths = [str(_STARTUP), *base.get("PYTHONPATH", "").split(os.pathsep), str(_CHECKOUT)]
    variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(path for path in paths if path))
    return variables
