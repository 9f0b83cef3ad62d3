"""Makes randomly initialised models and random records, so that the benchmark needs no network."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from framework.benchmark.job import SHAPES, Record

_MARKERS = ["<|im_start|>", "<|im_end|>"]
_SPECIAL_TOKENS = ["</s>", "<pad>", "<user>", "<assistant>", "a", *_MARKERS, "<think>", "</think>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def write_model(
    shape: str | Mapping[str, Any],
    folder: Path,
    device: str = "cpu",
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    chat_template: str = _CHAT_TEMPLATE,
    max_length: int = 8192,
) -> None:
    """Save a random model in bf16, as models are published.

    Args:
        shape: The name of one of `SHAPES`, or such a config.
        folder: Where to save it.
        device: Where to draw the weights.
        tokenizer: A real tokenizer. By default one is made whose words are decimal numbers.
        chat_template: The template of that default tokenizer.
        max_length: The model's number of positions.
    """
    settings = SHAPES[shape] if isinstance(shape, str) else shape
    tokenizer = tokenizer or number_tokenizer(settings["vocab_size"], chat_template)
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        **settings, eos_token_id=tokenizer.eos_token_id, bos_token_id=None, max_position_embeddings=max_length
    )
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if device == "cuda":
        torch.cuda.empty_cache()


def qwen3_template() -> str:
    """Return Qwen3's chat template, of which TRL has a copy."""
    return (files("trl") / "chat_templates/qwen3.jinja").read_text(encoding="utf-8")


def number_tokenizer(size: int, chat_template: str) -> PreTrainedTokenizerBase:
    """Return a tokenizer of `size` tokens, whose words are a few special ones and then decimal numbers."""
    words = [*_SPECIAL_TOKENS, *map(str, range(len(_SPECIAL_TOKENS), size))]
    backend = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "a"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_MARKERS)
    end = "<|im_end|>" if "<|im_end|>" in chat_template else "</s>"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token="<pad>", chat_template=chat_template
    )


def random_text(rng: np.random.RandomState, shape: str, length: int) -> str:
    """Return a text that the tokenizer of `write_model` reads as `length` random tokens."""
    return " ".join(map(str, rng.randint(len(_SPECIAL_TOKENS), SHAPES[shape]["vocab_size"], length)))


def random_records(shape: str, objective: str, count: int) -> list[Record]:
    """Return records with prompts of about 300 tokens and answers of about 200, or a tenth of that for `tiny`.

    The lengths are log-normal, as in chat data.
    """
    rng = np.random.RandomState(0)

    def random_turn(role: str, median_length: int) -> list[dict[str, str]]:
        length = np.clip(rng.lognormal(np.log(median_length), 0.7), 10, 1024)
        if shape == "tiny":
            length /= 10
        return [{"role": role, "content": random_text(rng, shape, int(length))}]

    answer_fields = ["chosen", "rejected"] if objective == "dpo" else ["completion"]
    records = []
    for index in range(count):
        record: Record = {"prompt": random_turn("user", 300)}
        record |= {name: random_turn("assistant", 200) for name in answer_fields}
        if objective == "kto":
            record["label"] = index % 2 == 0
        # GRPO's answer is drawn and dropped, so that it gets the prompts of SFT.
        records.append({"prompt": record["prompt"]} if objective == "grpo" else record)
    return records
