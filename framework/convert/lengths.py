"""Converts a peer's length limit, and what it does with a longer row."""

from framework.convert.job import LLAMA_FACTORY, ONLINE_KINDS, SWIFT, TEXT_KINDS, TRL, Job

_SWIFT_OVERFLOW = {"delete": "drop", "right": "truncate", "left": "truncate_start", "split": "split", "raise": "error"}


def convert_lengths(job: Job) -> None:
    """Set `preprocessor.max_length` and `preprocessor.overflow`."""
    {LLAMA_FACTORY: _convert_cutoff, SWIFT: _convert_swift_limit, TRL: _convert_trl_limit}[job.peer](job)


def _cut_otherwise(job: Job, setting: str, nearest: str, difference: str) -> None:
    """Deal with a cut that we lack, which matters only if a row is too long.

    The row with the most characters is measured here. If it fits, any other that does not will stop the run.
    """
    limit = job.config.safe_get("preprocessor.max_length") or job.model_config.get("max_position_embeddings")
    text = job.rows.longest_text
    length = job.from_model(lambda files: len(files.tokenizer.encode(text, verbose=False)))
    is_cut = bool(limit and length and length > limit)
    job.put("preprocessor.overflow", nearest if is_cut else "error")
    if is_cut:
        job.leave(setting, f"a row is longer, and {difference}")


def _convert_cutoff(job: Job) -> None:
    job.put("preprocessor.max_length", job.number("cutoff_len"))
    if job.kind == "pt":
        job.put("preprocessor.overflow", "split" if job.take("packing") else "truncate")
    elif job.take("train_on_prompt"):
        _cut_otherwise(job, "cutoff_len", "truncate", "LLaMA-Factory cuts its prompt too, where we cut only its end")
    elif job.take("mask_history") and job.rows.has_history:
        difference = "LLaMA-Factory drops its earliest turns, where we shorten its longest texts"
        _cut_otherwise(job, "cutoff_len", "truncate_prompt", difference)
    else:
        job.put("preprocessor.overflow", "truncate_both")


def _convert_swift_limit(job: Job) -> None:
    """Without a limit ms-swift takes the model's context, as we do."""
    job.put("preprocessor.max_length", job.number("max_length"))
    strategy = job.take("truncation_strategy")
    if job.kind in TEXT_KINDS and strategy != "delete":
        _cut_otherwise(job, "truncation_strategy", "truncate", "ms-swift cuts off the tokens that close it too")
    elif job.kind in ONLINE_KINDS and strategy == "left":
        difference = "ms-swift samples after the cut prompt but trains after the whole one. Here both use the cut one"
        _cut_otherwise(job, "max_length", "truncate_start", difference)
    elif job.images.count and strategy in ("left", "right"):
        _cut_otherwise(job, "truncation_strategy", _SWIFT_OVERFLOW[strategy], "ms-swift cuts around its images")
    else:
        job.put("preprocessor.overflow", _SWIFT_OVERFLOW[strategy])


def _convert_trl_limit(job: Job) -> None:
    limit = job.number("max_seq_length", "max_length")
    keeps_end = job.take("truncation_mode") == "keep_end"
    if job.kind in (*ONLINE_KINDS, "distillation"):
        limit = job.number("max_prompt_length")  # Earlier releases had it.
        keeps_end = True
    if limit is None or job.given.get("max_length", 0) is None:
        job.put("preprocessor.overflow", "error")
        return
    job.put("preprocessor.max_length", limit)
    if job.kind == "gkd":
        _cut_otherwise(job, "max_length", "truncate_start", "TRL's GKD cuts it in a way of its own")
    elif job.kind in ("rm", "reward"):
        job.put("preprocessor.overflow", "drop")
    else:
        job.put("preprocessor.overflow", "truncate_start" if keeps_end else "truncate")
