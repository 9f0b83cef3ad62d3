import io
import json
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.runs import user, write_jsonl

pytestmark = pytest.mark.usefixtures("no_weights")

ROWS = [
    {"prompt": "x" * 100, "chosen": "A", "rejected": "B"},
    {"prompt": "你好", "chosen": "[red]好\x1b[2J", "rejected": "B"},
]


def test_json_has_a_line_for_every_row(command):
    status, out, _ = command(
        "preview", write_jsonl("rows.jsonl", ROWS), "--json", "preprocessor.max_length=60", "preprocessor.overflow=drop"
    )
    dropped, kept = map(json.loads, out.splitlines())
    assert (status, dropped["row"], dropped.keys()) == (0, 1, {"row", "dropped"})

    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template([user("你好")], add_generation_prompt=True)["input_ids"]
    answers = [tokenizer.encode(ROWS[1][side] + "<|im_end|>\n") for side in ("chosen", "rejected")]
    sequences = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for answer in answers]
    assert kept == {"row": 2, "sequences": sequences}
    assert not Path("run").exists()


def test_text_marks_the_trained_tokens_and_says_what_is_dropped(command):
    _, out, err = command(
        "preview", write_jsonl("rows.jsonl", ROWS), "preprocessor.max_length=60", "preprocessor.overflow=drop"
    )
    assert "assistant\n⟦[red]好\\x1b[2J<|im_end|>\n⟧" in out
    assert "dropped rows.jsonl, line 1" in out
    assert "1 dropped" in err


def test_a_terminal_without_unicode_gets_escapes(command, monkeypatch):
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert command("preview", write_jsonl("rows.jsonl", ROWS))[0] == 0
    assert rb"\u4f60\u597d" in screen.buffer.getvalue()


def test_equal_answers_are_pointed_out(command):
    _, _, err = command("preview", write_jsonl("rows.jsonl", [ROWS[1], ROWS[1] | {"chosen": "B"}]))
    assert "both answers are the same, first at rows.jsonl, line 2" in err
