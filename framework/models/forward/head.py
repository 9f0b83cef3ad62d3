"""Finds out how a stock model turns hidden states into logits, and keeps it from doing so."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.ops import label_logprobs
from framework.ops.head_tiled import VocabularyPart


@dataclass(frozen=True)
class Head:
    layer: nn.Linear
    scale: float = 1.0
    softcap: float | None = None
    part: VocabularyPart | None = None

    def hidden_states(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """Run the model's own forward pass, and return what the head was given. It makes logits for no token."""
        seen = []

        def skip(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden.new_empty(len(hidden), 0, self.layer.out_features)

        own = vars(self.layer).get("forward")
        vars(self.layer)["forward"] = skip
        try:
            model(**inputs)
        finally:
            del vars(self.layer)["forward"]
            vars(self.layer).update({"forward": own} if own else {})
        return seen.pop()

    def logprobs(self, hidden: Tensor, labels: Tensor, direction: Tensor | None = None) -> Tensor:
        transform = self.layer.bias, self.scale, self.softcap
        return label_logprobs(hidden, self.layer.weight, labels, *transform, self.part, direction)


@torch.no_grad()
def find_head(model: Any, input_ids: Tensor) -> Head | None:
    """The model's head, if its logits are a linear layer's output, scaled and soft-capped at most.

    Families keep those two numbers under many names. So they are measured instead: the layer's output is replaced
    with known values, and the logits show what the model did to them.
    """
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        return None
    tiny, huge = 2.0**-16, 2.0**40
    known = torch.linspace(-60, 60, layer.out_features, device=input_ids.device)
    known[:2] = torch.tensor([tiny, huge])
    shapes = []

    def replace(layer: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        shapes.append(output.shape[:-1])
        return known.expand_as(output).clone()

    with layer.register_forward_hook(replace):
        logits = model(input_ids=input_ids, use_cache=False).logits[0, -1].float()
    if logits.shape != known.shape or shapes != [input_ids.shape]:
        return None
    scale, ceiling = float(logits[0]) / tiny, float(logits[1])
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    softcap = ceiling if ceiling < scale * huge / 2 else None
    expected = known * scale if softcap is None else softcap * torch.tanh(known * scale / softcap)
    return Head(layer, scale, softcap) if torch.allclose(logits, expected, rtol=1e-5, atol=1e-6) else None
