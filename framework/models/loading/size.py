"""Counts a model's parameters and the FLOPs of a training step. Neither needs the model's weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from framework.core.config.schema import Lora
from framework.data import Example
from framework.models.layers import decoder_layers
from framework.models.lora import base_model_of

_ATTENTION_OUTPUTS = "o_proj", "out_proj", "c_proj", "dense", "o", "Wo", "out_lin", "o_b_proj"


@dataclass(frozen=True)
class ModelSize:
    """The sizes from which memory and FLOPs are estimated.

    Attributes:
        parameters: The number of parameters, an adapter's included.
        trained: The number of parameters that are trained.
        multiplied: The entries of the layers' matrices that each token is multiplied with. Of experts, this counts
            only as many as a token is routed to.
        head: The entries of the output layer's matrix, or 0 without one.
        layers: The number of layers.
        width: The width of the hidden states.
        inner: The inner width of an MLP.
        attention_width: The number of query heads times their size, averaged over the layers.
    """

    parameters: int
    trained: int
    multiplied: int
    head: int
    layers: int
    width: int
    inner: int
    attention_width: int

    @classmethod
    def of(cls, meta_model: Any, lora: Lora | None) -> "ModelSize":
        """Measure a model. With `lora`, every matrix of its layers is assumed to get an adapter."""
        base, layers = base_model_of(meta_model), decoder_layers(meta_model)
        config = base.config.get_text_config()
        width = getattr(config, "hidden_size", None) or base.get_input_embeddings().weight.shape[-1]
        inner = vars(config).get("intermediate_size")
        matrices = [p for layer in layers for name, p in layer.named_parameters() if p.ndim > 1 and "lora_" not in name]
        active_experts = getattr(config, "num_experts_per_tok", None)
        base_parameters = sum(p.numel() for name, p in base.named_parameters() if "lora_" not in name)
        adapter_parameters = sum(lora.r * sum(matrix.shape) for matrix in matrices if matrix.ndim == 2) if lora else 0
        output_layer = base.get_output_embeddings()
        return cls(
            parameters=base_parameters + adapter_parameters,
            trained=adapter_parameters or base_parameters,
            multiplied=sum(_entries_per_token(matrix, active_experts) for matrix in matrices),
            head=0 if output_layer is None else output_layer.weight.numel(),
            layers=len(layers),
            width=width,
            inner=inner if isinstance(inner, int) else 4 * width,
            attention_width=sum(map(_attention_width, layers)) // max(1, len(layers)),
        )

    def operations(self, rows: Sequence[Example], causal: bool) -> float:
        """Return the FLOPs of a forward and backward pass over `rows`. As in PaLM's model FLOPs, recomputing is free.

        A token that a row's sequences share counts once, and the output layer counts for labelled tokens only.
        """
        tokens = sum(row.tokens for row in rows)
        labels = sum(sequence.label_count for row in rows for sequence in row.sequences)
        products = self.multiplied * tokens + self.head * labels
        # A product costs 2 FLOPs each in forward, for the input's gradient and, unless frozen, for the weight's.
        is_full = self.trained == self.parameters
        matrix_flops = 6 * products if is_full else 4 * products + 6 * self.trained * tokens
        attention_flops = 12 * self.layers * self.attention_width * sum(map(_token_pairs, rows))
        return matrix_flops + attention_flops / (2 if causal else 1)


def _attention_width(layer: nn.Module) -> int:
    """Return the query heads of a layer times their size, which is what its attention's output projection takes."""
    width = 0
    for name, module in layer.named_modules():
        parent, _, last = name.rpartition(".")
        if last not in _ATTENTION_OUTPUTS or getattr(module, "weight", None) is None:
            continue
        block = layer.get_submodule(parent.removesuffix(".output"))
        is_recurrent = any(isinstance(child, nn.Conv1d) for child in block.modules())
        if "Attention" in type(block).__name__ and not is_recurrent:
            width += module.weight.shape[-1]
    return width


def _entries_per_token(matrix: Tensor, active_experts: int | None) -> int:
    if matrix.ndim == 3 and active_experts:  # It stacks the matrices of all experts.
        return active_experts * matrix[0].numel()
    return matrix.numel()


def _token_pairs(row: Example) -> float:
    """Count a row's query-key pairs without a causal mask. Later sequences are taken to share equally much."""
    pairs = sum(len(sequence) ** 2 for sequence in row.sequences)
    later_sequences = len(row.sequences) - 1
    if later_sequences == 0:
        return pairs
    shared_tokens = sum(map(len, row.sequences)) - row.tokens
    return pairs - shared_tokens**2 / later_sequences
