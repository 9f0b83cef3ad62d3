"""Converts how a peer's job samples completions, and what rewards them."""

from typing import Any

from framework.convert.batches import division_of
from framework.convert.job import SWIFT, TRL, Job

_REWARDS: dict[str, dict[str, dict[str, Any]]] = {
    TRL: {
        "accuracy_reward": {"type": "math"},
        "think_format_reward": {"type": "regex", "pattern": r"\A<think>(?!.*<think>).*</think>"},
        "get_soft_overlong_punishment": {"type": "length-penalty", "max_tokens": 1280, "free_tokens": 1024},
    },
    SWIFT: {
        "accuracy": {"type": "math"},
        "format": {"type": "regex", "pattern": r"\A<think>.*</think>\s*<answer>.*</answer>\Z"},
    },
}


def convert_sampling(job: Job) -> None:
    """Set `train.rollout`, but for the number of completions."""
    job.put("train.rollout.max_new_tokens", job.number("max_new_tokens", "max_completion_length"))
    for name in ("temperature", "top_p", "top_k"):
        value = job.number(name)
        job.put(f"train.rollout.{name}", value if value and value > 0 else None)
    division = division_of(job)
    for name, of_one_step in (
        ("steps_per_generation", division.accumulation),
        ("generation_batch_size", division.rows),
    ):
        if job.number(name) not in (None, of_one_step):
            job.leave(name, "each step samples its own completions here")
    if job.take("use_vllm") and job.images.count:
        job.take(*(name for name in job.given if name.startswith(("vllm_", "rollout_importance_sampling_"))))
        job.leave("use_vllm", "vLLM is not given images here, so the model itself samples, without importance weights")
    elif job.take("use_vllm"):
        job.put("train.rollout.engine", {"type": "vllm", **_place_of_vllm(job), **_correction(job)})


def _place_of_vllm(job: Job) -> dict[str, Any]:
    urls = job.items("vllm_server_base_url")
    hosts = job.items("vllm_server_host")
    ports = job.items("vllm_server_port")
    if job.take("vllm_mode") != "server":
        options = {"max_num_seqs": job.number("vllm_max_num_seqs"), "enforce_eager": job.take("vllm_enforce_eager")}
        return {key: value for key, value in options.items() if value}
    job.notes.append(f"Start the server as the guide to vLLM shows, and not with {job.peer}'s own command.")
    host = "127.0.0.1" if hosts in ([], ["0.0.0.0"]) else hosts[0]
    return {"url": urls[0] if urls else f"http://{host}:{ports[0]}"}


def _correction(job: Job) -> dict[str, Any]:
    if job.peer == SWIFT:
        mode = job.take("rollout_importance_sampling_mode")
        cap = job.number("rollout_importance_sampling_threshold")
    else:
        mode = job.take("vllm_importance_sampling_mode") if job.take("vllm_importance_sampling_correction") else None
        cap = job.number("vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap")
    return {"importance_sampling": mode, "importance_sampling_cap": cap} if mode else {"importance_sampling": "none"}


def convert_rewards(job: Job) -> None:
    """Set `train.rewards`, in the order to which the peer's weights refer."""
    functions = [_reward(job, str(name)) for name in job.items("reward_funcs")]
    names = job.items("reward_model", "reward_model_name_or_path")
    models = [{"type": "reward-model", "name_or_path": name} for name in names]
    entries = functions + models if job.peer == SWIFT else models + functions
    for entry, weight in zip(entries, job.items("reward_weights"), strict=False):
        entry["weight"] = weight
    job.put("train.rewards", entries or None)
    if not entries:
        job.leave(
            "reward_funcs", "the job's own script has them. Register each in a plug-in, and list it in train.rewards"
        )


def _reward(job: Job, name: str) -> dict[str, Any]:
    if name in _REWARDS.get(job.peer, {}):
        return dict(_REWARDS[job.peer][name])
    if (job.peer, name) == (SWIFT, "soft_overlong"):
        limit = job.number("soft_max_length", "max_completion_length")
        if limit >= job.config.train.rollout.max_new_tokens:  # Past its limit, ms-swift's penalty goes on falling.
            return {
                "type": "length-penalty",
                "max_tokens": limit,
                "free_tokens": limit - job.number("soft_cache_length"),
            }
    job.leave("reward_funcs", f"register '{name}' in a file that `plugins` names")
    return {"type": name}
