"""`espalier infer --input`: its seeds, samples and ranks, and going on after a kill."""

import json
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

from framework import pipeline
from framework.core.partial_output import PartialOutput
from tests.support.ranks import ROOT, free_port
from tests.support.runs import Killed, user, write_jsonl

PROMPTS = [{"prompt": text} for text in ("the", "an is", "the", "rest other than", "plan")]


@pytest.fixture
def job(saved):
    rows = write_jsonl("rows.jsonl", PROMPTS)
    return "infer", saved(), "max_new_tokens=6", "temperature=1", "--input", rows, "--samples", "2"


def answers(text):
    return [json.loads(line)["message"]["content"] for line in text.split("\n")[:-1]]


@pytest.mark.slow_except("own")
@pytest.mark.parametrize(
    "extra", [[], ["repetition_penalty=1.2"], ["num_beams=2"]], ids=["own", "transformers", "beams"]
)
def test_a_sample_depends_on_the_seed_and_not_on_the_batch(extra, job, espalier):
    whole, singly, other = (espalier(*job, *extra, *more)[1] for more in ([], ["--batch-size", 1], ["--seed", 1]))
    assert whole == singly != other
    lines = [json.loads(line) for line in whole.split("\n")[:-1]]
    assert [(line["input"], line["sample"]) for line in lines] == [
        (row, sample) for row in PROMPTS for sample in (1, 2)
    ]
    texts = list(filter(None, answers(whole)))  # Two rows have the same prompt.
    assert len(set(texts)) == len(texts) > 5


def test_transformers_generate_draws_what_our_own_sampler_does(saved):
    pipe = pipeline("chat", saved(), max_new_tokens=8, temperature=0.8, top_k=20, seed=3)
    chats = [[user(row["prompt"])] for row in PROMPTS]
    assert pipe(chats, logits_processor=[lambda ids, scores: scores]) == pipe(chats) != pipe(chats, seed=4)


@pytest.mark.slow
@pytest.mark.parametrize("killed_in", ["append", "finish"])
def test_a_killed_job_goes_on_and_never_has_the_final_name(killed_in, job, espalier, monkeypatch):
    expected = espalier(*job)[1]
    job = *job, "--output", "out.jsonl", "--batch-size", 4
    stock = PartialOutput.append

    def kill(self, *arguments):
        if arguments:
            stock(self, *arguments)
        with self.lines.open("a") as file:
            file.write('{"half a li' if arguments else "")
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(PartialOutput, killed_in, kill)
        with pytest.raises(Killed):
            espalier(*job)
    assert not Path("out.jsonl").exists()
    for change, name in ((["--seed", 1], "--seed"), (["top_k=5"], "the options")):
        status, _, err = espalier(*job, *change)
        assert (status, name in err) == (2, True)
    status, _, err = espalier(*job, "--batch-size", 2)
    assert (status, f"going on after {2 if killed_in == 'append' else 5} rows" in err) == (0, True)
    assert Path("out.jsonl").read_bytes().decode() == expected
    assert sorted(path.name for path in Path().glob("*out*")) == ["out.jsonl"]


@pytest.mark.slow
def test_two_ranks_write_one_processes_file(job, espalier):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [*torchrun, ROOT / "tools/infer.py", *job[1:], "--batch-size", "4", "--output", "out.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert Path("out.jsonl").read_bytes().decode() == espalier(*job)[1]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["temperature=0"], "all would be equal"),
        (["n=4"], "--samples"),
        (["--output", "rows.jsonl", "--overwrite"], "is the input"),
        (["--output", "out.csv"], "out.jsonl"),
        (["--columns", '{"prompt": "body"}'], "no field 'body'. Correct --columns"),
    ],
)
def test_mistakes_name_their_fix(extra, message, job, espalier):
    status, _, err = espalier(*job, *extra)
    assert (status, message in err) == (2, True), err


def test_a_row_comes_back_as_its_file_shows_it(saved, espalier):
    book = openpyxl.Workbook()
    book.active.append(["id", "prompt", "note", "note", "code"])
    book.active.append([1001, "the", 0.5, "b", 7])
    book.active["E2"].number_format = "000"
    book.save("rows.xlsx")
    out = espalier("infer", saved(), "max_new_tokens=1", "--input", "rows.xlsx")[1]
    assert out.startswith('{"input": {"id": 1001, "prompt": "the", "note": 0.5, "note (2)": "b", "code": "007"}')


def test_the_readers_options_are_flags(saved, espalier):
    Path("rows.csv").write_bytes("Body;Id\r\ncafé;1\r\n".encode("cp1252"))
    job = "infer", saved(), "max_new_tokens=1", "--input", "rows.csv", "--column", "body"
    assert "--encoding cp1252" in espalier(*job)[2]
    assert json.loads(espalier(*job, "--encoding", "cp1252")[1])["input"]["Body"] == "café"


@pytest.mark.slow
def test_rows_are_written_by_the_templates_of_the_models_run(make, espalier):
    templates = {"prompt": "Say {{ word }} again", "completion": "{{ twice }}"}
    (trainer := make("sft", [{"word": "an", "twice": "an an"}], {"dataset.templates": templates})).train()
    Path("rows.csv").write_text("word\nthe\nplan\n")
    out = espalier("infer", trainer.work_dir, "--input", "rows.csv", "max_new_tokens=6")[1]
    chat = pipeline("chat", trainer.folder.output, max_new_tokens=6)
    assert answers(out) == [chat([user(f"Say {word} again")])["message"]["content"] for word in ("the", "plan")]
