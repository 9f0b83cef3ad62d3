"""Converts the settings of a peer's job that choose its objective, its loss and how it samples."""

from collections.abc import Mapping

from framework.config.peer_keys import SAME_VALUE
from framework.convert.job import LLAMA_FACTORY, Job
from framework.convert.peers import TRAINERS_OF_KINDS

_DEFAULT_LOSSES = {
    "sft-trainer": "cross-entropy",
    "dpo-trainer": "sigmoid",
    "kto-trainer": "kto",
    "grpo-trainer": "dapo",
    "reward-trainer": "bradley-terry",
    "distill-trainer": "jsd",
    "embedding-trainer": "infonce",
    "reranker-trainer": "pointwise",
}
_OUR_LOSSES = {
    "nll": "cross-entropy",
    "chunked_nll": "cross-entropy",
    "bnpo": "dapo",
    "pointwise_reranker": "pointwise",
    "listwise_reranker": "listwise",
}
_WITHOUT_REFERENCE = "cross-entropy", "orpo", "simpo", "cpo", "bradley-terry", "jsd"
_OUR_REWARDS = {"accuracy": "math", "accuracy_reward": "math"}


def convert_loss(job: Job, loss_options: Mapping[str, set[str]]) -> None:
    """Set the trainer, the loss and how it samples. `loss_options` has the keys that each of our losses takes."""
    trainer = TRAINERS_OF_KINDS[job.kind]
    job.put("train.type", trainer)
    default = job.kind if job.kind in ("orpo", "simpo", "cpo", "rloo") else _DEFAULT_LOSSES[trainer]
    given = job.items("loss_type", "pref_loss") if job.peer != LLAMA_FACTORY or job.kind == "dpo" else []
    if default in ("orpo", "simpo", "cpo"):  # The kind of job is the loss, except that CPO's trainer also runs SimPO.
        given = [name for name in given if name == "simpo"]
    names = [_OUR_LOSSES.get(name, name) for name in given] or [default]
    if not all(name in loss_options for name in names):
        job.leave(
            "pref_loss" if job.peer == LLAMA_FACTORY else "loss_type", f"there is no such loss; {default} is used"
        )
        names = [default]
    job.put("train.loss.type", names if len(names) > 1 else names[0])
    if trainer in ("grpo-trainer", "distill-trainer"):
        _convert_sampling(job, trainer)
    options = {option for name in names for option in loss_options[name]}
    for option in sorted(options | {"loss_weights"} if len(names) > 1 else options):
        aliases = [name for name, key in SAME_VALUE.items() if key == f"train.loss.{option}"] or [option]
        value = job.take(*aliases)
        job.put(f"train.loss.{option}", None if option == "rpo_alpha" and not value else value)
    if names[0] not in _WITHOUT_REFERENCE:
        job.carry("ref_model")


def _convert_sampling(job: Job, trainer: str) -> None:
    if trainer == "distill-trainer":
        job.carry("teacher_model", "teacher_model_name_or_path")
        job.carry("lmbda")
        if not job.config.safe_get("train.on_policy"):
            return job.carry("gkd_logits_topk")
    else:
        job.carry("num_generations")
        rewards = job.items("reward_funcs")
        entries = [{"type": _OUR_REWARDS.get(name, name)} for name in rewards]
        models = job.items("reward_model", "reward_model_name_or_path")
        entries += [{"type": "reward-model", "name_or_path": name} for name in models]
        for entry, weight in zip(entries, job.items("reward_weights"), strict=False):
            entry["weight"] = weight
        job.put("train.rewards", entries or None)
        if own := [str(name) for name in rewards if name not in _OUR_REWARDS]:
            job.notes.append(f"Register these reward functions in a file that `plugins` names: {', '.join(own)}.")
    job.put("train.rollout.max_new_tokens", job.number("max_completion_length", "max_new_tokens"))
    for name in ("temperature", "top_p", "top_k"):
        value = job.number(name)
        job.put(f"train.rollout.{name}", value if value and value > 0 else None)
