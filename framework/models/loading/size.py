"""How large a model is, and how much arithmetic a step asks of it. Both come from its outline, without weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from framework.core.config.schema import Lora
from framework.data import Example
from framework.models.layers import decoder_layers
from framework.models.lora import base_model_of


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    trained: int
    multiplied: int
    """The entries of the layers' matrices that each token meets: of experts, only as many as it is routed to."""
    head: int
    layers: int
    width: int
    inner: int
    """The width of an MLP."""
    attention_width: int

    @classmethod
    def of(cls, meta_model: Any, lora: Lora | None) -> "ModelSize":
        """An adapter is taken to be on every matrix of the layers."""
        base, layers = base_model_of(meta_model), decoder_layers(meta_model)
        config = base.config.get_text_config()
        width, inner = config.hidden_size, getattr(config, "intermediate_size", None)
        matrices = [p for layer in layers for name, p in layer.named_parameters() if p.ndim > 1 and "lora_" not in name]
        routed = getattr(config, "num_experts_per_tok", None)
        own = sum(parameter.numel() for name, parameter in base.named_parameters() if "lora_" not in name)
        adapter = sum(lora.r * sum(matrix.shape) for matrix in matrices if matrix.ndim == 2) if lora else 0
        head, heads = base.get_output_embeddings(), getattr(config, "num_attention_heads", 0)
        return cls(
            parameters=own + adapter,
            trained=adapter or own,
            multiplied=sum(routed * m[0].numel() if m.ndim == 3 and routed else m.numel() for m in matrices),
            head=0 if head is None else head.weight.numel(),
            layers=len(layers),
            width=width,
            inner=inner if isinstance(inner, int) else 4 * width,
            attention_width=heads * (getattr(config, "head_dim", None) or width // max(1, heads)),
        )

    def operations(self, rows: Sequence[Example], causal: bool) -> float:
        """Of one forward and backward pass, as in PaLM's model FLOPs: nothing that is computed again is counted.

        A token that a row's sequences share counts once, and the head counts for labelled tokens only.
        """
        tokens = sum(row.tokens for row in rows)
        labels = sum(sequence.label_count for row in rows for sequence in row.sequences)
        # What a row's sequences share is taken to be the beginning of each one after the first.
        pairs = sum(sum(len(part) ** 2 for part in row.sequences) - _shared_squares(row) for row in rows)
        products = self.multiplied * tokens + self.head * labels
        # Forward, and in backward the gradients of the input and, unless it is frozen, of the weight.
        factor, adapter = (6, 0) if self.trained == self.parameters else (4, 6 * self.trained * tokens)
        return factor * products + adapter + 12 * self.layers * self.attention_width * pairs / (2 if causal else 1)


def _shared_squares(row: Example) -> float:
    others = len(row.sequences) - 1
    return (sum(map(len, row.sequences)) - row.tokens) ** 2 / others if others else 0
