"""Plays the benchmark's chats for TRL, whose own loop goes on only after a tool call."""

from typing import Any

import torch

from framework.benchmark.episodes import MAX_EPISODE_TOKENS, OBSERVATIONS
from framework.benchmark.job import Record

_MARK = "\0"


class ChatRollouts:
    """A `rollout_func` that works as TRL's loop over tool calls does: each turn is one `generate` on all histories.

    Attributes:
        sampled_tokens: How many tokens it has sampled so far.
    """

    def __init__(self) -> None:
        self.sampled_tokens = 0

    def __call__(self, prompts: list[list[Record]], trainer: Any) -> dict[str, object]:
        tokenizer = trainer.processing_class
        prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        completions: list[list[int]] = [[] for _ in prompts]
        masks: list[list[int]] = [[] for _ in prompts]
        for observed in [*(_between_replies(tokenizer, text) for text in OBSERVATIONS), []]:
            histories = [prompt + completion for prompt, completion in zip(prompt_ids, completions, strict=True)]
            for row, reply in enumerate(_replies(trainer.model, tokenizer, histories)):
                completions[row] += reply + observed
                masks[row] += [1] * len(reply) + [0] * len(observed)
                self.sampled_tokens += len(reply)
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}


@torch.no_grad()
def _replies(model: Any, tokenizer: Any, histories: list[list[int]]) -> list[list[int]]:
    """Return the next turn after each history, with the token that ends it."""
    stop_tokens = model.generation_config.eos_token_id
    inputs = tokenizer.pad({"input_ids": histories}, padding_side="left", return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=MAX_EPISODE_TOKENS, use_cache=True)
    replies = []
    for row in tokens[:, inputs["input_ids"].shape[1] :].tolist():
        end = next((index for index, token in enumerate(row) if token in stop_tokens), len(row))
        replies.append(row[: end + 1])
    return replies


def _between_replies(tokenizer: Any, observation: str) -> list[int]:
    """Return what the template writes between a reply and the next one."""
    turns = ("user", "?"), ("assistant", _MARK), ("user", observation)
    messages = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text.partition(_MARK)[2], add_special_tokens=False)
