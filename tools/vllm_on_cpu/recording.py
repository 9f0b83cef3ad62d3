"""Records what the real server replies, for the tests' mock to follow."""

import json
import tempfile
from pathlib import Path
from typing import Any

import requests

from tests.support import vllm_script
from vllm_on_cpu.server import VLLM, serving

_KEPT_SETTINGS = {
    "model_config": (
        "logprobs_mode",
        "max_model_len",
        "dtype",
        "quantization",
        "model",
        "hf_overrides",
        "hf_config_path",
        "word_embeddings_untied_by_checkpoint",
    ),
    "load_config": ("load_format",),
    "weight_transfer_config": ("backend",),
    "lora_config": ("max_lora_rank", "target_modules"),
}
"""The part of `/server_info` that is kept. The rest is long, and describes the machine."""


def record(environment: Path, target: Path) -> None:
    """Put the requests of `tests/support/vllm_script.py` to each of its servers, and write the replies to `target`."""
    servers = {}
    with tempfile.TemporaryDirectory() as folder:
        vllm_script.write_models(Path(folder))
        for name, settings in vllm_script.SERVERS.items():
            with serving(environment, f"{folder}/first", vllm_script.as_flags(settings)) as url:
                info = requests.get(f"{url}/server_info?config_format=json", timeout=120).json()
                servers[name] = {"server_info": _kept(info), "replies": vllm_script.replies(url, Path(folder), name)}
        text = json.dumps({"recorded_from": VLLM, "servers": servers}, indent=1).replace(folder, "FOLDER")
    target.write_text(text + "\n", encoding="utf-8")


def _kept(info: dict[str, Any]) -> dict[str, Any]:
    config = info["vllm_config"]
    sections = {
        name: config[name] and {key: config[name][key] for key in keys} for name, keys in _KEPT_SETTINGS.items()
    }
    variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    return {"vllm_config": sections, "vllm_env": {variable: info["vllm_env"][variable]}}
