"""Groups a validation set's rows by the columns of `evaluation.group_by`."""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from framework.core import ConfigError, suggest
from framework.data import Example
from framework.data.layouts.values import as_list, is_filled
from framework.data.readers.row import find_column

MAX_GROUPS = 100
_KEY = "evaluation.group_by"
_NO_VALUE = "none"


def row_groups(rows: Sequence[Example], columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Return a mask over `rows` for each value of each column, under the name `column/value`.

    A row with a list is in the group of each item. A column that none of the rows has gives no group.
    """
    groups: dict[str, np.ndarray] = {}
    for column in columns:
        members: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            found = find_column(row.columns, column)
            for value in as_list(found.value) if found and is_filled(found.value) else [_NO_VALUE]:
                members[value.strip() if isinstance(value, str) else json.dumps(value)].append(index)
            if len(members) > MAX_GROUPS:
                raise ConfigError(f"{_KEY}: '{column}' has over {MAX_GROUPS} values. Name a column that has fewer.")
        for value in sorted(members) if members.keys() != {_NO_VALUE} else ():
            groups[f"{column}/{value}"] = np.isin(np.arange(len(rows)), members[value])
    return groups


def check_groups(sets: Sequence[Sequence[Example]], columns: Sequence[str]) -> None:
    """Refuse a column that has too many values, or that no validation set has."""
    for column in columns:
        if not any([row_groups(rows, [column]) for rows in sets]):  # noqa: C419  (Every set is checked.)
            present = {name for rows in sets for row in rows[:1] for name in row.columns}
            raise ConfigError(f"{_KEY}: no validation row has a field '{column}'. {suggest(column, present)}")
