"""Trains one tiny model for a DPO step, and compares the step with plain transformers on each sequence alone."""

import io
import json
import math
import re
import traceback
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from framework.core.errors import ConfigError
from framework.data import TokenSequence
from framework.hooks import Hook
from framework.models import PackedModel
from framework.trainers import DpoTrainer
from model_sweep.shrink import auto_class, tiny_model
from model_sweep.table import NO_MODEL, PADDED, REFUSED, SINGLE, TREE, Result
from model_sweep.tokenizer import byte_tokenizer

TOLERANCE = 1e-4
BETA = 0.1
# A token is a byte. All rows share a beginning, and each pair shares its prompt and the start of its answers.
ROWS = [
    {
        "prompt": [{"role": "user", "content": f"Be brief: {question}"}],
        "chosen": [{"role": "assistant", "content": f"It {chosen}"}],
        "rejected": [{"role": "assistant", "content": f"It {rejected}"}],
    }
    for question, chosen, rejected in [
        ("why does the moon wax and wane?", "is lit from one side by the sun.", "shrinks."),
        ("what is 6 x 7?", "makes 42, of course.", "might be 67, or 76, or just unknown!"),
    ]
]


def run_trial(model_type: str, folder: Path) -> Result:
    """Return how the trainer runs this type. A mismatch raises an AssertionError, and a crash raises its own error."""
    try:
        tiny_model(model_type).save_pretrained(folder / "model")
        plain = load(model_type, folder / "model")
    except Exception as error:  # Default configs fail in any number of ways.
        reason = "it needs timm" if "timm" in str(error) else "transformers cannot build it from the shrunken config"
        return Result(NO_MODEL, reason, describe(error))

    messages = io.StringIO()
    watcher = Watcher()
    try:
        with redirect_stderr(messages):
            trainer = build_trainer(folder, watcher, ROWS, byte_tokenizer())
            trainer.train()
    except ConfigError as error:
        if "on text alone" not in str(error):
            return Result(REFUSED, _refusal(str(error), model_type), str(error))
        result = _plain_failure(plain)
        if result is None:
            raise
        return result

    logps = [_label_logps(plain, sequence) for row in trainer.data.train.examples for sequence in row.sequences]
    compare_step(plain, logps, trainer, watcher)
    compare_export(model_type, folder / "model", trainer.folder.output)
    return _outcome(trainer.engine.loaded.packed, messages.getvalue())


@torch.no_grad()
def _plain_failure(plain: PreTrainedModel) -> Result | None:
    """Return why plain transformers cannot train the model on token ids either, or None if it can."""
    ids = torch.arange(5, 75)[None]
    try:
        logits = plain.train()(input_ids=ids, use_cache=False).logits
    except Exception as error:
        if re.search("pixel_values|missing . required|inputs_embeds|token_type_ids", str(error)):
            return Result(REFUSED, "it needs more than token ids, such as an image", describe(error))
        return Result(NO_MODEL, "transformers cannot run the tiny model", describe(error))
    return None if logits.shape[:2] == ids.shape else Result(REFUSED, "it does not predict each next token")


class Watcher(Hook):
    """Notes the labels' log-probabilities before the step, and the gradients that the optimizer is given."""

    logps: Tensor
    gradients: dict[str, Tensor]

    def before_run(self, trainer: object) -> None:
        assert isinstance(trainer, DpoTrainer)
        self.logps = trainer.engine.forward(list(trainer.data.train.examples)).values

        def note(*_: object) -> None:
            named = trainer.model.named_parameters()
            self.gradients = {name: value.grad.clone() for name, value in named if value.grad is not None}

        trainer.optimizer.register_step_pre_hook(note)


def build_trainer(
    folder: Path, watcher: Hook, rows: list[Any], tokenizer: PreTrainedTokenizerFast, **model: str
) -> DpoTrainer:
    """Return a trainer for one step of the model in `folder`, with these further keys in its `model` section."""
    train = {
        "work_dir": str(folder / "run"),
        "precision": "fp32",
        "max_iters": 1,
        "loss": {"type": "sigmoid", "beta": BETA},
        "optimizer": {"options": {"grad_clip": None}},
    }
    cfg = {"device": "cpu", "model": {"name_or_path": str(folder / "model"), **model}, "train": train}
    # Some types make AutoTokenizer insist on their own class, so the tokenizer is also handed over.
    tokenizer.save_pretrained(folder / "model")
    return DpoTrainer(cfg_file=cfg, train_dataset=rows, tokenizer=tokenizer, callbacks=watcher)


def load(model_type: str, folder: Path) -> PreTrainedModel:
    """Load the model with plain transformers."""
    return auto_class(model_type).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def _label_logps(model: PreTrainedModel, sequence: TokenSequence) -> Tensor:
    ids = torch.tensor(sequence.input_ids).long()
    logps = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return logps.gather(1, ids[1:, None])[torch.tensor(sequence.trained[1:]), 0]


def compare_step(plain: PreTrainedModel, logps: list[Tensor], trainer: DpoTrainer, watcher: Watcher) -> None:
    """Compare the step with one on `logps`, which `plain` has given for the labels of each sequence."""
    # The model is its own reference, so the loss alone would hide most mistakes. The log-probabilities show them.
    torch.testing.assert_close(watcher.logps, torch.cat(logps), rtol=TOLERANCE, atol=TOLERANCE)
    totals = torch.stack([one.sum() for one in logps])
    chosen, rejected = (totals - totals.detach()).view(-1, 2).unbind(1)
    loss = -F.logsigmoid(BETA * (chosen - rejected)).mean()
    assert math.isclose(trainer.train_outputs["loss"], loss.item(), rel_tol=TOLERANCE), "the loss differs"
    loss.backward()
    expected = {name: value.grad for name, value in plain.named_parameters() if value.grad is not None}
    assert watcher.gradients.keys() <= dict(plain.named_parameters()).keys(), "the parameters have other names"
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 0.01 * max(gradient.norm() for gradient in expected.values())
    for name in sorted(expected.keys() | watcher.gradients.keys()):
        wanted = expected.get(name, torch.zeros(()))
        actual = watcher.gradients.get(name, torch.zeros(()))
        error = (actual - wanted).norm() / max(wanted.norm(), floor)
        assert error <= TOLERANCE, f"the gradient of {name} differs by {error:.1e}"


def compare_export(model_type: str, base: Path, export: Path) -> None:
    """Require that the export has the class and the tensor names of its base."""
    classes = [json.loads((folder / "config.json").read_text())["architectures"] for folder in (base, export)]
    assert classes[0] == classes[1], f"{classes[0]} was exported as {classes[1]}"
    changed = _tensor_names(base) ^ _tensor_names(export)
    assert not changed, f"the export lacks or adds {len(changed)} tensors, such as {min(changed)}"
    assert [type(load(model_type, export)).__name__] == classes[0], "the export reloads as another class"


def _tensor_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names


def _outcome(packed: PackedModel, messages: str) -> Result:
    if packed.packing == "tree":
        notes = [f"recurrent layers are {packed.recurrence}"] if packed.recurrence else []
        notes += [f"the {packed.plan.unfolds} is unfolded"] if packed.plan.unfolds else []
        return Result(TREE, ", and ".join(notes))
    found = re.search(r"cannot take a token tree \((.*)\)\. Falling back|one sequence at a time: (.*)\.", messages)
    assert found, "the run did not say why it takes no tree"
    detail = found[1] or found[2]
    reason = re.sub(r"a test tree raised .*", "its own code fails on a test tree", detail)
    return Result(PADDED if packed.packing == "padded" else SINGLE, reason, detail)


def _refusal(message: str, model_type: str) -> str:
    """Return the message's first sentence without the names in it, so that types with one reason share a row."""
    sentence = message.partition(": ")[2].partition(". ")[0].partition(" (")[0]
    return re.sub(r"'/[^']*'", "it", sentence).replace(f" {model_type} ", " ").replace("is a model, which ", "")


def describe(error: Exception) -> str:
    """Return the error and its place on one line."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {' '.join(str(error).split())}"
