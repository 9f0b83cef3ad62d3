"""Converts a peer's length limit, and what it does with a longer row."""

from framework.convert.job import LLAMA_FACTORY, ONLINE_KINDS, SWIFT, TEXT_KINDS, Job

_SWIFT_OVERFLOW = {"delete": "drop", "right": "truncate", "left": "truncate_start", "split": "split", "raise": "error"}


def convert_lengths(job: Job) -> None:
    """Set `preprocessor.max_length` and `preprocessor.overflow`."""
    if job.peer == LLAMA_FACTORY:
        job.put("preprocessor", {"max_length": job.number("cutoff_len"), "overflow": _llama_factory_overflow(job)})
    elif job.peer == SWIFT:
        # Without a limit it takes the model's context, as we do.
        job.put("preprocessor.max_length", job.number("max_length"))
        job.put("preprocessor.overflow", _swift_overflow(job))
    else:
        _convert_trl_limit(job)


def _stop_at_long_rows(job: Job, why: str) -> str:
    job.notes.append(f"{why}, so a row that is too long stops the run. Then raise preprocessor.max_length.")
    return "error"


def _llama_factory_overflow(job: Job) -> str:
    if job.kind == "pt":
        return "split" if job.take("packing") else "truncate"
    if job.take("train_on_prompt") or (job.take("mask_history") and job.rows.has_history):
        return _stop_at_long_rows(job, "Nothing here cuts such dialogues as LLaMA-Factory does")
    return "truncate_both"


def _swift_overflow(job: Job) -> str:
    strategy = job.take("truncation_strategy")
    if job.kind in TEXT_KINDS and strategy != "delete":
        return _stop_at_long_rows(job, "Nothing here cuts such texts as ms-swift does")
    return _SWIFT_OVERFLOW[strategy]


def _convert_trl_limit(job: Job) -> None:
    limit = job.number("max_length", "max_seq_length")
    keeps_end = job.take("truncation_mode") == "keep_end"
    if job.kind in (*ONLINE_KINDS, "distillation"):
        limit = job.number("max_prompt_length")  # Earlier releases had it.
        keeps_end = True
    if limit is None or job.given.get("max_length", 0) is None:
        job.put("preprocessor.overflow", "error")
    elif job.kind == "gkd":
        job.put("preprocessor.max_length", limit)
        job.put("preprocessor.overflow", _stop_at_long_rows(job, "Nothing here cuts a row as TRL's GKD does"))
    else:
        cut = "truncate_start" if keeps_end else "truncate"
        job.put("preprocessor", {"max_length": limit, "overflow": "drop" if job.kind in ("rm", "reward") else cut})
