"""The metric that compares the calls in generated turns with those of the rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from framework.data import Batch
from framework.data.layouts.messages import Message
from framework.metrics.answers import answered_rows
from framework.metrics.base import METRICS, Metric


@METRICS.register_module(module_name="tool-calls")
class ToolCalls(Metric):
    """Reports how often a turn calls the right tools with the right arguments, and calls none where none belongs.

    Every trained turn of a row is answered, each after the row's own earlier turns.
    """

    directions = MappingProxyType({"tool_calls/unreadable": "min", "tool_calls/*": "max"})
    needs_text = True
    needs_turns = True
    reads = "logps"

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.turns: dict[str, float] = defaultdict(float)

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        for row, turns in zip(answered_rows(inputs), outputs["turns"], strict=True):
            for turn in turns:
                for name, is_so in _verdicts(turn["reply"], turn["target"]).items():
                    self.sums[name] += row.weight * is_so
                    self.turns[name] += row.weight

    def evaluate(self) -> dict[str, float]:
        return {f"tool_calls/{name}": self.sums[name] / self.turns[name] for name in sorted(self.turns)}


def _verdicts(reply: Message, target: Message) -> dict[str, bool]:
    """Judge one turn. Calls may come in any order."""
    made = _calls(reply)
    wanted = _calls(target)
    is_unreadable = bool(reply.get("call_error"))
    is_right = made == wanted and not is_unreadable
    verdicts = {"accuracy": is_right, "unreadable": is_unreadable}
    if not wanted:
        return verdicts | {"no_call": is_right}
    made_names, wanted_names = (sorted(name for name, _ in calls.elements()) for calls in (made, wanted))
    return verdicts | {"right_tool": made_names == wanted_names, "right_arguments": is_right}


def _calls(message: Message) -> Counter[tuple[str, str]]:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return Counter((one["name"], json.dumps(_canonical(one["arguments"]), sort_keys=True)) for one in functions)


def _canonical(value: object) -> object:
    """Write 2.0 as 2, since JSON has one kind of number."""
    if isinstance(value, Mapping):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
