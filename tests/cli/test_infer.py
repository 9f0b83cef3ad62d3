import io
import json
import sys
from pathlib import Path

import pytest

from framework import pipeline
from framework.core.console import printable
from tests.support.runs import assistant, chats, user, write_jsonl


@pytest.fixture
def answer(saved):
    pipe = pipeline("chat", saved(), max_new_tokens=12)
    return lambda *messages: pipe(list(messages))["message"]["content"]


@pytest.mark.slow
def test_a_chat_remembers_until_it_is_cleared(espalier, saved, answer, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("the\n\nrest\n/clear\nrest\n/exit\nplan\n"))
    status, out, _ = espalier("infer", saved(), "max_new_tokens=12", "--system", "Be brief.")
    system = {"role": "system", "content": "Be brief."}
    first = answer(system, user("the"))
    wanted = [first, answer(system, user("the"), assistant(first), user("rest")), answer(system, user("rest"))]
    assert (status, out) == (0, "".join(printable(text) + "\n" for text in wanted))


@pytest.mark.slow
def test_words_are_printed_before_the_answer_is_complete(make, espalier, monkeypatch):
    options = {"train.max_epochs": 60, "train.optimizer.lr": 0.01, "train.checkpoint.period.interval": 60}
    trainer = make("sft", [{"prompt": "go", "completion": "a b c"}], options)
    trainer.train()
    flushed = []
    monkeypatch.setattr("builtins.print", lambda text, **options: flushed.append(text))
    espalier("infer", trainer.work_dir, "--prompt", "go")
    assert [text.strip() for text in flushed if text.strip()] == ["a", "b", "c"]


@pytest.mark.slow
def test_a_file_of_training_rows_in_any_layout(espalier, saved, answer):
    rows = [*chats(2), {"instruction": "the", "input": "rest", "output": "x"}, {"prompt": "plan", "id": 7}]
    arguments = "infer", saved(), "max_new_tokens=12", "--input", write_jsonl("rows.jsonl", rows), "--batch-size", 3
    assert espalier(*arguments, "--output", "out.jsonl")[:2] == (0, "")
    asked = [*(row["messages"][:-1] for row in rows[:2]), [user("the\nrest")], [user("plan")]]
    lines = list(map(json.loads, Path("out.jsonl").read_text().split("\n")[:-1]))
    assert [line.pop("finish_reason") for line in lines] == ["length"] * 4  # The random model never stops so soon.
    assert lines == [{"input": row, "message": assistant(answer(*chat))} for row, chat in zip(rows, asked, strict=True)]
    assert "'out.jsonl' exists" in espalier(*arguments, "--output", "out.jsonl")[2]


@pytest.mark.parametrize(
    ("name", "content", "extra"),
    [("a.txt", "the\nrest\n", []), ("a.csv", "Id;Body\r\n1;the\r\n2;rest\r\n", ["--column", "body"])],
)
def test_a_file_is_embedded(name, content, extra, espalier, encoder):
    Path(name).write_text(content, encoding="utf-8-sig")
    _, out, _ = espalier("infer", encoder(), "--input", name, *extra)
    wanted = pipeline("sentence-embedding", encoder())(["the", "rest"])
    assert [json.loads(line)["text_embedding"] for line in out.splitlines()] == [
        one["text_embedding"].tolist() for one in wanted
    ]


def test_bad_rows_are_named_together_before_any_is_run(espalier, saved):
    data = write_jsonl("rows.jsonl", [{"prompt": "a"}, {"note": "b"}, {"prompt": "z" * 9000}, {"prompt": " "}])
    status, _, err = espalier("infer", saved(), "--input", data, "--output", "out.jsonl")
    assert status == 2
    assert "rows.jsonl, line 2: it has no field messages or" in err
    assert "rows.jsonl, line 3: the prompt has" in err
    assert "rows.jsonl, line 4: field 'prompt' is empty" in err
    assert not Path("out.jsonl").exists()
    Path("header.csv").write_text("id,prompt\n")
    assert "header.csv has no rows" in espalier("infer", saved(), "--input", "header.csv")[2]


@pytest.mark.parametrize("material", [{"passage": "the rest"}, {"choices": ["the", "rest"]}])
def test_what_a_question_is_about_is_not_left_out_unasked(material, espalier, saved):
    arguments = "infer", saved(), "max_new_tokens=1", "--input"
    status, _, err = espalier(*arguments, write_jsonl("rows.jsonl", [{"question": "plan", **material}]))
    assert status == 2
    assert f"would not see its field '{next(iter(material))}'" in err
    assert espalier(*arguments, "rows.jsonl", "--column", "question")[0] == 0
    assert espalier(*arguments, write_jsonl("whole.jsonl", [{"question": "plan the rest", **material}]))[0] == 0
