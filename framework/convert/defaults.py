"""Supplies the value that each setting has in a peer's job that does not give it.

`tools/real_peers.py` writes `peer_defaults.json` from the peers' own classes of settings. The tables here add what
a peer works out only as it starts.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from framework.convert.job import LLAMA_FACTORY, SWIFT, TRL, Job

RECORDED_DEFAULTS = Path(__file__).with_name("peer_defaults.json")
_TRL_COMMANDS = {"pt": "sft", "simpo": "cpo", "rm": "reward"}
_SWIFT_RLHF: dict[str, dict[str, Any]] = {
    "dpo": {"beta": 0.1, "loss_scale": "last_round"},
    "cpo": {"beta": 0.1, "loss_scale": "last_round"},
    "simpo": {"beta": 2.0, "loss_scale": "last_round"},
    "orpo": {"beta": 0.1, "loss_scale": "default"},
    "kto": {"beta": 0.1, "loss_scale": "last_round"},
    "rm": {"loss_scale": "last_round"},
    "grpo": {"beta": 0.04, "loss_type": "grpo", "truncation_strategy": "left", "gradient_accumulation_steps": 1},
    "gkd": {"beta": 0.5, "loss_scale": "last_round"},
}
_SWIFT_MEGATRON = {"tuner_type": "full", "global_batch_size": 16}
_LLAMA_FACTORY_V1 = {
    "per_device_train_batch_size": 1,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "finetuning_type": "full",
    "weight_decay": 0.01,
}


@cache
def _recorded() -> dict[str, dict[str, dict[str, Any]]]:
    return json.loads(RECORDED_DEFAULTS.read_text(encoding="utf-8"))


def defaults_of(job: Job) -> dict[str, Any]:
    """Return the defaults of the job's peer for its kind of job."""
    commands = _recorded()[job.peer]
    if job.peer == TRL:
        own = commands.get(_TRL_COMMANDS.get(job.kind, job.kind), commands["sft"])
        return commands["all"] | own | {"bf16": not job.given.get("fp16")}
    if job.peer == LLAMA_FACTORY:
        of_version = _LLAMA_FACTORY_V1 if "model" in job.given else {}
        return commands["all"] | {"packing": job.kind == "pt"} | of_version
    assert job.peer == SWIFT
    command = "rlhf" if job.kind in _SWIFT_RLHF else "pt" if job.kind == "pt" else "sft"
    defaults = commands["all"] | commands[command] | {"truncation_strategy": "delete"}
    defaults |= _SWIFT_RLHF.get(job.kind, {}) | (_SWIFT_MEGATRON if job.is_megatron else {})
    method = job.given.get("tuner_type") or job.given.get("train_type") or defaults["tuner_type"]
    return defaults | {"learning_rate": 1e-5 if method == "full" and not job.given.get("adapters") else 1e-4}
