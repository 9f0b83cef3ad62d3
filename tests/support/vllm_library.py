"""A stand-in for the library vLLM, which runs plain transformers.

It has the real one's defaults and its effects on the process. `tests/rl/test_vllm_in_process.py` passes with either.
"""

import copy
import enum
import os
import random
import sys
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from tests.support.vllm_mock import SAMPLING, draw

RequestOutputKind = enum.Enum("RequestOutputKind", "CUMULATIVE DELTA FINAL_ONLY")


def SamplingParams(**given):
    defaults = {"max_tokens": 16, "seed": None, "logprobs": None, "ignore_eos": False, "stop_token_ids": []}
    return SimpleNamespace(**SAMPLING | defaults | {"output_kind": RequestOutputKind.CUMULATIVE} | given)


class LLM:
    """It is its own `llm_engine` and `engine_core`. A step finishes one request, the latest."""

    def __init__(self, model, *, dtype="auto", max_model_len=None, seed=0, logprobs_mode="raw_logprobs", **arguments):
        assert os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"
        assert arguments["weight_transfer_config"] == {"backend": "inproc"}
        assert {"RANK", "LOCAL_RANK"} <= os.environ.keys()
        if arguments.get("attention_config", {}).get("backend") not in (None, "CPU_ATTN"):
            raise ValueError("Unknown attention backend")
        self.config = AutoConfig.from_pretrained(model)
        self.dtype = dtype
        self.max_model_len = max_model_len
        self.logprobs_mode = logprobs_mode
        self.llm_engine = self.engine_core = weakref.proxy(self)
        self.shutdown = weakref.finalize(self, lambda: dist.is_initialized() and dist.destroy_process_group())
        self.model = self.cached_model = None
        self.sleeping = set()
        self.requests = {}
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        torch.set_float32_matmul_precision("highest")
        torch.set_num_threads = lambda count: None
        os.environ["LOCAL_WORLD_SIZE"] = "1"

    def sleep(self, level=1):
        self.sleeping = {"weights", "kv_cache"}
        self.cached_model = None
        if level == 2:
            self.model = None

    def wake_up(self, tags=None):
        self.sleeping -= set(tags or self.sleeping)

    def is_sleeping(self):
        return bool(self.sleeping)

    def init_weight_transfer_engine(self, request):
        assert request == {"init_info": {}}

    def start_weight_update(self):
        assert "weights" not in self.sleeping
        self.received = {}

    def update_weights(self, request):
        self.received |= {name: tensor.to("cpu", copy=True) for name, tensor in request["update_info"]["weights"]}

    def finish_weight_update(self):
        if self.config.tie_word_embeddings:
            self.received.pop("lm_head.weight", None)
        self.model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)].from_pretrained(
            None,
            config=copy.deepcopy(self.config),
            state_dict=self.received,
            dtype=self.dtype,
            output_loading_info=True,
        )
        assert not any(report.values()), report

    def add_request(self, request_id, prompt, params):
        assert params.output_kind is RequestOutputKind.FINAL_ONLY
        self.requests[request_id] = prompt["prompt_token_ids"], params

    def abort_request(self, request_ids):
        for name in request_ids:
            del self.requests[name]

    def step(self):
        assert not self.sleeping
        self.cached_model = self.cached_model or self.model  # A prefix cache outlives an update of the weights.
        name, (prompt, params) = self.requests.popitem()
        stops = {*params.stop_token_ids, *([] if params.ignore_eos else [self.config.eos_token_id])}
        limit = min(params.max_tokens, self.max_model_len - len(prompt))
        settings = {key: getattr(params, key) for key in SAMPLING}
        tokens, logprobs = draw(self.cached_model, prompt, limit, stops, params.seed or 0, settings, self.logprobs_mode)
        by_token = [{token: SimpleNamespace(logprob=value)} for token, value in zip(tokens, logprobs, strict=True)]
        completion = SimpleNamespace(
            token_ids=tokens,
            logprobs=None if params.logprobs is None else by_token,
            finish_reason="stop" if tokens[-1] in stops else "length",
        )
        return [SimpleNamespace(request_id=name, outputs=[completion])]


def install(monkeypatch):
    """Let `import vllm` find this."""
    contents = {
        "vllm": {"LLM": LLM, "__version__": "0.36.0"},
        "vllm.platforms": {"current_platform": SimpleNamespace(device_type="cpu")},
        "vllm.sampling_params": {"SamplingParams": SamplingParams, "RequestOutputKind": RequestOutputKind},
    }
    for name, values in contents.items():
        module = ModuleType(name)
        vars(module).update(values)
        monkeypatch.setitem(sys.modules, name, module)
