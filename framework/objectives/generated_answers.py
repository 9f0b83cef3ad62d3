"""Generates the answers that evaluation's text metrics compare with the rows' own."""

from framework.data import Batch, RunData
from framework.engine import Engine, GenerationSettings


def generated_answers(batch: Batch, engine: Engine, data: RunData) -> dict[str, list[str]]:
    """Return `preds` and `tgts`, with a text for each row that has a gold answer, if evaluation generates."""
    generation = engine.cfg.evaluation.generation
    last_turns = [example.answers[0][-1] for example in batch.examples if example.has_gold_answer]
    if generation is None or not last_turns:
        return {}
    prompts = [turn.input_ids[: turn.last_answer] for turn in last_turns]
    gold = [engine.generator.until_stop(turn.input_ids[turn.last_answer :].tolist()) for turn in last_turns]
    answers = engine.generate(prompts, GenerationSettings(generation.max_new_tokens, engine.eval_max_tokens))
    batch["tgts"] = list(map(data.decode, gold))
    return {"preds": list(map(data.decode, answers)), "tgts": batch["tgts"]}
