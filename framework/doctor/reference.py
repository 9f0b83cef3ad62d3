"""The first step of each objective from its formula, in plain transformers on the CPU, a sequence at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core import BaseModel
from framework.data import Example, Feedback, TokenSequence
from framework.models.patches.recurrent import enable_tree_recurrence, plain_recurrent_kernels
from framework.models.quantization.marks import mark_quantized, round_as_marked

BETA = 0.1
TEMPERATURE = 0.2


def load_plain_model(objective: str, folder: Path, quantization: str | None) -> BaseModel:
    """Load a model in fp32, with none of transformers' fast implementations, rounded as `quantization` rounds it."""
    from transformers import AutoModel, AutoModelForCausalLM

    loader = AutoModel if objective == "embedding" else AutoModelForCausalLM
    model = loader.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, attn_implementation="eager", experts_implementation="eager"
    )
    enable_tree_recurrence(model)  # Only then can it be kept from an installed kernel, which needs a GPU.
    if quantization is not None:
        mark_quantized(model, quantization)
        for parameter in model.parameters():
            round_as_marked(parameter)
    return model


@plain_recurrent_kernels()
def loss_and_gradients(objective: str, model: BaseModel, rows: Sequence[Example]) -> tuple[float, dict[str, Tensor]]:
    """Return the loss of the global batch `rows`, and its gradient for each parameter."""
    loss = _embedding_loss(model, rows) if objective == "embedding" else _language_loss(objective, model, rows)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return loss.item(), dict(zip(names, gradients, strict=True))


def _language_loss(objective: str, model: BaseModel, rows: Sequence[Example]) -> Tensor:
    logps = torch.stack([torch.stack([_log_probability(model, one) for one in row.sequences]) for row in rows])
    if objective == "sft":
        return -logps.sum() / sum(sequence.label_count for row in rows for sequence in row.sequences)
    # At the first step the model is its own reference, so the rewards and KTO's KL estimate are 0.
    rewards = BETA * (logps - logps.detach())
    if objective == "dpo":
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()
    signs = torch.tensor([1.0 if row.targets_of(Feedback).desirable[0] else -1.0 for row in rows])
    return (1 - torch.sigmoid(signs * rewards[:, 0])).mean()


def _log_probability(model: BaseModel, sequence: TokenSequence) -> Tensor:
    logits = model(input_ids=torch.tensor(sequence.input_ids).long()[None], use_cache=False).logits[0]
    return -F.cross_entropy(logits[:-1], torch.tensor(sequence.labels[1:]).long(), reduction="sum")


def _embedding_loss(model: BaseModel, rows: Sequence[Example]) -> Tensor:
    """Return InfoNCE over mean-pooled texts. Each row has a query, its positive and one negative."""

    def embed(sequence: TokenSequence) -> Tensor:
        states = model(input_ids=torch.tensor(sequence.input_ids).long()[None], use_cache=False).last_hidden_state[0]
        return F.normalize(states[torch.tensor(sequence.trained)].mean(0), dim=0)

    queries, positives, negatives = torch.stack([torch.stack(list(map(embed, row.sequences))) for row in rows], dim=1)
    return F.cross_entropy(queries @ torch.cat([positives, negatives]).T / TEMPERATURE, torch.arange(len(rows)))
