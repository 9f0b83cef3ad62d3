"""The config's sections for online training. They have the form that `schema.py` describes."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic

from framework.config.checker import Count, Name, Natural, Positive
from framework.config.fields import Auto, may_change_on_resume, written_as
from framework.core.precision import Precision

_SERVER_KEYS = "url", "headers", "max_sessions", "max_wait"
_CLIENT_KEYS = "url", "timeout", "retries", "concurrency"
_CORRECTION_KEYS = "importance_sampling", "importance_sampling_cap", "max_logp_difference"
_SIZE_KEYS = "kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens"
_KERNEL_KEYS = "dtype", "enforce_eager", "attention_config", "compilation_config", "kernel_config"


@dataclass(frozen=True, kw_only=True)
class Correction:
    """The keys of `train.rollout.engine` that say what is done where vLLM's probabilities are not the model's."""

    importance_sampling: Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate", "none"] = (
        "token_truncate"
    )
    importance_sampling_cap: Positive = 3.0
    max_logp_difference: Positive = 0.05


@dataclass(frozen=True)
class VllmEngine(Correction):
    """The keys of `train.rollout.engine` for a vLLM server."""

    type: Literal["vllm"]
    url: Annotated[str, pydantic.Field(pattern=r"^https?://[^/]")]
    timeout: Positive = 600
    retries: Natural = 3
    concurrency: Count = 256


@dataclass(frozen=True)
class InProcessVllm(Correction):
    """The keys of `train.rollout.engine` for vLLM in the training processes. They have vLLM's names."""

    type: Literal["vllm"]
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    kv_cache_memory_bytes: Auto | Count = "auto"
    max_num_seqs: Count = 256
    max_num_batched_tokens: Count = 8192
    enforce_eager: bool = False
    attention_config: dict[str, Any] = field(default_factory=dict)
    compilation_config: dict[str, Any] = field(default_factory=dict)
    kernel_config: dict[str, Any] = field(default_factory=dict)

    def precision(self, of_training: Precision) -> Precision:
        """Return the precision in which vLLM computes."""
        return of_training if self.dtype == "auto" else self.dtype


@dataclass(frozen=True)
class Rollout:
    """How completions are sampled."""

    num_generations: Annotated[int, pydantic.Field(ge=2)] = 8
    """The completions for each prompt, which are compared with one another."""
    num_generations_eval: Count = field(default=1, metadata=may_change_on_resume())
    """The completions for each validation prompt."""
    max_new_tokens: Count = 512
    """The most tokens in a completion, over all its turns and with the tools' results. Reasoning gets 8,192."""
    patience: Count | None = field(default=10, metadata=may_change_on_resume())
    """The steps after which a run stops if none has taught anything. With null, it goes on and is exported."""
    temperature: Positive = 1.0
    """What the logits are divided by, in sampling and in the loss."""
    top_p: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    """Samples among the likeliest tokens that together have this probability."""
    top_k: Natural = 0
    """Samples among this many of the likeliest tokens. With 0, there is no limit."""
    tools: list[Name] = field(default_factory=list)
    """The names, in the registry TOOLS, of the functions that the model may call."""
    environment: Name | dict[str, Any] | None = field(
        default=None, metadata=may_change_on_resume(*_SERVER_KEYS, *(f"*.{key}" for key in _SERVER_KEYS))
    )
    """A name in the registry ENVIRONMENTS, `{type, ...}`, or names for these, of which a row's `environment` is one."""
    max_reset_tokens: Natural = field(default=2048, metadata=may_change_on_resume())
    """The most tokens that an environment's `reset` may add to a prompt. The memory plan allows for them."""
    max_tool_turns: Count = 8
    """The most turns of a completion that the tools or the environment answer."""
    timeout: Positive = field(default=300, metadata=may_change_on_resume())
    """The seconds that one call of a reward function, a tool or an environment's method may take."""
    engine: Annotated[Literal["local"] | VllmEngine | InProcessVllm, written_as(Literal["local"] | dict[str, Any])] = (
        field(
            default="local", metadata=may_change_on_resume(*_CLIENT_KEYS, *_CORRECTION_KEYS, *_SIZE_KEYS, *_KERNEL_KEYS)
        )
    )
    """`local` samples with the trained model, and `{"type": "vllm"}` with vLLM, on a server if it has a `url`."""
    lag: Annotated[int, pydantic.Field(ge=0, le=1)] = 0
    """With 1, each step samples the next one's episodes before its update, which a server does while it trains."""


@dataclass(frozen=True)
class AnyReward:
    """The keys that an item of `train.rewards` takes whatever its type."""

    weight: float = 1.0
    """The factor on this function's result in the total reward."""
    name: Name | None = None
    """What the log calls it. The default is its type."""
    rows: dict[str, Any] | None = None
    """It judges only the rows that have this value, or one of a list, in each of these columns."""
