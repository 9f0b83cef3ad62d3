"""Prompts, rewards and a stand-in for a vLLM server, for the tests of online training."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.support.runs import user

# A random model writes one of these letters in about one completion of two.
REWARD = [{"type": "regex", "pattern": "[a-z]"}, {"type": "regex", "pattern": "[A-Z0-9]", "name": "big", "weight": 0.3}]
ROLLOUT = {"num_generations": 4, "max_new_tokens": 6}


def prompts(count):
    return [
        {"prompt": [user(f"{'the ' * (number % 3)}is {number}?")], "solution": str(number)} for number in range(count)
    ]


def rollouts(work_dir, step=1):
    text = Path(work_dir, "rollouts", f"step-{step:08d}.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n") if line]


def token_logps(model, prompt, completion, temperature=1.0):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "null")
        with server.lock:
            server.routes.append(self.path)
            status, answer = server.fault(self.path) or (200, self._answer(body))
        data = b"" if answer is None else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    @torch.no_grad()
    def _answer(self, body):
        server = self.server
        if self.path == "/reset_prefix_cache":
            return {"success": True}
        if self.path == "/collective_rpc":
            assert body["method"] == "reload_weights"
            server.models.append(AutoModelForCausalLM.from_pretrained(body["kwargs"]["weights_path"]))
            return None
        generator, tokens, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body["stop_token_ids"]):
            logits = server.models[-1](torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            logps = (logits / (body["temperature"] * server.skew)).log_softmax(-1)
            tokens.append(int(torch.multinomial(logps.exp(), 1, generator=generator)))
            logprobs.append(float(logps[tokens[-1]]))
        reason = "stop" if tokens[-1] in body["stop_token_ids"] else "length"
        return {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}]}

    def log_message(self, *arguments):
        pass


class VllmServer(ThreadingHTTPServer):
    """Has the routes of vLLM 0.36 that training uses. `skew` multiplies its temperature, as another engine's error."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.routes, self.models, self.skew, self.fault = [], [], 1.0, lambda route: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
