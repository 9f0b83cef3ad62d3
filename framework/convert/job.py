"""`Job`: a peer's settings, the config that they become, and an account of which have been used."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.config import Config
from framework.config.lora import split_commas
from framework.config.peer_keys import NOT_NEEDED, SAME_VALUE
from framework.core import UserError

LLAMA_FACTORY = "LLaMA-Factory"
SWIFT = "ms-swift"
TRL = "TRL"


@dataclass
class Job:
    """A peer's job while it is converted.

    Attributes:
        path: The file that it came from.
        peer: The tool that it was written for.
        kind: What it trains, in the peers' words, such as `sft`, `pt`, `dpo` or `rm`.
        given: The settings that the file gives, with their secrets hidden.
        defaults: The peer's defaults, where they matter and differ from ours.
        is_megatron: Whether it is for ms-swift's `megatron` command, whose defaults and layer names are its own.
        processes: The number of processes, if the file says.
        environment: The variables that the file sets.
        taken: The names of the settings that have been dealt with.
        notes: What will differ, and is no single setting's fault.
    """

    path: Path
    peer: str
    kind: str
    given: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    is_megatron: bool = False
    processes: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    config: Config = field(default_factory=Config)
    taken: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    _reasons: dict[str, str] = field(default_factory=dict)

    def take(self, *names: str) -> Any:
        """Return the value of the first of these settings that is given, or else its default, or else None."""
        self.taken.update(names)
        values = [settings.get(name) for settings in (self.given, self.defaults) for name in names]
        return next((value for value in values if value is not None), None)

    def number(self, *names: str) -> Any:
        """Return what `take` does, which must be a number or None. A whole number becomes an int."""
        value = self.take(*names)
        with suppress(ValueError):
            value = float(value) if isinstance(value, str) else value
        if value is not None and not (type(value) is int or (type(value) is float and math.isfinite(value))):
            name = next(name for name in names if name in self.given)
            raise UserError(f"{self.path}: {name} is {value!r}. Write a number there.")
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def items(self, *names: str) -> list[Any]:
        """Return what `take` does as a list. Text is split at its commas."""
        value = self.take(*names)
        if value is None:
            return []
        items: list[object] = []
        for one in value if isinstance(value, list) else [value]:
            items += split_commas(one) if isinstance(one, str) else [one]
        return items

    def put(self, key: str, value: object) -> None:
        """Set a dotted key of the config, unless `value` is None."""
        if value is not None:
            self.config.merge_from_dict({key: value})

    def carry(self, *names: str) -> None:
        """Copy a setting, which may have several `names`, to the key that `SAME_VALUE` gives for it."""
        self.put(SAME_VALUE[names[0]], self.take(*names))

    def leave(self, name: str, reason: str) -> None:
        """Record that a setting is not carried over, and why."""
        self.taken.add(name)
        self._reasons[name] = reason

    @property
    def not_carried(self) -> list[str]:
        """A line for each setting that asks for something which the config does not do."""
        names = [name for name in self._unused if name not in NOT_NEEDED] + list(self._reasons)
        values = {**self.defaults, **self.given}
        return [
            f"{name}: {json.dumps(values.get(name), ensure_ascii=False, default=str)}"
            + (f" ({self._reasons[name]})" if name in self._reasons else "")
            for name in names
        ]

    @property
    def not_needed(self) -> list[str]:
        """The names of the settings that have no use here."""
        return [name for name in self._unused if name in NOT_NEEDED]

    @property
    def _unused(self) -> list[str]:
        return [name for name, value in self.given.items() if name not in self.taken and value is not None]
