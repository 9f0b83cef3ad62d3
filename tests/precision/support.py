"""A base model in half precision, and how much of an update another model holds."""

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def save_base(folder, family="qwen3", dtype=torch.bfloat16, **settings):
    """Save a model with weights of the usual size, and with enough of them for a hundredth to be a stable number."""
    tokens = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **(tiny.FAMILIES[family] | SIZES | tokens | settings))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.04 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def as_served(folder, dtype=torch.bfloat16):
    """Return a folder's weights as one vector, rounded to nearest as a server in `dtype` loads them."""
    tensors = load_file(f"{folder}/model.safetensors")
    return torch.cat([tensor.to(dtype).double().flatten() for _, tensor in sorted(tensors.items())])


def share_of_update(served, base, exact):
    """Return the projection of `served - base` on the update of the fp32 export in `exact`."""
    start = as_served(base, torch.float32)
    update = as_served(exact, torch.float32) - start
    return float((served - start) @ update / (update @ update))


def dtypes_in(path):
    return {tensor.dtype for tensor in load_file(path).values()}
