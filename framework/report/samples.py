"""A run's answers before and after training: those that its evaluations wrote, or else new ones."""

import gc
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from framework.core.console import say, warn
from framework.core.errors import UserError
from framework.core.files import read_json_file
from framework.core.log import PROMPTS, read_json_lines
from framework.core.progress import hide_loading_bars
from framework.report.runs import Run

MAX_NEW_TOKENS = 128


@dataclass(frozen=True)
class Samples:
    note: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    """Each has `place`, `prompt`, `target`, `before` and `after`."""


def samples_of(run: Run, wanted: int, trust_remote_code: bool) -> Samples:
    if not wanted:
        return Samples("None were asked for.")
    try:
        return _evaluated(run, wanted) or _generated(run, wanted, trust_remote_code)
    except UserError as error:
        warn(f"{run.name} gets no sample answers: {error}")
        return Samples(f"There are none: {error}")


def _evaluated(run: Run, wanted: int) -> Samples | None:
    for first in sorted((run.path / "predictions").glob("*-step-00000000.jsonl")):
        evaluated = max((line["step"] for line in run.lines if line["mode"] == "eval"), default=0)
        last = first.with_name(f"{first.name.rpartition('-')[0]}-{evaluated:08d}.jsonl")
        pairs = islice(zip(read_json_lines(first), read_json_lines(last), strict=False), wanted)
        rows = [
            {**new, "before": old.get("prediction"), "after": new.get("prediction")}
            for old, new in pairs
            if old.get("prompt") == new.get("prompt")
        ]
        if rows and evaluated:
            return Samples(f"From the run's evaluations at step 0 and step {evaluated:,}.", rows)
    return None


def _generated(run: Run, wanted: int, trust_remote_code: bool) -> Samples:
    kept = read_json_file(file) if (file := run.path / PROMPTS).is_file() else {}
    if not (prompts := kept.get("prompts", [])[:wanted]):
        return Samples("This run has no rows with a prompt to answer.")
    if not (run.path / "output").is_dir():
        return Samples("The run has not finished, so it has no model to answer yet.")
    rows = [{**prompt, "before": None} for prompt in prompts]
    start = kept["model"]
    models: dict[str, dict[str, Any]] = {"after": {"model": run.path / "output"}}
    if start:
        models["before"] = {
            "model": start["name_or_path"],
            "model_revision": start["revision"],
            "hub": start["hub"] or "auto",
        }
    stops: list[int] = []
    note = f"Rows of {prompts[0]['dataset']}, answered greedily for this report, up to {MAX_NEW_TOKENS} tokens."
    for when, model in models.items():
        say(f"{run.name}: answering {len(rows)} prompts with the model from {when} training (--samples 0 skips this)")
        try:
            answers, stops = _answers({**model, "trust_remote_code": trust_remote_code}, prompts, stops)
        except UserError as error:
            if when == "after":
                raise
            warn(f"{run.name} gets no answers from before training: {error}")
            return Samples(f"{note} The model that the run started from cannot be loaded.", rows)
        gc.collect()
        for row, answer in zip(rows, answers, strict=True):
            row[when] = answer.strip()
    return Samples(note, rows)


def _answers(model: dict[str, Any], prompts: list[dict[str, Any]], stops: list[int]) -> tuple[list[str], list[int]]:
    """The answers, and the tokens at which they stopped: `stops` and the model's own."""
    import numpy as np

    from framework.pipelines import TextGenerationPipeline

    hide_loading_bars()
    pipe = TextGenerationPipeline(**model)
    options = {"max_new_tokens": MAX_NEW_TOKENS, "do_sample": False, "eos_token_id": stops}
    return pipe.complete([np.array(prompt["input_ids"], np.int32) for prompt in prompts], options), pipe.stop_tokens
