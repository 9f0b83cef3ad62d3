"""Generates the answers that evaluation's text metrics compare with the rows' own."""

from typing import Any
from weakref import WeakKeyDictionary

from framework.data import Batch, Encoder, RunData
from framework.data.tokens.replies import ReplyParser
from framework.engine import Engine, GenerationSettings
from framework.ops import Tokens

# Building a parser renders the template several times, which is too slow for each batch.
_PARSERS: WeakKeyDictionary[RunData, ReplyParser] = WeakKeyDictionary()


def generated_answers(batch: Batch, engine: Engine, data: RunData) -> dict[str, list[Any]]:
    """Return `preds`, `tgts` and `replies`, with an item for each row that has a gold answer, if evaluation generates.

    The first two are texts without their reasoning, in which calls stay as they were written. The third has the
    `finish_reason` of each generated answer, and any `reasoning`, `tool_calls` or `call_error`.
    """
    generation = engine.cfg.evaluation.generation
    last_turns = [example.answers[0][-1] for example in batch.examples if example.has_gold_answer]
    if generation is None or not last_turns:
        return {}
    if data not in _PARSERS:
        _PARSERS[data] = ReplyParser(data.encoder if isinstance(data.encoder, Encoder) else Encoder(data.tokenizer))
    parser = _PARSERS[data]
    prompts = [turn.input_ids[: turn.last_answer] for turn in last_turns]
    gold = [engine.generator.until_stop(turn.input_ids[turn.last_answer :].tolist()) for turn in last_turns]
    answers = engine.generate(prompts, GenerationSettings(generation.max_new_tokens, engine.eval_max_tokens))
    batch["tgts"] = [_judged_text(parser, *pair) for pair in zip(prompts, gold, strict=True)]
    outputs: dict[str, list[Any]] = {"preds": [], "tgts": batch["tgts"], "replies": []}
    positions = engine.generator.positions
    for prompt, answer in zip(prompts, answers, strict=True):
        is_cut = len(answer) >= generation.max_new_tokens or bool(positions and len(prompt) + len(answer) >= positions)
        outputs["preds"].append(_judged_text(parser, prompt, answer))
        outputs["replies"].append(_details(parser, prompt, answer) | {"finish_reason": "length" if is_cut else "stop"})
    return outputs


def _judged_text(parser: ReplyParser, prompt: Tokens, answer: list[int]) -> str:
    return parser(prompt, answer, None).message["content"].strip()


def _details(parser: ReplyParser, prompt: Tokens, answer: list[int]) -> dict[str, object]:
    message = parser.with_calls(prompt, answer).message
    return {key: message[key] for key in ("reasoning", "tool_calls", "call_error") if message.get(key)}
