"""Samples on a vLLM server, which gets the weights through files."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from framework.config import Secret, VllmEngine
from framework.core import StepNotTaken, first_line
from framework.engine import Feed, Request, Sample, Sampling
from framework.rl.vllm_info import ServerInfo
from framework.rl.vllm_requests import sampling_parameters, served_sample

_BUSY_STATUSES = 429, 500, 502, 503, 504
_ADAPTER_NAME = "espalier-policy"
_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.005
_ADVICE_ON_PATCHES = "Restart it, and if this happens again, without --weight-transfer-config"


class VllmClient:
    """Talks to one server. A request that fails or takes too long is repeated, which never changes its effect."""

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
        self._adapter: str | None = None
        self.session = requests.Session()
        self.session.mount(self.url, HTTPAdapter(pool_maxsize=settings.concurrency, max_retries=retry))
        if key := os.environ.get("VLLM_API_KEY"):
            self.session.headers["Authorization"] = Secret(f"Bearer {key}")

    @cached_property
    def info(self) -> ServerInfo:
        """The settings with which the server was started."""
        reply = self._ask("GET", "/server_info", query="config_format=json")
        try:
            return ServerInfo.parse(reply)
        except (LookupError, TypeError, ValueError):
            raise self._failure("describes itself in an unknown form. Use vLLM 0.36") from None

    def check(self) -> None:
        """Raise unless the server answers, and has the routes through which it takes weights."""
        self._ask("POST", "/reset_prefix_cache")

    def load_weights(self, folder: Path) -> None:
        """Make the server read the model in `folder`, and forget what the earlier weights have computed."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}}
        self._ask("POST", "/collective_rpc", body, advice=_advice_on_reading(folder))
        self._adapter = None
        self._forget_prefixes()

    def load_adapter(self, folder: Path) -> None:
        """Make the server sample with the adapter in `folder` on the weights that it has, in place of any other."""
        body = {"lora_name": _ADAPTER_NAME, "lora_path": str(folder.resolve()), "load_inplace": True}
        self._ask("POST", "/v1/load_lora_adapter", body, advice=_advice_on_reading(folder))
        self._adapter = _ADAPTER_NAME
        self._forget_prefixes()

    def weights_label(self) -> str:
        """Return the text that a client has last attached to the server's weights."""
        return str(self._ask("GET", "/weight_info")["weight_version"])

    def label_weights(self, label: str) -> None:
        """Attach a text to the server's weights."""
        self._ask("POST", "/update_weight_version", {"new_version": label})

    def expect_patches(self, folder: Path) -> None:
        """Make the server apply the patches in `folder`, from the first on, to the model that it has last loaded."""
        body = {"init_info": {"patch_dir": str(folder.resolve()), "base_version": 0}}
        self._ask("POST", "/init_weight_transfer_engine", body, advice=_ADVICE_ON_PATCHES)

    def apply_patches(self, folder: Path, version: int, label: str) -> None:
        """Bring the server's weights to this version, and make it forget what the earlier ones have computed."""
        advice = f"{_advice_on_reading(folder)}. {_ADVICE_ON_PATCHES}"
        self._ask("POST", "/start_weight_update", advice=_ADVICE_ON_PATCHES)
        self._ask("POST", "/update_weights", {"update_info": {"version": version}}, advice=advice)
        self.end_update(label)
        self._forget_prefixes()

    def end_update(self, label: str | None = None) -> None:
        """End the update of the weights that is under way, and give them the `label` if there is one."""
        self._ask("POST", "/finish_weight_update", {"weight_version": label}, advice=_ADVICE_ON_PATCHES)

    def _forget_prefixes(self) -> None:
        answer = self._ask("POST", "/reset_prefix_cache")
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
            "model": self._adapter,
            "prompt": request.prompt.tolist(),
            **sampling_parameters(request, sampling, stop_tokens),
            "return_token_ids": True,
        }
        answer = self._ask("POST", "/v1/completions", body)
        try:
            choice = answer["choices"][0]
            tokens = list(map(int, choice["token_ids"]))
            logprobs = list(map(float, choice["logprobs"]["token_logprobs"]))
        except (LookupError, TypeError, ValueError):
            raise self._failure("gave no token ids with log-probabilities. Use vLLM 0.36 or later") from None
        sample = served_sample(tokens, logprobs, self.info.logprob_temperature(sampling))
        if not sample.is_whole(request, stop_tokens):
            raise self._failure(
                f"ended a sample after {len(tokens)} of {request.limit} tokens and without a stop token, for the "
                f"reason {choice.get('finish_reason')!r}. Start it with --generation-config vllm, and without "
                "--override-generation-config"
            )
        return sample

    def _ask(
        self, method: str, route: str, body: Mapping[str, object] | None = None, query: str = "", advice: str = ""
    ) -> Any:
        """Return the JSON of the server's reply. `advice` follows the message if that is an error."""
        params = "&".join(filter(None, (self.query, query)))
        try:
            response = self.session.request(method, self.url + route, params, json=body, timeout=self.settings.timeout)
            if response.status_code == 404 and not route.startswith("/v1"):
                raise self._failure(f"has no route {route}. Start it with VLLM_SERVER_DEV_MODE=1")
            if not response.ok:
                problem = f"answered {route} with status {response.status_code}: {response.text[:300]!r}"
                raise self._failure(f"{problem}. {advice}" if advice else problem)
            return response.json() if "json" in response.headers.get("Content-Type", "") else None
        except requests.RequestException as error:
            raise self._failure(f"did not answer {route} ({first_line(error)}). Check that it runs") from None

    def _failure(self, problem: str) -> StepNotTaken:
        return StepNotTaken(f"train.rollout.engine: the server at {self.url} {problem}. No step is lost.")


def _advice_on_reading(folder: Path) -> str:
    return (
        f"It must be able to read {folder.resolve()} under that very path: mount the folder there, or put "
        "train.work_dir on a disk that both share, and restart it. If it can, check that it was started on the model "
        "that is trained"
    )
