"""Samples on a vLLM server, which gets the weights through files."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import requests
from requests.adapters import HTTPAdapter, Retry

from framework.config import Secret, VllmEngine
from framework.core import StepNotTaken, first_line
from framework.engine import Feed, Request, Sample, Sampling

_BUSY_STATUSES = 429, 500, 502, 503, 504
_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.005


class VllmClient:
    """Talks to one server. Every request may be repeated safely, and is, if it fails or takes too long."""

    def __init__(self, settings: VllmEngine) -> None:
        self.settings = settings
        address, _, self.query = settings.url.partition("?")  # A gateway may want a token there.
        self.url = address.rstrip("/").removesuffix("/v1")
        retry = Retry(
            settings.retries,
            allowed_methods=None,
            status_forcelist=_BUSY_STATUSES,
            backoff_factor=1,
            raise_on_status=False,
        )
        self.session = requests.Session()
        self.session.mount(self.url, HTTPAdapter(pool_maxsize=settings.concurrency, max_retries=retry))
        if key := os.environ.get("VLLM_API_KEY"):
            self.session.headers["Authorization"] = Secret(f"Bearer {key}")

    def check(self) -> None:
        """Raise unless the server answers, and has the routes through which it takes weights."""
        self._post("/reset_prefix_cache")

    def load_weights(self, folder: Path) -> None:
        """Make the server read the model in `folder`, and forget what the earlier weights have computed."""
        self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}})
        answer = self._post("/reset_prefix_cache")
        if isinstance(answer, Mapping) and answer.get("success") is False:
            raise self._failure("cannot clear its prefix cache. Let no other client use it during the run")

    def serve(self, feed: Feed, sampling: Sampling, stop_tokens: Collection[int]) -> None:
        """Answer each request of the feed as it arises, with the server's log-probabilities."""
        pool = ThreadPoolExecutor(self.settings.concurrency)
        keys: dict[Future[Sample], object] = {}
        try:
            while not feed.is_finished:
                for key, request in feed.take(0 if keys else _IDLE_SECONDS):
                    keys[pool.submit(self._sample_one, request, sampling, stop_tokens)] = key
                for future in wait(keys, _POLL_SECONDS, FIRST_COMPLETED).done:
                    feed.give(keys.pop(future), future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _sample_one(self, request: Request, sampling: Sampling, stop_tokens: Collection[int]) -> Sample:
        body = {
            "prompt": request.prompt.tolist(),
            "max_tokens": request.limit,
            "seed": int(np.random.RandomState(request.seed).randint(2**31)),
            **asdict(sampling),
            # The server would otherwise take these two from the model's generation config.
            "repetition_penalty": 1.0,
            "min_p": 0.0,
            "stop_token_ids": list(stop_tokens),
            "logprobs": 0,
            "return_token_ids": True,
        }
        answer = self._post("/v1/completions", body)
        try:
            choice = answer["choices"][0]
            tokens = list(map(int, choice["token_ids"]))
            logprobs = list(map(float, choice["logprobs"]["token_logprobs"]))
        except (LookupError, TypeError, ValueError):
            raise self._failure("gave no token ids with log-probabilities. Use vLLM 0.36 or later") from None
        if not 0 < len(tokens) == len(logprobs) <= request.limit or choice.get("finish_reason") not in (
            "stop",
            "length",
        ):
            raise self._failure(
                f"ended a sample of {len(tokens)} tokens with the reason {choice.get('finish_reason')!r}"
            )
        # The mean surprise of the drawn tokens is an unbiased estimate of the entropy.
        return Sample(tokens, -sum(logprobs), logprobs)

    def _post(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        try:
            response = self.session.post(self.url + route, params=self.query, json=body, timeout=self.settings.timeout)
            if response.status_code == 404 and not route.startswith("/v1"):
                raise self._failure(f"has no route {route}. Start it with VLLM_SERVER_DEV_MODE=1")
            if not response.ok:
                raise self._failure(f"answered {route} with status {response.status_code}: {response.text[:300]!r}")
            return response.json() if response.content else None
        except requests.RequestException as error:
            raise self._failure(f"did not answer {route} ({first_line(error)}). Check that it runs") from None

    def _failure(self, problem: str) -> StepNotTaken:
        return StepNotTaken(f"train.rollout.engine: the server at {self.url} {problem}. No step is lost.")


def importance_weights(log_ratios: np.ndarray, settings: VllmEngine) -> np.ndarray:
    """Return a weight for each token of a completion, given our log-probabilities minus the server's."""
    level, _, treatment = settings.importance_sampling.partition("_")
    if level == "sequence":
        log_ratios = np.full_like(log_ratios, log_ratios.sum())
    ratios = np.exp(log_ratios.clip(max=50))
    cap = settings.importance_sampling_cap
    return np.where(ratios > cap, cap if treatment == "truncate" else 0.0, ratios)
