"""The programs that the manuals of earlier releases showed run unchanged."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import online, sentences
from tests.support.runs import chats, logged, pairs, read_log

HERE = Path(__file__).parent
PROGRAMS = dict(re.findall(r"^=== (\S+)\n(.*?)(?=^=== |\Z)", (HERE / "programs.txt").read_text(), re.M | re.S))
SCORED = [row | {"reward": index % 2, "rating": index % 3} for index, row in enumerate(chats(4))]
STOCK = [row | {"stock": 12} for row in online.prompts(2)]
UNEARNED = online.ROLLOUT | {"patience": None}  # A random model does not name the stock.
# For each plug-in: the trainer, the rows and the options that use what it registers.
PLUGINS = {
    "587deb7-extending-2": ("dpo", pairs(4), {"train.loss": "exponential"}),
    "170c43a-extending-2": ("dpo", pairs(4), {"train.loss": "exponential"}),
    "170c43a-extending-3": ("dpo", [{"question": "the plan", "ranked_answers": ["north", "is", "other"]}], {}),
    "170c43a-extending-4": ("reward-weighted", SCORED, {}),
    "170c43a-extending-5": ("rating", SCORED, {}),
    "170c43a-rl-1": ("grpo", STOCK, {"train.rewards": "names-the-stock", "train.rollout": UNEARNED}),
}


def run_program(name):
    variables = {"__name__": "released"}
    exec(compile(PROGRAMS[name], name, "exec"), variables)
    return variables


@pytest.fixture
def published(hubs, saved, encoder):
    hubs.publish("huggingface", "HuggingFaceTB/SmolLM2-135M-Instruct", saved())
    hubs.publish("huggingface", "sentence-transformers/all-MiniLM-L6-v2", encoder())


@pytest.mark.slow
@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_trains(name, make):
    Path("plugin.py").write_text(PROGRAMS[name])
    kind, rows, options = PLUGINS[name]
    trainer = make(kind, rows, {"plugins": [str(Path("plugin.py").resolve())], **options})
    trainer.train()
    assert len(logged(trainer, "loss")) == 1
    assert trainer.folder.output.is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "work_dir"), [("587deb7-extending-1", "python"), ("587deb7-migrating-1", "script")])
def test_a_script_trains(name, work_dir, published):
    run_program(name)
    assert Path("work_dirs", work_dir, "output", "model.safetensors").exists()


def test_the_fused_loss_runs():
    assert run_program("587deb7-objectives-1")["loss"].isfinite()


@pytest.mark.slow
def test_the_pipelines_answer(published, make, encoder):
    trainer = make("sft", chats(2), {"model.lora": {}})
    trainer.train()
    for folder in ("sft-model", "work_dirs/tools/output"):
        shutil.copytree(trainer.folder.output, folder)
    shutil.copytree(trainer.folder.output / "adapter", "sft-adapter")
    shutil.copytree(encoder(), "work_dirs/embedding/output")
    reranker = make("reranker", sentences.triples(4, 2), {"model.name_or_path": sentences.save_for_pairs("pairs")})
    reranker.train()
    shutil.copytree(reranker.folder.output, "work_dirs/search/output")
    Path("configs/data").mkdir(parents=True)
    Path("configs/data/support_topics.csv").write_text("text\nthe list\nnorth\n")
    Path("configs/data/shop_tools.json").write_text("[]")

    shipped = run_program("587deb7-shipping-1")
    assert (len(shipped["texts"]), shipped["message"]["role"], len(shipped["scores"])) == (2, "assistant", 2)
    assert isinstance(run_program("587deb7-shipping-2")["text"], str)
    assert len(run_program("170c43a-tutorial-search-1")["scores"]) == 2
    assert run_program("170c43a-tutorial-tools-1")["reply"]["role"] == "assistant"


@pytest.mark.slow
def test_the_example_plugin_trains(saved, espalier):
    shutil.copytree(HERE / "configs", "configs")
    status, _, errors = espalier("train", "configs/custom.json", f"model.name_or_path={saved()}", "device=cpu")
    assert status == 0, errors
    steps = read_log("work_dirs/custom")
    assert steps[0]["loss"] == pytest.approx(1, abs=0.01)  # The squared hinge of a margin of zero.
    assert 0 <= read_log("work_dirs/custom", "eval")[-1]["win_rate"] <= 1
    spikes = [line["step"] for line in steps if line["grad_norm"] > 1]
    assert json.loads(Path("work_dirs/custom/spikes.json").read_text()) == spikes
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (saved(), "work_dirs/custom/output"))
    assert {name for name in before if not before[name].equal(after[name])} == {n for n in before if ".1." in n}
