"""A stand-in for vLLM on loopback, which runs plain transformers.

Its defaults and its errors are those in `vllm_replies.json`, which `tools/real_vllm.py record` has taken from the real
server, and a test holds its samples to that recording.
"""

import copy
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

RECORDED = json.loads(Path(__file__).with_name("vllm_replies.json").read_text())["servers"]
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def _recorded(name, server="default"):
    reply = RECORDED[server]["replies"][name]
    return reply["status"], reply["body"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with self.server.lock:
            self.server.routes.append(self.path)
            status, answer = self.server.fault(self.path) or self.server.answer(self.path, body)
        is_text = isinstance(answer, str)
        data = (answer if is_text else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if is_text else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class _SparseDisk:
    """The routes of `--weight-transfer-config '{"backend": "sparse_disk"}'`, and the sizes of the patches read."""

    def __init__(self, server):
        self.server, self.label, self.patch_bytes = server, "default", []
        self.tensors, self.version, self.loaded, self.is_active = None, 0, 0, False

    def weight_info(self):
        return {"weight_version": self.label}

    def update_weight_version(self, new_version):
        self.label = new_version

    def init_weight_transfer_engine(self, init_info):
        self.folder, self.tensors, self.version = Path(init_info["patch_dir"]), None, init_info["base_version"]

    def start_weight_update(self):
        assert not self.is_active, "a weight update is already active"
        self.is_active = True

    def update_weights(self, update_info):
        assert update_info["version"] >= self.loaded, "versions only move forward"
        self.tensors = self.tensors or load_file(Path(self.server.folder, "model.safetensors"))
        for self.version in range(self.version + 1, update_info["version"] + 1):  # noqa: B020
            path = self.folder / f"patch-{self.version:012d}.safetensors"
            self.patch_bytes.append(path.stat().st_size)
            with safe_open(path, "pt") as file:
                used = Counter()
                for entry in json.loads(file.metadata()["patches"]):
                    group = entry["group"]
                    part = slice(used[group], used[group] + entry["count"])
                    used[group] = part.stop
                    indices, values = (file.get_tensor(f"{group}.{name}")[part] for name in ("indices", "values"))
                    self.tensors[entry["name"]].view(-1)[indices] = values
        self.loaded = self.version
        model = copy.deepcopy(self.server.models[-1])
        model.load_state_dict(self.tensors, strict=not model.config.tie_word_embeddings)
        self.server.models.append(model)

    def finish_weight_update(self, weight_version=None):
        assert self.is_active, "no matching start_weight_update"
        self.is_active, self.label = False, weight_version or self.label


class VllmServer(ThreadingHTTPServer):
    """`vllm serve FOLDER`, with its flags as keywords.

    Attributes:
        models: The model after each time that it was given weights.
        skew: What its logits are divided by, as another engine's error.
        fault: Given a route, returns a status and a body to answer with, or None.
        root: Where it looks for the absolute paths that it is sent.
    """

    request_queue_size = 64

    def __init__(self, folder, enable_lora=False, load_format=None, override_generation_config=None, **flags):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.routes, self.models, self.adapters = [], [], {}
        self.skew, self.fault, self.root = 1.0, lambda route: None, ""
        self.folder, self.config = folder, AutoConfig.from_pretrained(folder)
        self.generation = json.loads(Path(folder, "generation_config.json").read_text())
        self.most_tokens = (override_generation_config or {}).get("max_new_tokens", float("inf"))
        self.info = copy.deepcopy(RECORDED["default"]["server_info"])
        sections = self.info["vllm_config"]
        self.settings = sections["model_config"]
        self.settings |= {"model": str(folder), "max_model_len": self.config.max_position_embeddings}
        self.settings |= flags | ({"dtype": f"torch.{flags['dtype']}"} if "dtype" in flags else {})
        if enable_lora:
            sections["lora_config"] = RECORDED["flags"]["server_info"]["vllm_config"]["lora_config"]
        if transfer := self.settings.pop("weight_transfer_config", None):
            sections["weight_transfer_config"] = json.loads(transfer)
        self.transfer = _SparseDisk(self)
        if load_format:
            sections["load_config"]["load_format"] = load_format
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        route, _, query = path.partition("?")
        if route == "/server_info":
            return 200, self.info if "config_format=json" in query else {"vllm_config": str(self.settings)}
        if route == "/reset_prefix_cache":
            return _recorded("reset")
        if route == "/collective_rpc" and body["method"] == "reload_weights":
            return self._reload(self.root + body["kwargs"]["weights_path"])
        if route == "/v1/load_lora_adapter" and self.info["vllm_config"]["lora_config"]:
            return self._load_adapter(body["lora_name"], self.root + body["lora_path"])
        if route == "/v1/completions":
            return self._complete(body)
        if hasattr(self.transfer, route[1:]):
            try:
                return 200, getattr(self.transfer, route[1:])(**body or {}) or {}
            except (AssertionError, FileNotFoundError) as error:
                return 500, {"error": {"message": str(error)}}
        return 404, {"detail": "Not Found"}

    @property
    def _model(self):
        return self.models[-1] if self.models else self._load(self.folder)

    def _load(self, folder):
        """Only the tensors are read. The config stays that of the start, and with it a tied output layer."""
        stored = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        if self.config.tie_word_embeddings:
            stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
        dtype = getattr(torch, self.settings["dtype"].removeprefix("torch."))
        model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype)
        model.load_state_dict(stored)
        return model.eval()

    def _reload(self, folder):
        if not Path(folder).is_dir():
            return _recorded("unseen folder")
        self.folder = folder
        self.models.append(self._load(folder))
        return _recorded("load second")

    def _load_adapter(self, name, folder):
        if not Path(folder).is_dir():
            return _recorded("unseen adapter", "flags")
        self.adapters[name] = PeftModel.from_pretrained(copy.deepcopy(self._model), folder)
        return _recorded("load adapter", "flags")

    def _complete(self, body):
        settings = {key: body.get(key, self.generation.get(key, default)) for key, default in SAMPLING.items()}
        if settings["temperature"] > 2:
            return _recorded("too hot")
        if len(body["prompt"]) + body["max_tokens"] > self.settings["max_model_len"]:
            return _recorded("too long")
        if max(body["prompt"]) >= self.config.vocab_size:
            return _recorded("unknown token")
        if body.get("model") not in (None, *self.adapters):
            return _recorded("unknown adapter")
        model = self.adapters.get(body.get("model")) or self._model
        stops = set(body.get("stop_token_ids", ()))
        if not body.get("ignore_eos"):
            stops.update(torch.tensor(self.generation["eos_token_id"]).flatten().tolist())
        limit = min(body["max_tokens"], self.most_tokens)
        mode = self.settings["logprobs_mode"]
        tokens, logprobs = draw(model, body["prompt"], limit, stops, body["seed"], settings, mode, self.skew)
        reason = "stop" if tokens[-1] in stops else "length"
        choice = {"token_ids": tokens, "finish_reason": reason, "logprobs": {"token_logprobs": logprobs}}
        return 200, {"choices": [choice]}


@torch.no_grad()
def draw(model, prompt, limit, stops, seed, settings, logprobs_mode, skew=1.0):
    """Return the tokens of one sample, and their log-probabilities."""
    generator, tokens, logprobs = torch.Generator().manual_seed(seed), [], []
    while len(tokens) < limit and not stops.intersection(tokens):
        raw = model(torch.tensor([prompt + tokens])).logits[0, -1].float() / skew
        processed = _processed(raw, tokens, **settings)
        tokens.append(int(torch.multinomial(processed.softmax(-1), 1, generator=generator)))
        reported = processed if logprobs_mode.startswith("processed") else raw
        logprobs.append(float(reported.log_softmax(-1)[tokens[-1]]))
    return tokens, logprobs


def _processed(raw, drawn, temperature, top_p, top_k, presence_penalty, frequency_penalty):
    logits = raw.clone()
    for token, count in Counter(drawn).items():
        logits[token] -= presence_penalty + count * frequency_penalty
    logits /= max(temperature, 0.01)
    order = logits.argsort(descending=True, stable=True)
    if top_k:
        logits[order[top_k:]] = -torch.inf
    if top_p < 1:
        probabilities = logits.softmax(-1)[order]
        logits[order[probabilities.cumsum(0) - probabilities >= top_p]] = -torch.inf
    return logits
