"""Converts the losses of ms-swift's embedding models and rerankers, whose options are environment variables."""

from typing import Any

from framework.convert.batches import average_of_means, division_of
from framework.convert.job import Job

_PAIRED = "cosine_similarity", "contrastive", "online_contrastive"
# Each variable, with its default.
_VARIABLES: dict[str, Any] = {
    "INFONCE_TEMPERATURE": 0.1,
    "INFONCE_USE_BATCH": True,
    "INFONCE_HARD_NEGATIVES": None,
    "INFONCE_MASK_FAKE_NEGATIVE": False,
    "INFONCE_FAKE_NEG_MARGIN": 0.1,
    "INFONCE_INCLUDE_QQ": False,
    "INFONCE_INCLUDE_DD": False,
    "MAX_POSITIVE_SAMPLES": 1,
    "MAX_NEGATIVE_SAMPLES": 7,
    "LISTWISE_RERANKER_TEMPERATURE": 1.0,
    "LISTWISE_RERANKER_MIN_GROUP_SIZE": 2,
    "GENERATIVE_RERANKER_POSITIVE_TOKEN": "yes",
    "GENERATIVE_RERANKER_NEGATIVE_TOKEN": "no",
}


def retrieval_loss(job: Job) -> dict[str, Any]:
    """Return `train.loss` for a job that embeds or reranks."""
    job.defaults |= _VARIABLES
    job.given |= {name: job.environment[name] for name in _VARIABLES if name in job.environment}
    job.taken.update(_VARIABLES)
    return _embedding_loss(job) if job.kind == "embedding" else _ranking_loss(job)


def _is_on(job: Job, name: str) -> bool:
    return str(job.take(name)).lower() in ("1", "true", "t", "yes", "y", "on")


def _embedding_loss(job: Job) -> dict[str, Any]:
    name = job.take("loss_type")
    loss = {"type": name} if name in _PAIRED else _infonce(job)
    if name not in (*_PAIRED, "infonce"):
        job.leave("loss_type", "infonce takes its place")
    division = division_of(job)
    if name == "online_contrastive" and division.each < division.rows:
        job.leave("per_device_train_batch_size", "ms-swift picks hard pairs in each micro-batch, and we in the step")
    # ms-swift embeds the rows' texts as they are, without the prompts that are saved with the model.
    job.put("model", {"pooling": "last", "query_prompt": "", "document_prompt": "", "default_prompt": ""})
    sizes = job.take("mrl_dims")
    return loss | ({"mrl_dims": {str(size): weight for size, weight in sizes.items()}} if sizes else {})


def _infonce(job: Job) -> dict[str, Any]:
    loss: dict[str, Any] = {"type": "infonce", "temperature": job.number("INFONCE_TEMPERATURE")}
    wanted = job.number("INFONCE_HARD_NEGATIVES")
    if wanted is not None and job.rows.negatives != {wanted}:
        job.leave("INFONCE_HARD_NEGATIVES", "every negative of a row counts once here. Give each row that many")
    if not _is_on(job, "INFONCE_USE_BATCH"):
        return loss | {"pool_size": 1}
    division = division_of(job)
    if division.accumulation > 1:  # Its negatives come from all processes, but from one micro-batch of each.
        loss["pool_size"] = division.each * division.replicas
    if _is_on(job, "INFONCE_MASK_FAKE_NEGATIVE"):
        loss["false_negative_margin"] = job.number("INFONCE_FAKE_NEG_MARGIN")
    if _is_on(job, "INFONCE_INCLUDE_QQ"):
        loss["query_query"] = True
    if _is_on(job, "INFONCE_INCLUDE_DD"):
        loss["document_document"] = True
        if any(job.rows.negatives):
            job.leave("INFONCE_INCLUDE_DD", "ms-swift also compares a positive with its own row's negatives")
    return loss


def _ranking_loss(job: Job) -> dict[str, Any]:
    for name, counts in (("MAX_POSITIVE_SAMPLES", job.rows.positives), ("MAX_NEGATIVE_SAMPLES", job.rows.negatives)):
        if max(counts, default=0) > job.number(name):
            job.leave(name, f"a row has {max(counts)}, of which ms-swift draws a sample, and here all are trained")
        elif name == "MAX_POSITIVE_SAMPLES" and max(counts, default=0) > 1:
            job.leave(name, "ms-swift repeats a row's negatives for each positive. Give each positive a row")
    for name in ("GENERATIVE_RERANKER_POSITIVE_TOKEN", "GENERATIVE_RERANKER_NEGATIVE_TOKEN"):
        if job.take(name) != _VARIABLES[name]:
            job.leave(name, "the answers are yes and no here")
    name = job.take("loss_type")
    if name == "listwise_reranker":
        if min(job.rows.negatives, default=1) + 1 < job.number("LISTWISE_RERANKER_MIN_GROUP_SIZE"):
            job.leave("LISTWISE_RERANKER_MIN_GROUP_SIZE", "remove the rows that have fewer documents")
        return {"type": "listwise", "temperature": job.number("LISTWISE_RERANKER_TEMPERATURE")}
    if name != "pointwise_reranker":
        job.leave("loss_type", "pointwise takes its place")
    if len(job.rows.negatives) == 1:  # Rows of one size make all averages the same.
        return {"type": "pointwise"}
    return {"type": "pointwise", "average": average_of_means(job, "documents", "documents", "rows")}
