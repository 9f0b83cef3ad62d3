"""What the model is shown of a tool's result."""

import dataclasses
import datetime
import decimal
import itertools
import json
import sqlite3
import time

import numpy as np
import pandas as pd
import pydantic
import pytest
import torch

from framework.core import StepNotTaken
from framework.rl.calling.result_json import JsonValues
from tests.rl.test_faults import calls_of, table_with


@dataclasses.dataclass
class Item:
    tags: set


class Order(pydantic.BaseModel):
    day: datetime.date


def rows(statement):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute(statement)


async def stream():
    yield np.int64(1)
    yield "b"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: rows("select 1 a, 'é' b").fetchall(), [{"a": 1, "b": "é"}]),
        (lambda: rows("select 1 a, 2 a"), [[1, 2]]),
        (lambda: (number for number in range(3)), [0, 1, 2]),
        (lambda: [{"type": "text", "text": "a", "id": 1}], [{"type": "text", "text": "a", "id": 1}]),
        (stream, [1, "b"]),
        (lambda: [np.int64(3), np.float32(0.1), np.bool_(True), np.eye(2)], [3, 0.1, True, [[1, 0], [0, 1]]]),
        (lambda: torch.arange(3), [0, 1, 2]),
        (lambda: [set("dcba"), {10, 9}, {1, "a"}], [["a", "b", "c", "d"], [9, 10], ["a", 1]]),
        (lambda: [Item(set("ba")), Order(day="2020-01-02")], [{"tags": ["a", "b"]}, {"day": "2020-01-02"}]),
        (lambda: {(1, 2): decimal.Decimal("1.50"), 3: b"ab"}, {"[1, 2]": "1.50", "3": "ab"}),
        (lambda: pd.DataFrame({"a": [1, 2], "b": [0.5, None]}), [{"a": 1, "b": 0.5}, {"a": 2, "b": None}]),
        (lambda: pd.DataFrame({"k": [7, 7], "n": [1, 2]}).groupby("k").sum(), [{"k": 7, "n": 3}]),
        (lambda: pd.Series({"x": 1}), {"x": 1}),
    ],
)
def test_a_result_is_written_as_json(make, expected):
    (episode,) = table_with(lambda text: make()).play(calls_of("a")).episodes
    assert json.loads(episode.messages[1]["content"]) == expected


def test_a_list_of_text_parts_is_shown_as_its_text():
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "room"}]
    (episode,) = table_with(lambda text: parts).play(calls_of("a")).episodes
    assert episode.messages[1]["content"] == "a room"


def test_an_endless_generator_is_cut():
    assert "left out" in JsonValues().of(itertools.repeat("a" * 1000))[-1]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (lambda text: {"found": [object()]}, "class object, which has no text"),
        (lambda text: [{"type": "image", "image": "room.png"}], "only text can be shown"),
        (lambda text: (time.sleep(0.05) for _ in range(100)), "TimeoutError"),
    ],
)
def test_a_result_that_cannot_be_written_down_in_time_or_at_all_is_a_fault(body, named):
    with pytest.raises(StepNotTaken, match=named):
        table_with(body, timeout=0.2).play(calls_of("a"))
