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
from pathlib import Path

import pytest
from torch.distributed.run import parse_args as parse_torchrun

from framework.cli import benchmark, doctor, main
from framework.cli.precheck import precheck
from framework.config import Config, schema
from framework.config.checker import defaults_of
from framework.core import ConfigError
from framework.models import CausalLMSource, EmbeddingSource, RerankerSource
from tests.support import sentences

ROOT = Path(__file__).parents[1]
# Other pages use the tutorials' runs.
PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").glob("*.md"), key=lambda page: ("tutorial" not in page.name, page)),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(command, comments=True) for line in lines for command in line.split("&&")]


def run(words):
    """What takes the network, other machines or an hour is checked as far as its arguments go."""
    match words:
        case ["pip", "install", *wanted]:
            extras = {extra for found in re.findall(r"\.\[(.*)\]", " ".join(wanted)) for extra in found.split(",")}
            assert (
                extras
                <= tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
            )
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
        case ["espalier", *arguments]:
            assert main(arguments) == 0, words
        case _:
            pytest.fail(f"no rule for: {words}")


@pytest.mark.slow
def test_every_command_and_every_piece_of_python_runs(hubs, saved, encoder, monkeypatch):
    hubs.publish("huggingface", "HuggingFaceTB/SmolLM2-135M-Instruct", saved())
    hubs.publish("huggingface", "sentence-transformers/all-MiniLM-L6-v2", encoder())
    hubs.publish("huggingface", "HuggingFaceTB/SmolLM2-360M-Instruct", saved(seed=1))
    hubs.publish("huggingface", "cross-encoder/ms-marco-MiniLM-L6-v2", sentences.save_for_pairs("cross-encoder-files"))
    hubs.publish("huggingface", "distilbert/distilgpt2", saved("gpt2", n_positions=1024))
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "mock")
    hubs.publish("modelscope", "Qwen/Qwen3-0.6B", saved(seed=1))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    for page in PAGES:
        for words in commands(page):
            run(words)
        for code in blocks(page, "python"):
            exec(compile(code, str(page), "exec"), {"__name__": "manual"})
    assert Path("work_dirs/dpo_lora/report.html").exists()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "json")], ids=lambda page: page.name)
def test_every_piece_of_a_config_is_sound(page):
    for text in blocks(page, "json"):
        cfg = Config({"model": {"name_or_path": "acme/tiny"}, "dataset": {"train": "absent.jsonl"}})
        cfg.merge_from_dict(json.loads(text))
        with pytest.raises(ConfigError) as caught:
            precheck(cfg)
        assert [problem for problem in caught.value.problems if "no file matches" not in problem] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text())):
        file = page.parent / (target or page.name)
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def leaves(section, prefix=""):
    for field in dataclasses.fields(section):
        inner = [kind for kind in typing.get_args(field.type) or [field.type] if dataclasses.is_dataclass(kind)]
        if inner:
            yield from leaves(inner[0], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, None if field.default is dataclasses.MISSING else field.default


def test_the_config_reference_has_every_key_and_default_and_no_other():
    keys = dict(leaves(schema.RunConfig)) | dict(leaves(schema.Lora, "model.lora."))
    keys |= dict(leaves(schema.AnyOptimizer, "train.optimizer.")) | dict(
        leaves(schema.AnyScheduler, "train.lr_scheduler.")
    )
    for source in (CausalLMSource, EmbeddingSource, RerankerSource):
        keys |= {f"model.{name}": default for name, default in defaults_of(source)[1].items()}
    components = ["model.name_or_path", "ref_model.name_or_path", "teacher.name_or_path", "train.lr_scheduler.type"]
    keys |= dict.fromkeys([*components, *(f"train.optimizer.{name}" for name in ("type", "lr", "weight_decay"))])

    rows = {}
    for names, rest in re.findall(r"^\| (`.*?`) \|(.*)", (ROOT / "docs/config.md").read_text(), re.MULTILINE):
        rows |= dict.fromkeys(re.findall("`(.*?)`", names), rest)
    assert [name for name in rows if not any(f"{key}.".startswith(f"{name}.") for key in keys)] == []
    for key, default in keys.items():
        if not any(other.startswith(f"{key}.") for other in keys):
            name = max((name for name in rows if f"{key}.".startswith(f"{name}.")), key=len)
            text = rows[name].split("|")[0] if name == key else rows[name]
            assert name == key or key.rpartition(".")[2] in text, key
            shown = f"{default:g}" if isinstance(default, float) else json.dumps(default).strip('"')
            assert default is None or re.search(rf"(?<![\w.]){re.escape(shown)}(?!\w)", text), key
