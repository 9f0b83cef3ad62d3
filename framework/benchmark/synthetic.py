"""Makes randomly initialised models and random records, so that the benchmark needs no network."""

from pathlib import Path

import numpy as np
import torch

from framework.benchmark.job import SHAPES, Record

_SPECIAL_TOKENS = ["</s>", "<pad>", "<user>", "<assistant>", "a"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def write_model(shape: str, folder: Path, device: str = "cpu") -> None:
    """Save a random model of one of `SHAPES` in bf16, as models are published, and a tokenizer of decimal numbers."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=8192, eos_token_id=0, bos_token_id=None)
    words = [*_SPECIAL_TOKENS, *map(str, range(len(_SPECIAL_TOKENS), config.vocab_size))]
    backend = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "a"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if device == "cuda":
        torch.cuda.empty_cache()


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
        for name in answer_fields:
            record[name] = random_turn("assistant", 200)
        if objective == "kto":
            record["label"] = index % 2 == 0
        records.append(record)
    return records
