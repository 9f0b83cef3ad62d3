"""The commands around training on rows with images, against plain transformers."""

import base64
import hashlib
import io
import json
import re
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from framework import Config, build_trainer, pipeline
from framework.core import UserError, printable
from framework.core.partial_output import PartialOutput
from framework.pipelines import over_file
from framework.report import samples
from framework.report.runs import read_runs
from tests.support import seeing
from tests.support.runs import Killed, assistant, user, write_jsonl

FAMILY = "idefics3"
OPTIONS = {"do_image_splitting": False}
SHORT = "max_new_tokens=4"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing.save(tmp_path_factory.mktemp(FAMILY), FAMILY)


def oracle(folder, **options):
    """Returns the greedy answer to messages and the numbers of their pictures."""
    plain = seeing.load(folder)
    stock = seeing.processor(FAMILY, **options)
    return lambda messages, numbers: seeing.greedy(plain, stock, messages, list(map(seeing.picture, numbers)), 4)


def png(number):
    file = io.BytesIO()
    seeing.picture(number).save(file, "PNG")
    return file.getvalue()


def url(number):
    return f"data:image/png;base64,{base64.b64encode(png(number)).decode()}"


def saved_picture(path, number):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(png(number))
    return str(path)


def lines_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def digests(line):
    return [image["sha256"] for image in line.get("images", [])]


def digests_of(*numbers):
    return [hashlib.sha256(png(number)).hexdigest() for number in numbers]


def config(folder, model, rows, options):
    cfg = Config({"device": "cpu", "model": {"name_or_path": model}, "train": {"work_dir": str(folder / "run")}})
    cfg.merge_from_dict(
        {"train.precision": "fp32", "dataset.train": write_jsonl(folder / "rows.jsonl", rows), **options}
    )
    cfg.dump(folder / "job.json")
    return folder / "job.json"


def thumbnails_in(page):
    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', page)
    return [Image.open(io.BytesIO(base64.b64decode(one))).size for one in found]


def test_preview_marks_each_image_once_and_says_what_it_costs(model, espalier, tmp_path):
    rows = seeing.in_files(seeing.chats()[3:4], tmp_path)
    job = config(tmp_path, model, rows, {})
    stock = seeing.processor(FAMILY)
    cost = len(stock(text="<image>", images=[seeing.picture(2)], add_special_tokens=False)["input_ids"][0])
    printed = espalier("preview", job)[1]
    assert "<image>" not in printed
    assert re.search(r"Compare .*\[image 1\].* with .*\[image 2\]", printed, re.DOTALL)
    assert f"[image 1] {tmp_path / 'pictures/0-0.png'}, 16 x 40 pixels, {cost} tokens" in printed
    (sequence,) = json.loads(espalier("preview", job, "--json")[1])["sequences"]
    assert digests(sequence) == digests_of(2, 0)
    counts = [
        sequence["input_ids"][one["start"] : one["end"]].count(stock.image_token_id) for one in sequence["images"]
    ]
    assert sum(counts) == sequence["input_ids"].count(stock.image_token_id)


def test_a_chat_keeps_its_images_and_takes_more(model, espalier, monkeypatch):
    answer = oracle(model)
    first, second = (saved_picture(f"{number}.png", number) for number in (0, 1))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"This?\n/image {second}\nAnd <image>\n/clear\nThis?\n"))
    opening = answer([user("<image>This?")], [0])
    later = answer([user("<image>This?"), assistant(opening), user("And <image>")], [0, 1])
    assert espalier("infer", model, SHORT, "--image", first)[1] == printable(f"{opening}\n{later}\n{opening}\n")
    flags = "--image", second, "--image", first, "--image-options", json.dumps(OPTIONS), "--task", "text-generation"
    expected = oracle(model, **OPTIONS)([user("<image><image>This?")], [1, 0])
    assert espalier("infer", model, SHORT, "--prompt", "This?", *flags)[1] == printable(f"{expected}\n")


@pytest.mark.slow
def test_a_file_gives_its_images_in_any_form(model, espalier, monkeypatch):
    saved_picture("data/a.png", 0)
    parts = [{"type": "image_url", "image_url": {"url": url(2)}}, {"type": "text", "text": "This?"}]
    pair = {"prompt": "<image>This?", "chosen": "a", "rejected": "b", "images": [url(1)], "rejected_images": ["a.png"]}
    write_jsonl("data/rows.jsonl", [{"prompt": "This?", "image": "a.png"}, pair, {"messages": [user(parts)]}])
    table = [{"prompt": "This?", "image": {"bytes": png(number), "path": "gone.png"}} for number in range(3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), "rows.parquet")
    answer = oracle(model)
    expected = [answer([user("<image>This?")], [number]) for number in range(3)]
    assert len(set(expected)) > 1
    batches = []
    append = PartialOutput.append
    monkeypatch.setattr(PartialOutput, "append", lambda *given: (batches.append(len(given[1])), append(*given)))
    monkeypatch.setattr(over_file, "MOST_IMAGE_BYTES", 2 * max(len(png(number)) for number in range(3)))
    for file in ("data/rows.jsonl", "rows.parquet"):
        status, _, errors = espalier("infer", model, SHORT, "--input", file, "--output", "out.jsonl", "--overwrite")
        assert status == 0, errors
        lines = lines_of("out.jsonl")
        assert [line["message"]["content"] for line in lines] == expected
        assert list(map(digests, lines)) == [digests_of(number) for number in range(3)]
    assert lines[0]["input"]["image"]["bytes"] == url(0)
    assert batches == [2, 1, 2, 1]


@pytest.mark.slow
def test_a_job_goes_on_only_with_the_same_images(model, espalier, monkeypatch):
    rows = write_jsonl("rows.jsonl", [{"prompt": "This?", "image": "a.png"}] * 2)
    path = saved_picture("photos/a.png", 0)
    job = "infer", model, SHORT, "--input", rows, "--output", "out.jsonl", "--batch-size", 1, "--image-folder", "photos"
    append = PartialOutput.append

    def append_and_die(*given):
        append(*given)
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(PartialOutput, "append", append_and_die)
        with pytest.raises(Killed):
            espalier(*job)
    saved_picture(path, 1)
    assert "the images of --input" in espalier(*job)[2]
    saved_picture(path, 0)
    assert "going on after 1 rows" in espalier(*job)[2]
    assert [line["images"][0]["path"] for line in lines_of("out.jsonl")] == [str(Path(path).absolute())] * 2


def test_images_that_would_go_unseen_are_refused(model, encoder, saved, espalier):
    encoder = encoder()
    path = saved_picture("a.png", 0)
    rows = write_jsonl("rows.jsonl", [{"text": "the plan", "Image": path}])
    assert "the task sentence-embedding takes no images" in espalier("infer", encoder, "--image", path)[2]
    assert "line 1: field 'image' holds media" in espalier("infer", encoder, "--input", rows)[2]
    assert espalier("infer", encoder, "--input", rows, "--ignore-images")[0] == 0
    assert "this model sees none" in espalier("infer", saved(), "--input", rows)[2]
    parts = [{"type": "image", "path": path}, {"type": "text", "text": "the plan"}]
    with pytest.raises(UserError, match="field 'source_sentence' holds media"):
        pipeline("sentence-embedding", encoder)({"source_sentence": [user(parts)]})
    lone = write_jsonl("lone.jsonl", [{"prompt": "<image>This?", "photo": path}])
    assert "field 'photo' holds an image that the model would not see" in espalier("infer", model, "--input", lone)[2]
    bare = write_jsonl("bare.jsonl", [{"prompt": "<image>This?"}])
    assert "marks the place of an image" in espalier("infer", model, "--input", bare)[2]


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """The config of a finished run with options for images. One row names a file, and one holds its image."""
    folder = tmp_path_factory.mktemp("trained")
    saved_picture(folder / "a.png", 0)
    rows = [{"messages": [user("<image>This?"), assistant("the plan")], "images": [one]} for one in ("a.png", url(2))]
    options = {"preprocessor.image": OPTIONS, "dataset.val": str(folder / "rows.jsonl"), "model.train_towers": "all"}
    options |= {"model.lora": {"r": 2}, "train.max_iters": 1, "train.optimizer.lr": 0.03}
    job = config(folder, model, rows, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ESPALIER_CACHE", str(folder / "cache"))
        build_trainer(default_args={"cfg_file": str(job)}).train()
    return job


@pytest.mark.slow
def test_the_report_answers_with_the_images_and_the_runs_options(model, trained, espalier, monkeypatch):
    monkeypatch.setattr(samples, "MAX_NEW_TOKENS", 4)
    run = trained.parent / "run"
    rows = samples.collect_samples(read_runs([run])[0], 4, False).rows
    for when, folder in (("before", model), ("after", run / "output")):
        answer = oracle(folder, **OPTIONS)
        assert [row[when] for row in rows] == [answer([user("<image>This?")], [one]).strip() for one in (0, 2)]
    assert [row["prompt"].count("<image>") for row in rows] == [1, 1]
    espalier("report", run, "--output", "page.html")
    assert thumbnails_in(Path("page.html").read_text()) == [(32, 24), (16, 40)]


@pytest.mark.slow
def test_eval_gives_each_model_the_options_of_its_run(model, trained, espalier, tmp_path):
    shutil.copy(trained.parent / "a.png", tmp_path)
    rows = lines_of(trained.parent / "rows.jsonl")
    job = config(tmp_path, model, rows, {"dataset.val": "rows.jsonl", "evaluation.generation.max_new_tokens": 2})
    run = trained.parent / "run"
    checkpoint = next((run / "checkpoints").glob("step-*"))
    flags = "--json", "results.json", "--rows", "each.jsonl", "--models", "base", run, checkpoint
    status, _, errors = espalier("eval", job, *flags)
    assert status == 0, errors
    shown = [{**row, "images": [seeing.picture(number)]} for row, number in zip(rows, (0, 2), strict=True)]
    with torch.no_grad():
        before = seeing.sft_loss(seeing.load(model), seeing.processor(FAMILY), shown).item()
        after = seeing.sft_loss(seeing.load(run / "output"), seeing.processor(FAMILY, **OPTIONS), shown).item()
    losses = [one["loss"] for one in json.loads(Path("results.json").read_text())["results"].values()]
    assert losses == pytest.approx([before, after, after], rel=1e-4)
    as_trained = "model.lora.r=2", "model.train_towers=all"
    assert espalier("eval", job, *as_trained, "--checkpoint", checkpoint, "--json", "alone.json")[0] == 0
    assert json.loads(Path("alone.json").read_text())["loss"] == pytest.approx(after, rel=1e-4)
    assert {(line["texts"][0].count("<image>"), len(line["images"])) for line in lines_of("each.jsonl")} == {(1, 1)}
    lines = lines_of(next(Path("run/predictions").iterdir()))
    assert [(line["prompt"].count("<image>"), digests(line)) for line in lines] == [(1, digests_of(n)) for n in (0, 2)]


@pytest.mark.slow
def test_the_example_of_the_model_card_runs(trained):
    output = trained.parent / "run/output"
    card = (output / "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card
    Path("photo.jpg").write_bytes(png(0))
    *start, last = re.search(r"```python\n(.*?)\n```", card, re.DOTALL)[1].splitlines()
    names = {}
    exec("\n".join(start).replace("path/to/this/folder", str(output)), names)
    names["pipe"].defaults["max_new_tokens"] = 4
    assert eval(last, names) == oracle(output, **OPTIONS)([user("<image>What is this?")], [0])


@pytest.fixture
def online(model, tmp_path):
    """An RL config whose first row names a file in an image part, and whose second holds its image."""
    saved_picture("data/a.png", 0)
    parts = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "This?"}]
    rows = [{"messages": [user(parts)], "solution": "yes"}, {"prompt": "This?", "image": url(2), "solution": "yes"}]
    options = {"train.type": "grpo-trainer", "train.rewards": ["exact-match"], "train.max_iters": 1}
    options |= {"train.rollout": {"max_new_tokens": 4, "num_generations": 2}, "train.dataloader.global_batch_size": 2}
    return config(tmp_path / "data", model, rows, options)


@pytest.mark.parametrize("form", ["rollouts", "sft", "pairs", "prompts"])
def test_sampled_rows_keep_their_images_in_another_folder(form, online, espalier):
    replies = write_jsonl("replies.jsonl", [{"row": n, "replies": ["yes<|im_end|>", "no<|im_end|>"]} for n in (1, 2)])
    Path("far/away").mkdir(parents=True)
    Path("link").symlink_to("far/away")
    status, _, errors = espalier("sample", online, "--as", form, "--replies", replies, "--output", "link/out.jsonl")
    assert status == 0, errors
    lines = lines_of("link/out.jsonl")
    assert [line["images"] for line in (lines[0], lines[-1])] == [["../../data/a.png"], [url(2)]]
    if form != "rollouts":
        kind = {"sft": "sft", "pairs": "dpo", "prompts": "grpo"}[form]
        changes = [] if form == "prompts" else ["train.rewards=null", "train.rollout=null"]
        printed = espalier(
            "preview", online, "dataset.train=link/out.jsonl", f"train.type={kind}-trainer", *changes, "--json"
        )
        rows = map(json.loads, printed[1].splitlines())
        assert [digests(row["sequences"][-1]) for row in rows] == [digests_of(0), digests_of(2)], printed[2]


@pytest.mark.slow
def test_another_model_samples_with_the_options_of_its_run(online, trained, espalier):
    run = trained.parent / "run"
    answer = oracle(run / "output", **OPTIONS)
    for name in (run, next((run / "checkpoints").glob("step-*"))):
        flags = "--model", name, "--samples", 1, "--output", "out.jsonl", "--overwrite"
        status, _, errors = espalier("sample", online, "train.rollout.top_k=1", *flags)
        assert status == 0, errors
        found = [line["messages"][-1]["content"].strip() for line in lines_of("out.jsonl")]
        assert found == [answer([user("<image>This?")], [number]).strip() for number in (0, 2)]


@pytest.mark.slow
def test_rollouts_name_their_images_and_the_report_shows_those_that_are_unchanged(online, espalier):
    status, _, errors = espalier("train", online, "train.rollout.patience=null")
    assert status == 0, errors
    lines = lines_of("data/run/rollouts/step-00000001.jsonl")
    assert {line["row"]: digests(line) for line in lines} == {1: digests_of(0), 2: digests_of(2)}
    espalier("report", "data/run")
    assert set(thumbnails_in(Path("data/run/report.html").read_text())) == {(32, 24), (16, 40)}
    saved_picture("data/a.png", 1)
    espalier("report", "data/run")
    assert set(thumbnails_in(Path("data/run/report.html").read_text())) == {(16, 40)}
