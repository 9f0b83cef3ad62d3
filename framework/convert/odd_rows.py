"""Names the irregular rows that a peer trains otherwise than we do. Each tool has its own way with them."""

from framework.convert.job import SWIFT, TRL, Job
from framework.convert.model_files import ModelFiles

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}


def check_odd_rows(job: Job) -> None:
    """Leave the job's data unconverted if its rows would not give the peer's tokens."""
    rows = job.rows
    setting = job.data_setting
    if job.peer == TRL and (roles := sorted(rows.roles - _USUAL_ROLES)):
        job.leave(setting, f"TRL writes the role '{roles[0]}' as it stands, and here it gets its usual name")
    if job.kind in ("sft", "gkd") and rows.has_odd_turns:
        job.leave(
            setting,
            f"some rows' turns do not alternate from a question to a last answer, and {job.peer} skips those or trains "
            "other tokens of them",
        )
    if job.peer == SWIFT and rows.has_empty_system:
        job.leave(setting, "ms-swift gives a row whose system prompt is empty none at all, and not the default one")
    tags = rows.tags - {"<image>"} if rows.images.count else rows.tags
    if tags and (typed := tags & (job.from_model(_special_tokens) or set())):
        job.leave(
            setting,
            f"its texts hold the token {min(typed)}, which {job.peer} trains as one. Set preprocessor.markers=tokens, "
            "and look at the rows with `espalier preview`",
        )


def _special_tokens(files: ModelFiles) -> set[str]:
    return {token.content for token in files.tokenizer.added_tokens_decoder.values() if token.special}
