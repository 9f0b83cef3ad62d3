"""What a run records about itself for its exports and its report."""

import numpy as np

from framework.core.log import evaluations, read_log
from framework.data import RunData
from framework.data.image_records import marked_text, whole_record_of
from framework.models import ModelSource, RunSummary
from framework.run.identity import RunIdentity
from framework.run.merge_rows import merge_rows
from framework.run.work_folder import WorkFolder

SAMPLE_PROMPTS = 16


def summarize_run(identity: RunIdentity, folder: WorkFolder, step: int) -> RunSummary:
    """Return what an export of `step` must know about the run. Checkpoints keep it for `espalier export`."""
    engine = identity.engine
    data = identity.objective.data
    files = engine.setup.source.files
    location = files.location if files.is_located else None
    optimizer = None
    if given := identity.details["optimizers"]["optimizer"]:
        rates = list(dict.fromkeys(float(given[f"group {number}"]["lr"]) for number in range(given["groups"])))
        optimizer = {"type": given["type"], "lr": rates[0] if len(rates) == 1 else rates}
    return RunSummary(
        step=step,
        stop_tokens=engine.workload.stop_tokens,
        max_length=data.longest_allowed,
        model=location.portable_name if location else files.name,
        hub=location.hub if location else None,
        chat_template=data.tokenizer.chat_template,
        rows=len(data.train.examples),
        metrics=evaluations(read_log(folder.log.path, mode="eval")).get(step, {}),
        base_weights=engine.fingerprint.base if engine.setup.is_as_configured else None,
        origin=files.manifest.get("origin") if location else None,
        optimizer=optimizer,
        merge_rows=merge_rows(identity.objective),
        counts=data.account_after(step),
        data_settings=dict(engine.setup.source.data_settings),
        image_options=data.image_options if data.image_processor else None,
    )


def write_sample_prompts(folder: WorkFolder, source: ModelSource, data: RunData) -> None:
    """Save where the run's model came from, and the first rows with a gold answer, from a validation set if any."""
    model = {}
    if source.files.is_located:
        _ = source.files.manifest  # It is read now, since nothing later may depend on the model's files.
        location = source.files.location
        model = {"name_or_path": location.portable_name, "hub": location.hub, "revision": location.revision}
    data_set = next(iter(data.val.values()), data.train)
    samples = []
    for row in data_set.examples.picked(np.flatnonzero(data_set.examples.column("has_gold_answer"))[:SAMPLE_PROMPTS]):
        last_turn = row.answers[0][-1]
        prompt, target = np.split(last_turn.input_ids, [last_turn.last_answer])
        sample = {"place": row.place, "dataset": data_set.name, "input_ids": prompt.tolist()}
        sample["prompt"] = marked_text(data.tokenizer, last_turn, stop=len(prompt))
        sample["target"] = data.decode(target.tolist())
        if images := last_turn[: len(prompt)].images:
            sample["images"] = list(map(whole_record_of, images))
        samples.append(sample)
    folder.write_prompts(model, samples, data.cfg.preprocessor.image)
