"""What a vLLM server says of itself, and whether it suits a run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from framework.core import ModelConfig, Precision
from framework.engine import Sampling
from framework.rl.vllm_requests import temperature_problems

_PRECISIONS: dict[str, Precision] = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
_MODEL_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "num_experts_per_tok",
    "tie_word_embeddings",
    "hidden_act",
    "rms_norm_eps",
    "rope_parameters",
)
"""The keys of a model's config that are compared. A difference in any other shows in the probabilities."""


@dataclass(frozen=True)
class ServerInfo:
    """The settings with which a server was started. Loading weights changes none of them.

    Attributes:
        logprobs_mode: Whether its log-probabilities are `raw`, or `processed` by the temperature, `top_p` and `top_k`.
        max_length: The most tokens of a prompt and its completion.
        dtype: The precision of its weights.
        quantization: The format to which it quantizes them, if any.
        load_format: How it reads them.
        model: The folder or the hub id that it was started on, or None if flags have changed that model's config.
        is_untied: Whether it has untied the output layer, against that config, because the files have one.
        max_adapter_rank: The highest rank of an adapter that a client may load, which is 0 if it takes none.
        takes_patches: Whether it can be sent only the entries of its weights that have changed.
    """

    logprobs_mode: str
    max_length: int
    dtype: Precision
    quantization: str | None
    load_format: str
    model: str | None
    is_untied: bool
    max_adapter_rank: int
    takes_patches: bool

    @classmethod
    def parse(cls, reply: Mapping[str, Any]) -> Self:
        """Read the reply of `/server_info`. One in another form raises a LookupError, TypeError or ValueError."""
        config = reply["vllm_config"]
        model = config["model_config"]
        lora = config["lora_config"]
        takes_adapters = lora and not lora["target_modules"] and reply["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
        transfer = config["weight_transfer_config"]
        return cls(
            model["logprobs_mode"],
            int(model["max_model_len"]),
            _PRECISIONS[model["dtype"]],
            model["quantization"],
            config["load_config"]["load_format"],
            None if model["hf_overrides"] or model["hf_config_path"] else model["model"],
            model["word_embeddings_untied_by_checkpoint"],
            lora["max_lora_rank"] if takes_adapters else 0,
            bool(transfer) and transfer["backend"] == "sparse_disk" and not lora,  # vLLM cannot do both.
        )

    def logprob_temperature(self, sampling: Sampling) -> float:
        """Return the temperature of the log-probabilities that come with its samples."""
        return sampling.temperature if self.logprobs_mode == "processed_logprobs" else 1.0

    def problems(self, sampling: Sampling) -> Iterator[str]:
        """Yield what keeps it from sampling for a run, each with its key and its fix."""
        yield from temperature_problems(sampling.temperature)
        if self.logprobs_mode not in ("raw_logprobs", "processed_logprobs"):
            yield (
                f"train.rollout.engine: the server gives {self.logprobs_mode}, and no log-probabilities. Start it "
                "without --logprobs-mode."
            )
        if self.logprobs_mode == "processed_logprobs" and (sampling.top_k or sampling.top_p < 1):
            key = "top_k" if sampling.top_k else "top_p"
            yield (
                f"train.rollout.{key}: the server normalises its log-probabilities over the tokens that this leaves, "
                "so they cannot be compared with the trained model's. Start it without --logprobs-mode."
            )
        if self.quantization is not None:
            yield (
                f"train.rollout.engine: the server quantizes its model ({self.quantization}), and would not sample "
                "from the weights that are trained. Start it on an unquantized model, without --quantization."
            )
        if self.load_format == "dummy":
            yield "train.rollout.engine: the server reads no weights. Start it without --load-format dummy."

    def differences(self, folder: Path, base: ModelConfig) -> list[str]:
        """Return the settings in which its model differs from the one in `folder`.

        A server tells only its model's name. Unless that is a folder here, it is taken to have the run's `base` model.
        """
        found = _read_settings(Path(self.model)) if self.model and Path(self.model).is_absolute() else {}
        theirs = found or _settings(base)
        if self.is_untied:
            theirs["tie_word_embeddings"] = False
        ours = _read_settings(folder)
        return [
            f"{key} is {json.dumps(theirs[key])} there and {json.dumps(ours[key])} here"
            for key in ours
            if key in theirs and theirs[key] != ours[key]
        ]


def _read_settings(folder: Path) -> dict[str, object]:
    from transformers import AutoConfig

    with suppress(OSError, ValueError):  # It is on the server's machine alone, or needs code of its own.
        if (folder / "config.json").is_file():
            return _settings(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    return {}


def _settings(config: ModelConfig) -> dict[str, object]:
    values = config.get_text_config().to_dict()
    return {key: values[key] for key in _MODEL_KEYS if key in values}
