"""Losses from plain transformers: one unpadded sequence at a time, all logits, and nothing from `framework`."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def last_turn_logps(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    assert whole[: len(prompt)] == prompt
    ids = torch.tensor([whole])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, ids[0, len(prompt) :], reduction="none")


def sft_loss(model, tokenizer, rows):
    turns = [
        row["messages"][: index + 1]
        for row in rows
        for index, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]
    return -torch.cat([last_turn_logps(model, tokenizer, turn) for turn in turns]).mean()


def pair_logps(model, tokenizer, rows):
    """(rows, 2): the chosen and the rejected answer's log-probability."""
    sums = [
        last_turn_logps(model, tokenizer, row["prompt"] + row[side]).double().sum()
        for row in rows
        for side in ("chosen", "rejected")
    ]
    return torch.stack(sums).view(-1, 2)


def dpo_loss(model, reference, tokenizer, rows, beta=0.1):
    with torch.no_grad():
        before = pair_logps(reference, tokenizer, rows)
    chosen, rejected = (pair_logps(model, tokenizer, rows) - before).unbind(1)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def gradients(loss, model):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_tensors_match(actual, expected, tolerance=1e-4):
    """Each tensor within `tolerance` of its own norm. One that is zero in theory is measured against the whole."""
    assert actual.keys() == expected.keys()
    whole = torch.cat([tensor.flatten() for tensor in expected.values()]).norm()
    assert whole > 0
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * max(tensor.norm(), 1e-3 * whole), name
