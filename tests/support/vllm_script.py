"""The requests that `tools/real_vllm.py record` puts to a real vLLM, and that a test puts to the mock.

The two draw with different generators, so each request for a sample leaves one likely choice: `top_k` is 1, or
`top_p` or the temperature is tiny. Their log-probabilities can then be compared.
"""

import json

import requests
import torch
from peft import LoraConfig, get_peft_model

from tests.support import tiny

MODEL = {"head_dim": 32}  # The least that vLLM's attention for the CPU takes.
SERVERS = {
    "default": {},
    "flags": {"dtype": "float32", "logprobs_mode": "processed_logprobs", "max_model_len": 64, "enable_lora": True},
}
_PROMPT = {"prompt": [3, 40, 41, 42], "max_tokens": 4, "logprobs": 0, "return_token_ids": True, "seed": 0}
_GREEDY = _PROMPT | {"top_k": 1, "ignore_eos": True, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def as_flags(settings):
    return [f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in settings.items()]


def _likeliest_token():
    return int(tiny.model(**MODEL)(torch.tensor([_PROMPT["prompt"]])).logits[0, -1].argmax())


def write_models(folder):
    """`first` is served. Its generation config rewards a repeated token, and ends at the likeliest one."""
    tiny.save(folder / "first", **MODEL)
    generation = {"presence_penalty": -2.0, "frequency_penalty": -2.0, "eos_token_id": [2, _likeliest_token()]}
    (folder / "first/generation_config.json").write_text(json.dumps(generation))
    tiny.save(folder / "second", seed=1, **MODEL)
    tiny.save(folder / "other_rope", rope_parameters={"rope_type": "default", "rope_theta": 2.0}, **MODEL)
    base = tiny.model(**MODEL)
    torch.manual_seed(0)
    lora = LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(base, lora).save_pretrained(folder / "adapter")


def _requests(folder, server):
    def reload(name):
        return "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder / name)}}

    def sample(**settings):
        return "/v1/completions", _GREEDY | settings

    def load_adapter(name):
        return "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(folder / name), "load_inplace": True}

    reset = "/reset_prefix_cache", None
    yield "reset", *reset
    yield "greedy", *sample()
    yield "tempered", *sample(temperature=0.5)
    yield "whole vocabulary", *sample(temperature=0.01, top_k=0, max_tokens=1)
    yield "top_p", *sample(temperature=0.5, top_k=0, top_p=0.001)
    yield "saved penalties", "/v1/completions", _PROMPT | {"top_k": 1, "ignore_eos": True}
    yield "saved end token", *sample(ignore_eos=False)
    yield "stop token", *sample(stop_token_ids=[_likeliest_token()])
    yield "too hot", *sample(temperature=2.5)
    yield "too long", *sample(max_tokens=9000)
    yield "unknown token", *sample(prompt=[3, 5000])
    yield "unknown adapter", *sample(model="a")
    if SERVERS[server].get("enable_lora"):
        yield "unseen adapter", *load_adapter("absent")
        yield "load adapter", *load_adapter("adapter")
        yield "with adapter", *sample(model="a", top_k=0, temperature=0.01, max_tokens=2)
        yield "without adapter", *sample(model=None)
    for name in ("second", "other_rope"):
        yield f"load {name}", *reload(name)
        yield f"reset for {name}", *reset
        yield f"greedy with {name}", *sample()
    yield "unseen folder", *reload("absent")  # Last, since the server may not survive it.


def replies(url, folder, server):
    """Return each reply's status, and its body without what differs from call to call."""
    found = {}
    for name, route, body in _requests(folder, server):
        response = requests.post(url + route, json=body, timeout=120)
        reply = response.json() if "json" in response.headers.get("Content-Type", "") else response.text
        if "choices" in reply:
            choice = reply["choices"][0]
            kept = {key: choice[key] for key in ("token_ids", "finish_reason")}
            reply = {"choices": [kept | {"logprobs": {"token_logprobs": choice["logprobs"]["token_logprobs"]}}]}
        found[name] = {"status": response.status_code, "body": reply}
    return found
