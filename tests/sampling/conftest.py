import functools
import json
from pathlib import Path

import pytest

from framework import Config
from tests.support import tiny
from tests.support.rows import tokenizer_for
from tests.support.runs import write_jsonl


@pytest.fixture(scope="session")
def templated(tmp_path_factory):
    """The folder of a tiny model with one of TRL's chat templates."""

    @functools.cache
    def folder(template):
        tokens = tokenizer_for(template)
        return tiny.save(tmp_path_factory.mktemp(template), tokens=tokens, vocab_size=len(tokens))

    return folder


@pytest.fixture
def sample(saved, espalier):
    """Writes a config, runs `espalier sample`, and returns the summary, the lines and stderr."""

    def run(rows, *arguments, replies=None, options=None, status=0, output="out.jsonl"):
        cfg = Config(
            {
                "device": "cpu",
                "model": {"name_or_path": saved()},
                "dataset": {"train": write_jsonl("rows.jsonl", rows)},
                "train": {"type": "grpo-trainer", "work_dir": "run", "rewards": ["exact-match"]},
            }
        )
        cfg.merge_from_dict(options or {})
        cfg.dump("job.json")
        if replies is not None:
            pairs = replies.items() if isinstance(replies, dict) else replies
            lines = [{"row": row, "replies": texts} for row, texts in pairs]
            arguments += ("--replies", write_jsonl("replies.jsonl", lines))
        found, printed, errors = espalier("sample", "job.json", "--output", output, *arguments)
        assert found == status, errors
        if status:
            return errors
        return json.loads(printed), list(map(json.loads, Path(output).read_text().split("\n")[:-1])), errors

    return run
