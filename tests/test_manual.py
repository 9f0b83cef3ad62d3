"""The manual's commands and code are run, and its config reference is held against the code."""

import argparse
import dataclasses
import io
import json
import re
import shlex
import subprocess
import sys
import tomllib
import typing
from importlib.util import find_spec
from pathlib import Path

import pytest
from torch.distributed.run import parse_args as parse_torchrun

from framework import __version__
from framework.cli import benchmark, doctor, main
from framework.cli.precheck import precheck
from framework.config import Config, schema
from framework.config.checker import defaults_of
from framework.config.lora import Lora
from framework.config.optimizing import AnyOptimizer, AnyScheduler
from framework.core import ConfigError
from framework.models import CausalLMSource, EmbeddingSource, RerankerSource, TextClassifierSource
from tests.support import seeing, sentences, tiny
from tests.support.gpt3 import write_gpt3
from tests.support.runs import read_log

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
EXTRAS = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
# Other pages use the tutorials' runs.
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"), key=lambda page: (page.parent.name != "tutorials", page))]
ALL_PAGES = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
BLOCK = re.compile(
    r"(?:Save\sthis[^.`]*\sas\s`(?P<file>[\w.]+)`:\s+)?```(?P<language>\w+)\n(?P<text>.*?)```", re.DOTALL
)


def page_id(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    """Return the page's blocks in that language, apart from those that the reader saves as a file."""
    found = BLOCK.finditer(page.read_text())
    return [block["text"] for block in found if block["language"] == language and not block["file"]]


def shortened(config):
    """Return the overrides that cut a run short. tests/cli/test_examples.py trains the examples for longer."""
    overrides = ["train.max_iters=2"]
    cfg = Config.from_file(config) if Path(config).is_file() else Config()
    is_online = cfg.safe_get("train.type") == "grpo-trainer"
    if is_online or cfg.safe_get("train.rollout.max_new_tokens"):
        overrides.append("train.rollout.max_new_tokens=8")
    if is_online:  # A random model earns no reward.
        overrides.append("train.rollout.patience=null")
    return overrides


def follow(page):
    """Do what a page tells its reader to do, from top to bottom."""
    for block in BLOCK.finditer(page.read_text()):
        if block["file"]:
            Path(block["file"]).write_text(block["text"])
        elif block["language"] == "python":
            exec(compile(block["text"], str(page), "exec"), {"__name__": "manual"})
        elif block["language"] == "sh":
            for command in re.split(r"\n|&&", block["text"].strip()):
                run(shlex.split(command, comments=True))


def run(words):
    """What takes the network, other machines or an hour is checked as far as its arguments go."""
    match words:
        case ["pip", "install", *wanted]:
            extras = {extra for found in re.findall(r"\.\[(.*)\]", " ".join(wanted)) for extra in found.split(",")}
            assert extras <= EXTRAS
        case ["python", "-m", "pytest", *_]:
            assert shlex.join(words) in (ROOT / ".ci/run").read_text()
        case ["espalier", "benchmark", *arguments]:
            benchmark.add_arguments(parser := argparse.ArgumentParser())
            benchmark.options_from(parser.parse_intermixed_args(arguments)).peer_variants()
        case ["espalier", "doctor", *arguments]:
            doctor.add_arguments(parser := argparse.ArgumentParser())
            parser.parse_intermixed_args(arguments)
        case ["transformers", "serve", folder, *_]:  # tests/cli/test_shipping.py starts the server.
            assert Path(folder, "config.json").exists()
        case ["tensorboard", "--logdir", folder]:
            assert list(Path(folder).rglob("events.out.tfevents.*"))
        case ["torchrun", *arguments] if "--nnodes" in arguments:
            assert parse_torchrun(arguments).training_script == "framework"
        case ["torchrun", *arguments]:
            local = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            subprocess.run([sys.executable, *local, *arguments, "train.max_iters=1"], check=True, cwd=".")
        case ["espalier", "train", config, *arguments]:
            assert main(["train", config, *arguments, *shortened(config)]) == 0, words
        case ["espalier", "sample", config, *arguments] if "--replies" not in arguments:
            assert main(["sample", config, *arguments, *shortened(config), "dataset.max_rows=8"]) == 0, words
        case ["espalier", *arguments]:
            assert main(arguments) == 0, words
        case _:
            pytest.fail(f"no rule for: {words}")


@pytest.mark.slow
def test_every_command_and_every_piece_of_python_runs(hubs, saved, encoder, monkeypatch, espalier):
    hubs.publish("huggingface", "HuggingFaceTB/SmolLM2-135M-Instruct", saved())
    hubs.publish("huggingface", "sentence-transformers/all-MiniLM-L6-v2", encoder())
    hubs.publish("huggingface", "HuggingFaceTB/SmolLM2-360M-Instruct", saved(seed=1))
    hubs.publish("huggingface", "cross-encoder/ms-marco-MiniLM-L6-v2", sentences.save_for_pairs("cross-encoder-files"))
    hubs.publish("huggingface", "distilbert/distilgpt2", saved("gpt2", n_positions=1024))
    hubs.publish("huggingface", "meta-llama/Llama-3.1-8B-Instruct", saved())
    thinking = tiny.tokenizer((Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja").read_text())
    qwen3 = tiny.save("qwen3-files", "qwen3", tokens=thinking)
    hubs.publish("huggingface", "Qwen/Qwen3-0.6B", qwen3)
    hubs.publish("huggingface", "HuggingFaceTB/SmolVLM-256M-Instruct", seeing.save("smolvlm-files", "idefics3_smol"))
    write_gpt3("nlp_gpt3_text-generation_1.3B")
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "mock")
    hubs.publish("modelscope", "Qwen/Qwen3-0.6B", qwen3)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    for page in PAGES:
        follow(page)
    assert Path("work_dirs/dpo_lora/report.html").exists()
    assert read_log("work_dirs/reasoning_rl")[0]["rewards/math"] == 0
    assert "confident_share" in read_log("work_dirs/clipped_sft")[0]

    # The guide to extending quotes these two errors.
    guide = (DOCS / "guides/extending.md").read_text()
    for value, message in [("high", 'should be a valid number, got "high".'), ("0.5", "was 0.8, now 0.5")]:
        status, _, errors = espalier("train", "clipped_sft.json", f"train.confidence={value}")
        assert status == 2
        assert f"train.confidence: {message}" in errors
        assert f"train.confidence: {message}" in guide


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "json")], ids=page_id)
def test_every_piece_of_a_config_is_sound(page):
    for text in blocks(page, "json"):
        piece = json.loads(text)
        piece.pop("extends", None)  # Reading a file resolves it.
        example = ROOT / "configs" / f"{Path(piece.get('train', {}).get('work_dir', '')).name}.json"
        if example.exists():
            assert piece == json.loads(example.read_text())
        cfg = Config({"model": {"name_or_path": "acme/tiny"}, "dataset": {"train": "absent.jsonl"}})
        cfg.merge_from_dict(piece)
        with pytest.raises(ConfigError) as caught:
            precheck(cfg)
        missing = re.compile("no file matches|there is no folder")
        assert [problem for problem in caught.value.problems if not missing.search(problem)] == []


@pytest.mark.parametrize("page", ALL_PAGES, ids=page_id)
def test_every_link_leads_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text())):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_index_links_to_every_page():
    linked = {DOCS / target for target in re.findall(r"\]\(([^)#]+)", (DOCS / "README.md").read_text())}
    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "README.md"}


def test_only_the_status_page_says_what_has_never_run():
    untried = re.compile(r"never\s+(been\s+)?(run|met)\b|not\s+been\s+run")
    assert [page_id(page) for page in ALL_PAGES if untried.search(page.read_text())] == ["docs/status.md"]


def test_the_list_of_extras_is_complete():
    listed = re.findall(r"^\| `(\w+)` \|", (DOCS / "reference/extras.md").read_text(), re.MULTILINE)
    assert set(listed) == EXTRAS


def test_the_version_is_the_changelogs_newest():
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == __version__


def leaves(section, prefix=""):
    for field in dataclasses.fields(section):
        inner = [kind for kind in typing.get_args(field.type) or [field.type] if dataclasses.is_dataclass(kind)]
        if inner and inner[0].__module__.startswith("framework"):  # A mark of pydantic's is a dataclass too.
            yield from leaves(inner[0], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, None if field.default in (dataclasses.MISSING, ()) else field.default


def test_the_config_reference_has_every_key_and_default_and_no_other():
    keys = dict(leaves(schema.RunConfig)) | dict(leaves(Lora, "model.lora."))
    keys |= dict(leaves(AnyOptimizer, "train.optimizer.")) | dict(leaves(AnyScheduler, "train.lr_scheduler."))
    for source in (CausalLMSource, EmbeddingSource, RerankerSource, TextClassifierSource):
        keys |= {f"model.{name}": default for name, default in defaults_of(source)[1].items()}
    components = ["model.name_or_path", "ref_model.name_or_path", "teacher.name_or_path", "train.lr_scheduler.type"]
    components += ["extends", "train.lr_scheduler.decay_iters", "train.lr_scheduler.decay_type"]
    keys |= dict.fromkeys([*components, *(f"train.optimizer.{name}" for name in ("type", "lr", "weight_decay"))])

    rows = {}
    for names, rest in re.findall(r"^\| (`.*?`) \|(.*)", (DOCS / "reference/config.md").read_text(), re.MULTILINE):
        rows |= dict.fromkeys(re.findall("`(.*?)`", names), rest)
    assert [name for name in rows if not any(f"{key}.".startswith(f"{name}.") for key in keys)] == []
    for key, default in keys.items():
        if not any(other.startswith(f"{key}.") for other in keys):
            name = max((name for name in rows if f"{key}.".startswith(f"{name}.")), key=len)
            text = rows[name].split("|")[0] if name == key else rows[name]
            assert name == key or key.rpartition(".")[2] in text, key
            shown = f"{default:g}" if isinstance(default, float) else json.dumps(default).strip('"')
            assert default is None or re.search(rf"(?<![\w.]){re.escape(shown)}(?!\w)", text), key
