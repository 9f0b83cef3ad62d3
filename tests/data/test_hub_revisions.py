"""A hub's data set is the revision that its entry names, also when it comes from the cache."""

import re
from pathlib import Path

import pytest

from framework import UserError
from framework.data.readers.row import FieldNames
from framework.data.readers.sources import sources_of
from tests.support.runs import write_jsonl


@pytest.mark.slow
def test_a_cached_copy_of_another_revision_is_refused(hubs):
    def rows(revision):
        (source,) = sources_of({"name_or_path": "team/revised", "revision": revision}, "dataset.train")
        return [row.fields for row in source.read(FieldNames())]

    for revision in ("first", "second"):
        Path(revision).mkdir()
        write_jsonl(f"{revision}/train.jsonl", [{"text": revision}])
        hubs.publish("huggingface", "team/revised", revision, revision, kind="dataset")
    assert rows("second") == [{"text": "second"}]
    hubs.repositories.clear()
    with pytest.raises(UserError, match="may not be its revision 'first'") as caught:
        rows("first")
    assert rows(re.search(r"commit (\w+)", str(caught.value))[1]) == [{"text": "second"}]
