"""Randomly initialised models and random rows, so that the benchmark needs no network."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.benchmark.job import SHAPES
from framework.benchmark.rows import Rows

_SPECIAL = ["</s>", "<pad>", "<user>", "<assistant>", "a"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def write_model(shape: str, folder: Path, device: str = "cpu") -> None:
    """In bf16, as models are published. Each number is a token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=8192, eos_token_id=0, bos_token_id=None)
    words = [*_SPECIAL, *map(str, range(len(_SPECIAL), config.vocab_size))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<pad>")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if device == "cuda":
        torch.cuda.empty_cache()


def random_text(draw: np.random.RandomState, shape: str, length: int) -> str:
    return " ".join(map(str, draw.randint(len(_SPECIAL), SHAPES[shape]["vocab_size"], length)))


def random_rows(shape: str, objective: str, count: int) -> Rows:
    """Prompts of about 300 tokens and answers of about 200, log-normal as in chat data. `tiny` has a tenth of that."""
    draw = np.random.RandomState(0)

    def turn(role: str, median: int) -> list[dict[str, str]]:
        length = np.clip(draw.lognormal(np.log(median), 0.7), 10, 1024) / (10 if shape == "tiny" else 1)
        return [{"role": role, "content": random_text(draw, shape, int(length))}]

    rows: list[dict[str, Any]] = []
    for index in range(count):
        answers = ["chosen", "rejected"] if objective == "dpo" else ["completion"]
        label = {"label": index % 2 == 0} if objective == "kto" else {}
        rows.append({"prompt": turn("user", 300), **{name: turn("assistant", 200) for name in answers}, **label})
    return rows
