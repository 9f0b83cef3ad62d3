"""The head in docs/guides/extending.md as a user would save and run it, and the mistakes that they could make."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framework.core import ConfigError
from framework.models import base_model_of
from framework.trainers import export_checkpoint
from tests.parallel.jobs import launch_jobs
from tests.support import oracle
from tests.support.runs import ONE_STEP, assert_step_matches, chats, read_log

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "extending.md").read_text()
(PLUGIN,) = (code for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "(Head)" in code)
ROWS = [{"messages": row["messages"][-2:], "rating": index % 3} for index, row in enumerate(chats(6))]
LORA = {"model.lora": {"r": 2}}


@pytest.fixture
def build(make):
    def trainer(options=None, code=PLUGIN):
        Path("plugin.py").write_text(code)
        given = {"plugins": [str(Path("plugin.py").resolve())]} | ONE_STEP | (options or {})
        return make("rating", ROWS, given, eval_dataset=ROWS)

    return trainer


def test_its_loss_and_gradients_are_those_of_plain_transformers(build, saved):
    trainer, model = build(), oracle.load(saved())
    model.rating = torch.nn.Linear(model.config.hidden_size, 1)
    model.rating.load_state_dict(trainer.model.rating.state_dict())
    inputs = [torch.tensor(row.sequences[0].input_ids.tolist())[None] for row in trainer.data.train.examples]
    ratings = torch.cat([model.rating(model.model(ids).last_hidden_state[0, -1]) for ids in inputs])
    loss = (ratings - torch.tensor([row["rating"] for row in ROWS])).square().mean()
    assert trainer.evaluate() == pytest.approx({"loss": loss.item()}, rel=1e-4)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert_step_matches(trainer, (loss.item(), gradients))
    assert read_log(trainer.work_dir, "start")[0]["packing"] == "tree"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_with_lora_the_merged_model_has_its_weights(precision, build, capsys):
    (trainer := build(LORA | {"train.precision": precision, "train.export.dtype": "fp32"})).train()
    exported = load_file(Path(trainer.work_dir, "output", "model.safetensors"))
    torch.testing.assert_close(exported["rating.weight"], base_model_of(trainer.model).rating.weight, rtol=0, atol=0)
    assert "no part of the adapter" in " ".join("".join(capsys.readouterr()).split())
    with pytest.raises(ConfigError, match=r"rating\.weight would be trained but never exported"):
        export_checkpoint(trainer.work_dir, "unmerged", merge_lora=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code", "fix"),
    [
        ({"train.export.merge_lora": False}, PLUGIN, "Set this key to true"),
        ({}, PLUGIN.replace("base_model_of(model).rating", "model.rating"), "base_model_of"),
    ],
    ids=["unmerged", "on the peft model"],
)
def test_weights_that_no_export_would_hold_are_refused(options, code, fix, build):
    trainer = build(LORA | options, code)
    with pytest.raises(ConfigError, match=rf"rating\.weight would be trained but never exported.*{fix}"):
        trainer.train()
    assert trainer.step == 0


@pytest.mark.slow
def test_the_start_line_says_when_the_packing_was_not_chosen(build):
    code = PLUGIN.replace('"single"', "super().pack(model).packing").replace("choose_packing(packed", "(packed")
    (trainer := build(code=code)).train()
    assert read_log(trainer.work_dir, "start")[0]["attention"] == "unknown"


@pytest.mark.parametrize("code", [PLUGIN, PLUGIN.replace("metric_input = ", "")], ids=["declared", "undeclared"])
def test_a_metric_of_log_probabilities_is_refused(code, build):
    with pytest.raises(ConfigError, match=r"evaluation\.metrics.*ppl"):
        build({"evaluation.metrics": ["ppl"]}, code).evaluate()


@pytest.mark.slow
def test_sharded_with_lora_it_gives_the_same_loss_and_export(build, saved, tmp_path):
    options = LORA | {"train.export.dtype": "fp32", "train.max_iters": 2, "train.max_epochs": 2}
    (alone := build(options)).train()
    options |= ONE_STEP | {"train.max_iters": 2, "plugins": [str(Path("plugin.py").resolve())], "device": "cpu"}
    options |= {"model.name_or_path": saved(), "train.type": "rating-trainer", "train.precision": "fp32"}
    options |= {"parallel.type": "FullyShardedDataParallel"}
    assert launch_jobs(2, {"fsdp": {"options": options, "rows": ROWS, "val": None}}, tmp_path) == {}
    runs = Path(alone.work_dir), tmp_path / "fsdp"
    expected, losses = ([line["loss"] for line in read_log(run)] for run in runs)
    assert losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(*(load_file(run / "output" / "model.safetensors")["rating.weight"] for run in runs))
