"""Trains and samples one tiny model on rows with images, and compares both with plain transformers."""

import io
import re
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from framework import pipeline
from framework.core.errors import ConfigError, DataError
from model_sweep.processors import save_with_processor
from model_sweep.table import NOT_TRIED, PADDED, REFUSED, SINGLE, TREE, Result
from model_sweep.trial import Watcher, build_trainer, compare_export, compare_step, describe, load

Row = dict[str, Any]
_NEW_TOKENS = 4
_NO_PACKING = "images cannot be packed as its text is"
_SIZES = (100, 70), (100, 70), (60, 170)
# The first two rows differ in their images alone.
_QUESTIONS = [
    ("Look: <image>What is it?", [0]),
    ("Look: <image>What is it?", [1]),
    ("Look: <image> or <image>?", [2, 0]),
    ("<image>", [2]),
    ("Look: no picture.", []),
]


def run_image_trial(model_type: str, folder: Path) -> Result:
    """Return how the trainer runs this type on images. A mismatch raises an AssertionError."""
    result = _run(model_type, folder / "several", _rows())
    if "only one in a row" not in result.detail:
        return result
    result = _run(model_type, folder / "one", [row for row in _rows() if len(row["images"]) < 2])
    return result if result.outcome == REFUSED else result._replace(reason="a row may have only one image")


def _run(model_type: str, folder: Path, rows: list[Row]) -> Result:
    try:
        processor = save_with_processor(model_type, folder / "model")
        plain = load(model_type, folder / "model")
        logps = [_label_logps(plain, processor, row, side) for row in rows for side in ("chosen", "rejected")]
    except Exception as error:  # Default configs and processors fail in any number of ways.
        reason = "it needs torchvision" if "torchvision" in str(error) else "the sweep cannot fit a processor to it"
        return Result(NOT_TRIED, reason, describe(error))

    messages = io.StringIO()
    watcher = Watcher()
    try:
        with redirect_stderr(messages):
            trainer = build_trainer(folder, watcher, rows, processor.tokenizer, train_towers="all")
            trainer.train()
            compare_step(plain, logps, trainer, watcher)
            compare_export(model_type, folder / "model", trainer.folder.output)
            _compare_answers(plain, processor, rows, folder / "model")
    except (ConfigError, DataError) as error:
        return Result(REFUSED, _refusal(str(error)), str(error))

    packing = trainer.engine.loaded.packed.packing
    if packing == "tree":
        return Result(TREE, "")
    reason = _NO_PACKING if _NO_PACKING in messages.getvalue() else "as on text"
    return Result(PADDED if packing == "padded" else SINGLE, reason)


def _rows() -> list[Row]:
    noise = np.random.RandomState(1)
    images = [Image.fromarray(noise.randint(0, 256, (5, 5, 3), np.uint8)).resize(size) for size in _SIZES]
    return [
        {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": "It is a cat."}],
            "rejected": [{"role": "assistant", "content": "It may rain"}],
            "images": [images[number] for number in numbers],
        }
        for question, numbers in _QUESTIONS
    ]


def _inputs(processor: Any, row: Row, answer: list[dict[str, str]]) -> Any:
    """Return what the processor gives the model for the row's prompt, and any answer after it."""
    first, *rest = row["prompt"][0]["content"].split("<image>")
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    messages = [{"role": "user", "content": parts}, *answer]
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=not answer, tokenize=False)
    images = [row["images"]] if row["images"] else None
    inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    return inputs.to(torch.float32)


def _label_logps(plain: PreTrainedModel, processor: Any, row: Row, side: str) -> Tensor:
    inputs = _inputs(processor, row, row[side])
    labels = len(row[side][0]["content"]) + 1  # A token is a byte, and one more ends the turn.
    logps = plain(**inputs, use_cache=False).logits[0, -labels - 1 : -1].float().log_softmax(-1)
    return logps.gather(1, inputs["input_ids"][0, -labels:, None])[:, 0]


@torch.no_grad()
def _compare_answers(plain: PreTrainedModel, processor: Any, rows: list[Row], folder: Path) -> None:
    """Sample with frozen towers, which take another way than trained ones."""
    plain.generation_config = GenerationConfig(
        max_new_tokens=_NEW_TOKENS,
        eos_token_id=processor.tokenizer.eos_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
        suppress_tokens=[plain.config.image_token_id],
    )
    expected = []
    for row in rows:
        inputs = _inputs(processor, row, [])
        tokens = plain.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        expected.append(processor.tokenizer.decode(tokens, skip_special_tokens=True))
    chat = pipeline("chat", model=str(folder), device="cpu")
    answers = chat([{"messages": row["prompt"], "images": row["images"]} for row in rows], max_new_tokens=_NEW_TOKENS)
    actual = [answer["message"]["content"] for answer in answers]
    assert actual == expected, f"it answers {actual}, and plain transformers {expected}"


def _refusal(message: str) -> str:
    """Return the reason in the message without any names, so that types with one reason share a row."""
    found = re.search(r"\((.*)\)\. [A-Z]", message)
    reason = found[1] if found else message.partition(": ")[2].partition(". ")[0]
    return "its own code fails on the test images" if re.match(r"\w+Error: ", reason) else reason
