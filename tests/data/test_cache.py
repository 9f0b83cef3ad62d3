"""Tokens are made once, streamed, and found again by content."""

import cProfile
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest

import framework
from framework import UserError
from framework.core.capabilities import Capability, declares
from framework.data import Encoder, RowParser, read_rows, tokenize_sources
from framework.data.readers import json_rows
from framework.data.readers.sources import sources_of
from framework.data.tokens.cache import code_hash
from framework.data.tokens.tokenizing import SourceTokenizer
from tests.support import tiny
from tests.support.rows import example_of, tokens
from tests.support.runs import chats, write_jsonl


@pytest.fixture
def writes(monkeypatch):
    calls, write = [], SourceTokenizer.write
    monkeypatch.setattr(SourceTokenizer, "write", lambda *given: calls.append(1) or write(*given))
    return calls


def load(source, tokenizer=None, max_length=200, columns=None, options=None, encoding=None, **settings):
    encoder, sources = Encoder(tokenizer or tiny.tokenizer(), options), sources_of(source, "dataset.train", encoding)
    return tokenize_sources("set", sources, RowParser("sft", columns), encoder, max_length, **settings)


def test_stored_rows_are_the_encoders_across_batches_and_files(monkeypatch):
    monkeypatch.setattr("framework.data.tokens.tokenizing.BATCH_ROWS", 4)
    rows, encoder = chats(21), Encoder(tiny.tokenizer())
    data = load([write_jsonl("a.jsonl", [*rows[:10], {}]), write_jsonl("b.jsonl", rows[10:])], on_bad_row="skip")
    plain = [example_of(row, encoder).sequences for row in rows]
    assert tokens(data) == [
        [(s.input_ids.tolist(), s.trained.tolist(), s.label_weights.tolist()) for s in row] for row in plain
    ]
    assert [(row.row, row.place) for row in (*data.dropped, data.examples[10])] == [
        (11, "a.jsonl, line 11"),
        (12, "b.jsonl, line 1"),
    ]


def test_a_hit_follows_the_content_and_a_miss_any_change(writes):
    first = load(write_jsonl("rows.jsonl", chats(5)))
    moved = load(shutil.copy("rows.jsonl", "moved.jsonl"))
    assert (len(writes), tokens(moved), moved.examples[0].place) == (1, tokens(first), "moved.jsonl, line 1")
    changes = [
        {"tokenizer": tiny.tokenizer(tiny.CHATML.replace("\n", " "))},
        {"tokenizer": tiny.tokenizer(merges=tiny.MERGES[:-1])},
        {"tokenizer": tiny.tokenizer(eos="</s>")},
        {"max_length": 60},
        {"overflow": "truncate"},
        {"options": {"enable_thinking": False}},
        {"columns": {"conversations": "messages"}},
    ]
    for change in changes:
        load("rows.jsonl", **change)
    before = os.stat("rows.jsonl")
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("0 ", "9 "))
    os.utime("rows.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(load("rows.jsonl")) != tokens(first)
    assert len(writes) == 2 + len(changes)


def test_only_an_encoder_that_declares_it_is_cached_and_under_its_own_key(writes):
    class Undeclared(Encoder):
        pass

    @declares(Capability.CACHEABLE)
    class Declared(Encoder):
        pass

    sources = sources_of(write_jsonl("rows.jsonl", chats(2)), "dataset.train")
    for encoder, expected_writes in ((Encoder, 1), (Undeclared, 2), (Declared, 1)):
        writes.clear()
        for _ in range(2):
            tokenize_sources("set", sources, RowParser("sft"), encoder(tiny.tokenizer()), 200)
        assert len(writes) == expected_writes


def test_a_users_tokenizer_class_is_not_cached():
    tokenizer = tiny.tokenizer()
    assert Encoder(tokenizer).vocabulary.identity
    tokenizer.__class__ = type(type(tokenizer).__name__, (type(tokenizer),), {})
    assert Encoder(tokenizer).vocabulary.identity is None


def test_of_rows_in_memory_only_a_dataset_is_cached():
    datasets = pytest.importorskip("datasets")

    class Augmented(datasets.Dataset):
        pass

    dataset = datasets.Dataset.from_list(chats(2))
    identities = [sources_of(rows, "set")[0].identity() for rows in (dataset, Augmented(dataset.data), chats(2))]
    assert [identity is not None for identity in identities] == [True, False, False]


def test_a_dataset_is_found_by_its_rows_and_not_by_its_fingerprint(writes):
    datasets = pytest.importorskip("datasets")

    def mapped(suffix, fingerprint="same"):
        rows = datasets.Dataset.from_list([{"text": "the"}, {"text": "plan"}, {"text": "rest"}])
        return rows.map(lambda row: {"text": row["text"] + suffix}, new_fingerprint=fingerprint)

    reordered = (mapped(" is").select(order, new_fingerprint="same") for order in ([2, 0], [0, 2]))
    for dataset in (mapped(" is"), mapped(" an"), *reordered):
        assert tokens(load(dataset)) == tokens(load(list(dataset)))
    writes.clear()
    load(mapped(" is", "other"))
    assert not writes


def test_a_dataset_that_transforms_rows_as_they_are_read_is_not_cached():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list([{"text": "the"}])
    source = Path("text.txt")
    dataset.set_transform(lambda batch: {"text": [Path("text.txt").read_text()]})
    for text in ("plan", "rest"):
        source.write_text(text)
        assert tokens(load(dataset)) == tokens(load([{"text": text}]))


def test_a_file_that_changes_after_it_was_hashed_is_not_cached_under_that_hash():
    (source,) = sources_of(write_jsonl("rows.jsonl", [{"text": "plan"}]), "dataset.train")
    source.identity()
    before = os.stat("rows.jsonl")
    write_jsonl("rows.jsonl", [{"text": "rest"}])
    os.utime("rows.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="it changed while it was being read"):
        list(source.read(RowParser("sft").names))


@pytest.mark.parametrize("module", ["config/data_entries.py", "core/limits.py", "data/rows.py", "ops/tree.py"])
def test_a_change_in_the_code_below_tokenizing_is_a_miss(module, writes, monkeypatch):
    path = Path("copy", module)
    path.parent.mkdir(parents=True)
    monkeypatch.setattr("framework.data.tokens.cache.code_hash", lambda: code_hash.__wrapped__(Path("copy")))
    rows, tokenizer, counts = write_jsonl("rows.jsonl", chats(1)), tiny.tokenizer(), []
    for code in ("LIMIT = 1", "LIMIT = 1", "LIMIT = 2"):
        path.write_text(code)
        load(rows, tokenizer)
        counts.append(len(writes))
    assert counts == [1, 1, 2]


@pytest.mark.slow
def test_the_code_hash_follows_every_module_that_tokenizing_imports():
    root = Path(framework.__file__).parent
    script = (
        "import sys, framework; before = set(sys.modules); import framework.data.run_data\n"
        "for name in set(sys.modules) - before: print(getattr(sys.modules[name], '__file__', None))"
    )
    output = subprocess.run([sys.executable, "-c", script], cwd=root.parent, capture_output=True, check=True).stdout
    imported = {path for path in map(Path, output.decode().splitlines()) if path.is_relative_to(root)}
    modules = {path.relative_to(root) for path in (*imported, *(root / "data").rglob("*.py"))}
    assert {
        Path("config/data_entries.py"),
        Path("core/limits.py"),
        Path("ops/tree.py"),
        Path("data/readers/table.py"),
    } <= modules
    copy = Path(shutil.copytree(root, "copy", ignore=shutil.ignore_patterns("__pycache__")))
    hashes = [code_hash.__wrapped__(copy)]
    assert hashes == [code_hash()]
    one_of_each_folder = {module.parent: module for module in sorted(modules)}.values()
    for module in one_of_each_folder:
        with (copy / module).open("a") as file:
            file.write("# changed\n")
        hashes.append(code_hash.__wrapped__(copy))
    assert len(set(hashes)) == len(one_of_each_folder) + 1


def test_runs_that_start_together_tokenize_once(writes):
    path, results = write_jsonl("rows.jsonl", chats(300)), []
    threads = [threading.Thread(target=lambda: results.append(load(path).fingerprint())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(writes), len(results), len(set(results))) == (1, 3, 1)


@pytest.mark.parametrize("suffix", ["arrow", "json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:20] + b"0" + data[21:][::-1]])
def test_a_damaged_entry_is_named_and_made_again(suffix, damage, capsys):
    expected = tokens(load(write_jsonl("rows.jsonl", chats(5))))
    (path,) = Path("cache/tokens").glob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert tokens(load("rows.jsonl")) == expected
    assert "is damaged; tokenizing its rows again" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(capsys):
    Path("cache").touch()
    assert len(load(write_jsonl("rows.jsonl", chats(5))).examples) == 5
    assert "Set ESPALIER_CACHE" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("as_list", [False, True])
def test_memory_does_not_follow_the_file(as_list, monkeypatch):
    monkeypatch.setattr("framework.data.tokens.tokenizing.BATCH_ROWS", 16)
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", 2**12)

    def peak(count):
        rows = [{"text": f"{index} {'north ' * 3}", "unused": "x" * 20_000} for index in range(count)]
        path = write_jsonl("rows.json", rows)
        if as_list:
            Path(path).write_text(json.dumps(rows, indent=1))
        source, tokenizer = sources_of(path, "dataset.train"), tiny.tokenizer()
        tracemalloc.start()
        try:
            tokenize_sources("set", source, RowParser("sft"), Encoder(tokenizer), 99)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(800) - peak(100) < 700 * 20_000 / 10


@pytest.mark.parametrize("seed", range(20))
def test_random_json_reads_alike_wherever_its_chunks_end(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", draw.randint(1, 40))

    def value(depth):
        leaves = [
            draw.randint(-9999, 9999),
            1.5e-7,
            None,
            False,
            "".join(draw.choices('a"\\\n],{é😀', k=draw.randint(0, 9))),
        ]
        return draw.choice([*leaves, [value(depth - 1) for _ in range(2)], {"k": value(depth - 1)}]) if depth else True

    rows, indent = [{"a": value(3), "b": value(2)} for _ in range(8)], draw.choice([None, 1])
    options = {"indent": indent, "ensure_ascii": draw.random() < 0.5}
    text = json.dumps(rows, **options) if seed % 2 else "\n".join(json.dumps(row, **options) for row in rows)
    Path("rows.json").write_text(text, encoding="utf-8")
    found = list(read_rows("rows.json", "set"))
    assert [row.fields for row in found] == rows
    lines = [int(row.place.rstrip(")").rpartition(" ")[2]) for row in found]
    assert all(text.split("\n")[line - 1].lstrip(" [").startswith("{") for line in lines)


def test_a_legacy_encoding_is_named_in_the_config():
    Path("rows.csv").write_bytes("prompt;completion\nCafé?;Oui, très.\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"rows\.csv: this is not UTF-8.*Caf\\xe9.*encoding.: .cp1252"):
        load("rows.csv")
    with pytest.raises(UserError, match="'cp125' is not an encoding"):
        load("rows.csv", encoding="cp125")
    clean = tokens(load([{"prompt": "Café?", "completion": "Oui, très."}]))
    assert tokens(load("rows.csv", encoding="cp1252")) == clean
    assert tokens(load({"name_or_path": "rows.csv", "encoding": "latin-1"})) == clean


def test_the_advised_entry_leaves_utf8_files_alone():
    row = {"prompt": "Café?", "completion": "Oui, très."}
    Path("rows.csv").write_bytes("prompt;completion\nCafé?;Oui, très.\n".encode("cp1252"))
    Path("rows.jsonl").write_text(json.dumps(row, ensure_ascii=False), encoding="utf-8")
    with pytest.raises(UserError) as caught:
        load(["rows.jsonl", "rows.csv"])
    entry = json.loads("{" + str(caught.value).rpartition("{")[2].removesuffix("."))
    assert tokens(load(["rows.jsonl", entry])) == tokens(load([row, row]))
    exempt = {"name_or_path": "rows.jsonl", "encoding": "utf-8"}
    assert tokens(load([exempt, "rows.csv"], encoding="cp1252")) == tokens(load([row, row]))


def test_an_encoding_that_fails_is_not_advised():
    Path("rows.csv").write_bytes("prompt;completion\nÁ?;Sí\n".encode())
    with pytest.raises(UserError, match=r"not cp1252 text .* The config names that encoding") as caught:
        load("rows.csv", encoding="cp1252")
    assert str(caught.value).count("cp1252") == 1


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: write_jsonl("rows.jsonl", [{"text": "a" * 2**24}, {"text": "ab"}]), "line 1: it has over 16,777,216"),
        (lambda: Path("rows.json").write_text(json.dumps([{"text": "a" * 2**26}])) and "rows.json", "it has over 16,"),
        (lambda: Path("rows.csv").write_text("text\n" + "a" * 2**25) and "rows.csv", "line 2: it has over 16,"),
        (lambda: write_jsonl("rows.jsonl", [{"text": "ab", "tools": nested(70)}]), "nested over 64 levels"),
        (lambda: [{"messages": [None] * 2**21}], "over 1,048,576 values"),
    ],
)
def test_a_row_past_a_limit_is_refused(write, message):
    with pytest.raises(UserError, match=message):
        load(write())


def test_a_dialogue_that_is_too_long_is_not_rendered_to_its_end():
    tokenizer, calls = tiny.tokenizer(), []
    render = tokenizer.apply_chat_template
    tokenizer.apply_chat_template = lambda *given, **options: calls.append(1) or render(*given, **options)
    data = load([{"messages": chats(1)[0]["messages"] * 5000}], tokenizer)
    assert len(data.dropped) == 1
    assert len(calls) < 200


def test_the_work_on_a_dialogue_that_is_too_long_grows_with_its_length_and_not_its_square():
    def calls(repeats):
        with cProfile.Profile() as profile:
            load([{"messages": chats(1)[0]["messages"] * repeats}], tiny.tokenizer())
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(2400) < 4.5 * calls(600)
