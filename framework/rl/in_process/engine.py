"""One rank's vLLM engine. This is the only file that calls the library."""

import gc
import itertools
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from framework.config import InProcessVllm
from framework.config.frozen import as_json
from framework.core import ConfigError, StepNotTaken, first_line, install_advice
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES, Runtime
from framework.engine import Feed, Request, Sampling
from framework.rl.in_process.isolation import keeping_default_group, keeping_process_settings
from framework.rl.policy_weights import NamedTensor
from framework.rl.vllm_requests import ServedSample, sampling_parameters, served_sample

_RELEASE = "0.36"
_IDLE_SECONDS = 1.0
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
"""The defaults of vLLM's variables, which the user may set otherwise."""
_ALWAYS: dict[str, Any] = {
    "distributed_executor_backend": "external_launcher",
    "weight_transfer_config": {"backend": "inproc"},
    "load_format": "dummy",
    "language_model_only": True,
    "generation_config": "vllm",
    "logprobs_mode": "raw_logprobs",
    # The cache has a size in bytes, so vLLM only checks that this share of the card is free.
    "gpu_memory_utilization": 0.01,
}


def require_vllm(runtime: Runtime) -> None:
    """Import vLLM, and raise a ConfigError unless it is the right release for this device."""
    variables = {name: os.environ.get(name, value) for name, value in _QUIET.items()}
    with keeping_process_settings(runtime.device, variables | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}):
        try:
            import vllm
            from vllm.platforms import current_platform
        except ImportError as error:
            raise ConfigError(
                f"train.rollout.engine: without a url, vLLM runs in this process, and it cannot be imported "
                f"({first_line(error)}). Add the url of a server, or install the extra. {install_advice('vllm')}"
            ) from None
    if not vllm.__version__.startswith(f"{_RELEASE}."):
        raise ConfigError(
            f"train.rollout.engine: this needs vLLM {_RELEASE}, and {vllm.__version__} is installed. "
            f"{install_advice('vllm')}"
        )
    if current_platform.device_type != runtime.device.type:
        raise ConfigError(
            f"train.rollout.engine: the run is on {runtime.device.type}, and the installed vLLM is not built for that. "
            "Change `device`, give this key the url of a server, or set it to local."
        )


class InProcessEngine:
    """Starts vLLM without weights, and leaves it asleep. All ranks build one together, and must `close` it.

    Args:
        describe: Writes the model's config and tokenizer to a folder.
        settings: The config's `train.rollout.engine`.
        runtime: The device and the precision of training.
        max_length: The most tokens of a prompt and its completion.
        cache_bytes: The size of the cache of keys and values.
        trust_remote_code: Whether the config's class may be the model's own code.
    """

    def __init__(
        self,
        describe: Callable[[Path], None],
        settings: InProcessVllm,
        runtime: Runtime,
        max_length: int,
        cache_bytes: int,
        trust_remote_code: bool,
    ) -> None:
        self.runtime = runtime
        self._device_module = torch.get_device_module(runtime.device)
        self._stream = self._device_module.Stream()
        self._numbers = itertools.count()
        self._has_own_group = not dist.is_initialized()
        distributed.join(even_alone=True)
        runtime.empty_cache()
        rank = {"RANK": str(distributed.rank()), "LOCAL_RANK": str(runtime.device.index or 0)}
        with tempfile.TemporaryDirectory() as folder, keeping_process_settings(runtime.device, rank), self._on_stream():
            from vllm import LLM

            describe(Path(folder))
            try:
                self._llm = LLM(
                    folder,
                    trust_remote_code=trust_remote_code,
                    dtype=DTYPES[settings.precision(runtime.precision)],
                    max_model_len=max_length,
                    kv_cache_memory_bytes=cache_bytes,
                    enable_sleep_mode=runtime.device.type != "cpu",
                    max_num_seqs=settings.max_num_seqs,
                    max_num_batched_tokens=settings.max_num_batched_tokens,
                    enforce_eager=settings.enforce_eager,
                    attention_config=as_json(settings.attention_config),
                    compilation_config=as_json(settings.compilation_config),
                    kernel_config=as_json(settings.kernel_config),
                    **_ALWAYS,
                )
            except Exception as error:  # It refuses a model or a setting with errors of many classes.
                if self._has_own_group:
                    distributed.leave()
                reason = " ".join(str(error).split())[:400]
                raise ConfigError(
                    f"train.rollout.engine: vLLM has not started ({type(error).__name__}: {reason}). Change the key "
                    "that this concerns, or set train.rollout.engine=local."
                ) from error
            self._stream = self._device_module.current_stream()  # vLLM may have chosen another.
            self._llm.init_weight_transfer_engine({"init_info": {}})
        self.sleep()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """CUDA graphs need a stream besides the default one, and vLLM would make that the trainer's for good."""
        self.runtime.synchronize()
        with self._device_module.stream(self._stream):
            yield
        self.runtime.synchronize()

    def wake(self, part: str) -> None:
        """Take the memory of the `weights`, whose values are lost until `load`, or that of the `kv_cache`."""
        self.runtime.empty_cache()  # vLLM allocates past torch's cache.
        with self._on_stream():
            self._llm.wake_up([part])

    def load(self, weights: Iterable[NamedTensor]) -> None:
        """Replace all weights."""
        with self._on_stream():
            self._llm.start_weight_update()
            self._llm.update_weights({"update_info": {"weights": iter(weights)}})
            self._llm.finish_weight_update()

    def sleep(self) -> None:
        """Give back the memory of the weights and of the cache, and forget all prefixes that have been computed."""
        with self._on_stream():
            self._llm.sleep(level=2)
        self.runtime.empty_cache()

    def serve(self, feed: Feed, sampling: Sampling, stop_tokens: Collection[int]) -> None:
        """Answer each request of the feed. New ones join the batch between two tokens."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self._llm.llm_engine
        waiting: dict[str, tuple[object, Request]] = {}
        with self._on_stream():
            try:
                while not feed.is_finished:
                    for key, request in feed.take(0 if waiting else _IDLE_SECONDS):
                        name = str(next(self._numbers))
                        parameters = SamplingParams(
                            **sampling_parameters(request, sampling, stop_tokens),
                            detokenize=False,
                            output_kind=RequestOutputKind.FINAL_ONLY,
                        )
                        engine.add_request(name, {"prompt_token_ids": request.prompt.tolist()}, parameters)
                        waiting[name] = key, request
                    for output in engine.step() if waiting else ():
                        key, request = waiting.pop(output.request_id)
                        feed.give(key, _as_sample(output.outputs[0], request, stop_tokens))
            finally:
                engine.abort_request(list(waiting))

    def close(self) -> None:
        """End the engine. Left to the garbage collector, it would destroy the trainer's process groups too."""
        with nullcontext() if self._has_own_group else keeping_default_group():
            self._llm.llm_engine.engine_core.shutdown()
        del self._llm
        gc.collect()
        self.runtime.empty_cache()


def _as_sample(completion: Any, request: Request, stop_tokens: Collection[int]) -> ServedSample:
    tokens = list(completion.token_ids)
    logprobs = [by_token[token].logprob for token, by_token in zip(tokens, completion.logprobs or (), strict=False)]
    sample = served_sample(tokens, logprobs, logprob_temperature=1.0)
    if not sample.is_whole(request, stop_tokens):
        raise StepNotTaken(
            f"train.rollout.engine: vLLM ended a sample after {len(tokens)} of {request.limit} tokens and without a "
            f"stop token, for the reason {completion.finish_reason!r}. Set this key to local. No step is lost."
        )
    return sample
