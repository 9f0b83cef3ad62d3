"""The report, as headless Chromium shows it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from sklearn.metrics import confusion_matrix

from framework import pipeline
from framework.report import write_report
from framework.report.charts import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, build_chart
from framework.report.page import render
from framework.report.runs import Run
from framework.report.samples import Samples
from tests.support import sentences
from tests.support.runs import chats, logged, pairs, read_log

MARKUP = "</pre><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"><b>&amp;"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    programs = [shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")]
    if not all(programs):
        assert not os.environ.get("CI"), "CI must install chromium and chromedriver"
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "disable-dev-shm-usage"]
    flags += [
        "disable-background-networking",
        "disable-component-update",
        f"user-data-dir={tmp_path_factory.mktemp('chromium')}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def table(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(r => [...r.cells].map(c => c.textContent))"
    return {name: cells for name, *cells in browser.execute_script(script, f"{selector} tbody tr")}


@pytest.mark.slow
def test_two_runs_with_markup_in_every_text(make, espalier, browser):
    rows, val = (
        [*chats(4), {"messages": [{"role": MARKUP, "content": "a"}]}],
        [{"prompt": MARKUP, "completion": MARKUP}],
    )
    options = {
        "dataset.on_bad_row": "skip",
        "evaluation.generation.max_new_tokens": 6,
        "train.dataloader.global_batch_size": 1,
    }
    runs = [
        make(
            "sft",
            rows,
            {**options, "train.optimizer.lr": lr, "train.work_dir": name, "pipeline.type": kind},
            eval_dataset=val,
        )
        for lr, name, kind in ((0.01, "<i>one", MARKUP), (0.03, "two", "chat"))
    ]
    for trainer in runs:
        trainer.train()
    assert espalier("report", "<i>one", "two")[:2] == (0, "two/report.html\n")
    browser.get(Path("two/report.html").resolve().as_uri())

    assert browser.title == "<i>one, two: Espalier report"
    assert texts(browser, "script, img, b, i, link, iframe") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert table(browser, "#differences") == {
        "pipeline.type": [MARKUP, "chat"],
        "train.work_dir": ["<i>one", "two"],
        "train.optimizer.lr": ["0.01", "0.03"],
    }
    ppl = [f"{logged(trainer, 'ppl', mode)[0]:.4f}" for trainer in runs for mode in ("baseline", "eval")]
    assert table(browser, "#results")["ppl"] == ppl
    assert any(MARKUP in text for text in texts(browser, "#dropped td"))
    assert texts(browser, "#samples .target pre") == [MARKUP] * 2
    written = [json.loads(Path("two/predictions", f"val-step-0000000{step}.jsonl").read_text()) for step in (0, 4)]
    shown = [texts(browser, f"#samples .{when} pre")[1] for when in ("before", "after")]
    assert shown == [line["prediction"].replace("\0", "\ufffd").replace("\r", "\n") for line in written]

    script = "return [...document.querySelectorAll(arguments[0])].map(line => [...line.points].map(point => point.y))"
    heights = browser.execute_script(script, "svg[aria-label='Training: loss'] polyline")
    for trainer, ys in zip(runs, heights, strict=True):
        losses = logged(trainer, "loss")
        assert sorted(range(4), key=ys.__getitem__) == sorted(range(4), key=lambda step: -losses[step])
    browser.set_window_size(420, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")


@pytest.mark.slow
def test_a_run_that_generated_nothing_is_asked_now(make, saved, espalier, browser):
    trainer = make("dpo", pairs(4), {"train.optimizer.lr": 0.05})
    trainer.train()
    assert espalier("report", trainer.work_dir, "--samples", 1, "-o", "pages/one.html")[0] == 0
    browser.get(Path("pages/one.html").resolve().as_uri())
    for when, model in (("before", saved()), ("after", trainer.folder.output)):
        answer = pipeline("chat", model)(pairs(4)[0]["prompt"], max_new_tokens=128)["message"]["content"].strip()
        assert texts(browser, f"#samples .{when} pre") == [answer.replace("\0", "\ufffd").replace("\r", "\n")]
    assert list(table(browser, "#results")) == ["training loss"]


def test_a_run_under_way_and_files_that_are_not_reports(make, espalier):
    trainer = make("sft", chats(2))
    trainer.train()
    shutil.rmtree(trainer.folder.output)
    with trainer.log.path.open("a") as log:
        log.write(json.dumps({**read_log(trainer.work_dir)[0], "step": 2, "loss": None}) + '\n{"mode": "tra')
    assert espalier("report", trainer.work_dir)[0] == espalier("report", trainer.work_dir)[0] == 0
    assert "not finished" in (trainer.folder.path / "report.html").read_text()
    assert "is no report" in espalier("report", trainer.work_dir, "-o", trainer.log.path)[2]
    assert "has no log.jsonl" in espalier("report", ".")[2]


def test_a_run_that_exports_nothing_is_finished_after_its_last_step(make):
    trainer = make("sft", chats(2), {"train.export": False})
    trainer.train()
    assert "not finished" not in write_report([trainer.work_dir]).read_text()


@pytest.mark.parametrize("values", [[0.0], [2e-5] * 3, [-3.0, 1.7e308], [1 / step for step in range(1, 5000)]])
def test_any_curve_stays_inside_its_chart(values):
    line = build_chart("", {0: list(enumerate(values))}).lines[0]
    points = [tuple(map(float, point.split(","))) for point in line.split()]
    assert 1 <= len(points) <= MAX_POINTS
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in points)


@pytest.mark.slow
def test_whole_episodes_are_shown_as_text(browser, tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "Zürich", "how": MARKUP}}}
    turns = [
        {"role": "assistant", "content": "", "reasoning_content": MARKUP, "tool_calls": [call]},
        {"role": "tool", "name": MARKUP, "content": f"\n{MARKUP}"},
        {"role": "assistant", "content": "Found."},
    ]
    prompt = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi"},
        {"role": "user", "content": MARKUP},
    ]
    whole = {"messages": prompt + turns, "prompt_messages": 4, "question": MARKUP, "completion": "Found."}
    lines = [
        whole | {"row": 1, "reward": 3, "rewards": {MARKUP: 1, "other": 2}},
        # The two forms that earlier releases wrote.
        {"row": 2, "reward": 2, "question": "Where?", "messages": turns, "completion": "Found."},
        {"row": 3, "reward": 1, "question": "Why?", "completion": MARKUP, "truncated": True},
        whole | {"row": 4, "reward": None, "fault": MARKUP},
    ]
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rollouts/step-00000001.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    page = render([Run("run", tmp_path, {}, [])], [Samples("")])
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    browser.get((tmp_path / "page.html").as_uri())

    def shown(group, number):
        episode = f".rollouts:nth-of-type({group}) .episode:nth-of-type({number})"
        return list(zip(texts(browser, f"{episode} dt"), texts(browser, f"{episode} dd"), strict=True))

    sampled = [
        ("reasoning", MARKUP),
        ("call", f'look({{"at": "Zürich", "how": {json.dumps(MARKUP)}}})'),
        (f"result of {MARKUP}", f"\n{MARKUP}"),
        ("assistant", "Found."),
    ]
    opening = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", MARKUP)]
    assert shown(1, 1) == opening + sampled
    assert shown(1, 2) == [("user", "Where?"), *sampled]
    assert shown(2, 1) == [("user", "Why?"), ("assistant", MARKUP)]
    assert shown(3, 1) == [*opening, *sampled, ("fault", MARKUP)]
    assert texts(browser, ".episode dd.sampled")[:3] == [MARKUP, sampled[1][1], "Found."]
    captions = texts(browser, ".episode figcaption")
    assert ["truncated" in caption for caption in captions] == [False, False, True, False, False]
    assert MARKUP in captions[0]
    assert texts(browser, "script, img, b") == []


@pytest.mark.slow
def test_a_classifier_has_scikit_learns_confusion_matrix(make, encoder, espalier, browser):
    rows = [row | {"label": row["label"].replace("plan", MARKUP)} for row in sentences.labelled(12)]
    (trainer := make("classification", rows, {"model.name_or_path": encoder()}, eval_dataset=rows[:11])).train()
    assert espalier("report", trainer.work_dir)[0] == 0
    browser.get(Path(trainer.work_dir, "report.html").resolve().as_uri())
    predicted = [result["labels"][0] for result in pipeline(model=trainer.folder.output)(rows[:11])]
    names = [MARKUP, "north", "rest"]
    expected = confusion_matrix([row["label"] for row in rows[:11]], predicted, labels=names)
    assert table(browser, ".confusion") == {
        name: [str(count or "") for count in counts] for name, counts in zip(names, expected, strict=True)
    }
    assert texts(browser, "script, img, b") == []
