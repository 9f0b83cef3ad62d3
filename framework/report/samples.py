"""Collects a run's answers from before and after training: those that its evaluations wrote, or else new ones."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from framework.core import UserError, say, warn
from framework.core.files import read_json_file
from framework.core.log import PROMPTS, ROLLOUTS, read_json_lines
from framework.core.owned import Record
from framework.core.progress import hide_loading_bars
from framework.report.runs import Run
from framework.run.layout import PREDICTIONS

if TYPE_CHECKING:
    from framework.pipelines.text import Prompt, TextGenerationPipeline

MAX_NEW_TOKENS = 128


@dataclass(frozen=True)
class Samples:
    """The sample answers of one run.

    Attributes:
        note: A sentence that says where the answers come from, or why there are none.
        rows: Each has the keys `place`, `prompt`, `target`, `before` and `after`, and perhaps `images`.
    """

    note: str
    rows: list[dict[str, Any]] = field(default_factory=list)


def collect_samples(run: Run, count: int, trust_remote_code: bool) -> Samples:
    """Return up to `count` samples. A model that cannot be loaded gives a warning, and the report goes on."""
    if not count:
        return Samples("None were asked for.")
    try:
        return _read_predictions(run, count) or _generate_samples(run, count, trust_remote_code)
    except UserError as error:
        warn(f"{run.name} gets no sample answers: {error}")
        return Samples(f"There are none: {error}")


def _read_predictions(run: Run, count: int) -> Samples | None:
    """Return answers from the first validation set that has predictions at step 0 and at the last evaluation."""
    last_step = max((line["step"] for line in run.lines if line["mode"] == "eval"), default=0)
    recorded = Record.read(run.path).files  # A run of an earlier release has no record.
    for first_file in sorted((run.path / PREDICTIONS).glob("*-step-00000000.jsonl")):
        if recorded and f"{PREDICTIONS}/{first_file.name}" not in recorded:
            continue
        last_file = first_file.with_name(f"{first_file.name.rpartition('-')[0]}-{last_step:08d}.jsonl")
        pairs = islice(zip(read_json_lines(first_file), read_json_lines(last_file), strict=False), count)
        rows = [
            {**after, "before": before.get("prediction"), "after": after.get("prediction")}
            for before, after in pairs
            if before.get("prompt") == after.get("prompt")
        ]
        if rows and last_step:
            return Samples(f"From the run's evaluations at step 0 and step {last_step:,}.", rows)
    return None


def _generate_samples(run: Run, count: int, trust_remote_code: bool) -> Samples:
    """Answer the prompts that the run saved, with its trained model and then with the model that it started from."""
    prompts_file = run.path / PROMPTS
    saved = read_json_file(prompts_file) if prompts_file.is_file() else {}
    prompts = saved.get("prompts", [])[:count]
    if not prompts and (run.path / ROLLOUTS).is_dir():
        return Samples("The run's own rollouts follow.")
    if not prompts:
        return Samples("This run has no rows with a prompt to answer.")
    if not run.is_finished:
        return Samples("The run has not finished, so it has no model to answer yet.")
    if not run.has_model:
        return Samples("The run exported no model that could answer.")
    rows = [{**prompt, "before": None} for prompt in prompts]
    note = f"Rows of {prompts[0]['dataset']}, answered greedily for this report, up to {MAX_NEW_TOKENS} tokens."

    def answer(when: str, extra_stop_tokens: list[int], **model: Any) -> list[int]:
        """Load a model, put its greedy answers into the rows under `when`, and return its own stop tokens."""
        from framework.pipelines import TextGenerationPipeline

        say(f"{run.name}: answering {len(rows)} prompts with the model from {when} training (--samples 0 skips this)")
        gc.collect()  # Free any earlier model before this one is loaded.
        hide_loading_bars()
        if any("images" in prompt for prompt in prompts):
            model["image_options"] = saved.get("image_options")
        pipe = TextGenerationPipeline(trust_remote_code=trust_remote_code, **model)
        options = {"max_new_tokens": MAX_NEW_TOKENS, "do_sample": False, "eos_token_id": extra_stop_tokens}
        answers = pipe.complete([_as_prompt(prompt, pipe) for prompt in prompts], options)
        for row, text in zip(rows, answers, strict=True):
            row[when] = text.strip()
        return pipe.stop_tokens

    # The prompts use the training template, so the base model must stop at that template's tokens too.
    stop_tokens = answer("after", [], model=run.path / "output")
    if base := saved["model"]:
        try:
            answer(
                "before",
                stop_tokens,
                model=base["name_or_path"],
                model_revision=base["revision"],
                hub=base["hub"] or "auto",
            )
        except UserError as error:
            warn(f"{run.name} gets no answers from before training: {error}")
            return Samples(f"{note} The model that the run started from cannot be loaded.", rows)
    return Samples(note, rows)


def _as_prompt(saved: Mapping[str, Any], pipe: "TextGenerationPipeline") -> "Prompt":
    """Return a saved prompt's tokens, with the images that their placeholders stand for."""
    import numpy as np

    from framework.data import TokenSequence
    from framework.data.image_records import recorded_picture

    ids = np.array(saved["input_ids"], np.int32)
    if "images" not in saved:
        return ids
    processor = pipe.image_processor
    images = [processor.placed(recorded_picture(record)) for record in saved["images"]] if processor else []
    if [image.form.tokens for image in images] != [record["tokens"] for record in saved["images"]]:
        raise UserError(f"{saved['place']}: '{pipe.source.name}' no longer takes its images as it did in the run.")
    return TokenSequence(ids, np.zeros(len(ids), bool), images=tuple(images))
