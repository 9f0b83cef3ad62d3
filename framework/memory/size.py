"""Counts a model's parameters and the FLOPs of a training step. Neither needs the model's weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from framework.config import Lora
from framework.core import Model, ModelConfig
from framework.data import Example
from framework.memory.gathering import ExpertSizes
from framework.models.layers import decoder_layers, is_plain_linear
from framework.models.loading.tower_adapters import published_lora
from framework.models.lora import add_meta_lora, base_model_of, fused_experts, has_adapter, meta_copy
from framework.models.quantization.targets import quantizable_experts, quantizable_linears
from framework.models.towers import hiding_towers

_ATTENTION_OUTPUTS = "o_proj", "out_proj", "c_proj", "dense", "o", "Wo", "out_lin", "o_b_proj"


@dataclass(frozen=True)
class Bytes:
    """An amount of memory: `per_token` of the micro-batch, plus `constant` for tensors that are shaped like weights."""

    per_token: int
    constant: int = 0


@dataclass(frozen=True)
class Activations:
    """The memory of a training pass, up to the last hidden states.

    Attributes:
        layers: What all layers together keep for backward.
        checkpoints: The bytes for each token that they keep instead with activation checkpointing.
        before: The bytes for each token that are kept before the first layer, such as the embeddings.
        after: The bytes for each token that are kept after the last layer, such as by its norm.
        largest_layer: The most that one layer holds at any moment of its forward and backward pass.
        temporary: The most that the layers hold for a moment beyond all that they keep.
        states: The bytes for each token of the hidden states that one layer passes to the next.
    """

    layers: Bytes
    checkpoints: int
    before: int
    after: int
    largest_layer: Bytes
    temporary: Bytes
    states: int


@dataclass(frozen=True)
class ModelSize:
    """The sizes from which memory and FLOPs are estimated.

    Attributes:
        parameters: The number of parameters, an adapter's included.
        trained_parameters: The number of parameters that are trained.
        multiplied: The entries of the layers' matrices that each token is multiplied with. Of experts, this counts
            only as many as a token is routed to.
        linear: The entries of the plain linear matrices, the fused experts and an untied head, which are rounded if
            frozen.
        head: The entries of the output layer's matrix, or 0 without one.
        layers: The number of layers.
        width: The width of the hidden states.
        attention_width: The number of query heads times their size, summed over the layers that have attention.
        adapter_multiplied: The entries of an adapter that each token is multiplied with.
        entries_per_rank: The size of an adapter of rank 1 on the layers' plain linear matrices.
        quantizable_linear: The entries of the linear matrices that `model.quantization` applies to.
        quantizable_experts: The entries of the fused experts that it applies to.
        dequantized_at_once: The entries of the largest of those matrices, or of one layer's experts.
        tied_head: The entries of the output layer's matrix if that is also the embeddings', or else 0.
        experts: The sizes of the fused experts and of what is around them, or None for a model without any.
        index_scores: How many scores the indexer of a sparse attention makes for each pair of a sequence's tokens.
    """

    parameters: int
    trained_parameters: int
    multiplied: int
    linear: int
    head: int
    layers: int
    width: int
    attention_width: int
    adapter_multiplied: int
    entries_per_rank: int
    quantizable_linear: int = 0
    quantizable_experts: int = 0
    dequantized_at_once: int = 0
    tied_head: int = 0
    experts: ExpertSizes | None = None
    index_scores: float = 0

    @classmethod
    def of(cls, meta_model: Model, lora: Lora | None) -> "ModelSize":
        """Measure a model, with the adapter that it has or that `lora` would give it."""
        model = as_trained(meta_model, lora)
        base = base_model_of(model)
        layers = decoder_layers(model)
        config = base.config.get_text_config()
        output_layer = base.get_output_embeddings()
        linear = [
            module.weight
            for layer in layers
            for name, module in layer.named_modules()
            if is_plain_linear(module) and "lora_" not in name
        ]
        experts = [layer.get_parameter(name) for layer in layers for name in fused_experts(layer)]
        head = 0 if output_layer is None else output_layer.weight.numel()
        is_tied = output_layer is not None and output_layer.weight is base.get_input_embeddings().weight
        products = [_entries_per_token(layer, active_experts(config)) for layer in layers]
        quantizable = [module.weight.numel() for module in quantizable_linears(model)]
        expert_entries = [sum(stack.numel() for stack in stacks) for stacks in quantizable_experts(model).values()]
        return cls(
            parameters=sum(parameter.numel() for parameter in base.parameters()),
            trained_parameters=sum(parameter.numel() for parameter in base.parameters() if parameter.requires_grad),
            multiplied=sum(of_weights for of_weights, _ in products),
            linear=sum(matrix.numel() for matrix in (*linear, *experts)) + (0 if is_tied else head),
            head=head,
            layers=len(layers),
            width=getattr(config, "hidden_size", None) or base.get_input_embeddings().weight.shape[-1],
            attention_width=sum(map(_attention_width, layers)),
            adapter_multiplied=sum(of_adapter for _, of_adapter in products),
            entries_per_rank=sum(sum(matrix.shape) for matrix in linear),
            quantizable_linear=sum(quantizable),
            quantizable_experts=sum(expert_entries),
            dequantized_at_once=max(quantizable + expert_entries, default=0),
            tied_head=head if is_tied else 0,
            experts=ExpertSizes.of(model),
            index_scores=_index_scores(config),
        )

    def typical_activations(self, itemsize: int, frozen_itemsize: int) -> Activations:
        """Return the activations of a Llama of this size, for a model on which they cannot be measured."""
        layers = max(1, self.layers)
        inner = max(self.width, (self.multiplied // (layers * self.width) - 4 * self.width) // 3)
        # A layer keeps about four fp32 tensors of the model's width between its blocks. Inside them it keeps six more
        # of that width and four of the MLP's, all in the compute dtype.
        per_token = 4 * self.width * 4 + (6 * self.width + 4 * inner) * itemsize
        copies = itemsize * self.linear if itemsize < frozen_itemsize else 0  # Autocast's, of each fp32 matrix.
        return Activations(
            layers=Bytes(layers * per_token, copies),
            checkpoints=layers * self.width * 4,
            before=0,
            after=0,
            largest_layer=Bytes(per_token, copies // layers),
            temporary=Bytes(0),
            states=self.width * 4,
        )

    def operations(self, rows: Sequence[Example], causal: bool) -> float:
        """Return the FLOPs of a forward and backward pass over `rows`. As in PaLM's model FLOPs, recomputing is free.

        A token that a row's sequences share counts once, and the output layer counts for labelled tokens only.
        """
        tokens = sum(row.tokens for row in rows)
        labels = sum(sequence.label_count for row in rows for sequence in row.sequences)
        products = self.multiplied * tokens + self.head * labels
        # A product costs 2 FLOPs each in forward, for the input's gradient and, unless frozen, for the weight's.
        is_full = not self.adapter_multiplied
        matrix_flops = 6 * products if is_full else 4 * products + 6 * self.adapter_multiplied * tokens
        attention_flops = 12 * self.attention_width * sum(map(_token_pairs, rows))
        return matrix_flops + attention_flops / (2 if causal else 1)


def as_trained(model: Model, lora: Lora | None) -> Model:
    """Return `model` or, if it has yet to get the adapter `lora`, a copy without weights that has it."""
    if lora is None or has_adapter(model):
        return model
    copied = meta_copy(model)
    with hiding_towers(copied):
        return add_meta_lora(copied, published_lora(copied, lora))


def active_experts(config: ModelConfig) -> int | None:
    """Return how many experts each token is routed to, by a text config, or None if it does not say."""
    counts = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"))
    return next((number for number in counts if isinstance(number, int)), None)


def _index_scores(config: ModelConfig) -> float:
    """Each of an indexer's heads scores every key, and some models pool several tokens into one key."""
    rates = getattr(config, "compress_rates", None) or {}
    tokens_per_key = getattr(config, "index_kpool", None) or min(filter(None, rates.values()), default=1)
    return (getattr(config, "index_n_heads", None) or 0) / tokens_per_key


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


def _entries_per_token(layer: nn.Module, routes: int | None) -> tuple[int, int]:
    """Return how many entries of the layer's own matrices, and of its adapter's, each token is multiplied with."""
    experts = {name: layer.get_parameter(name).shape[0] for name in fused_experts(layer)}
    of_weights = of_adapter = 0
    for name, parameter in layer.named_parameters():
        if "lora_" in name:
            stacked = getattr(layer.get_submodule(name.partition(".lora_")[0]), "num_experts", 1)
            of_adapter += parameter.numel() // stacked * min(stacked, routes or stacked)
        elif name in experts:
            of_weights += parameter.numel() // experts[name] * (routes or experts[name])
        elif parameter.ndim > 1 and name.endswith("weight"):
            of_weights += parameter.numel()
    return of_weights, of_adapter


def _token_pairs(row: Example) -> float:
    """Count a row's query-key pairs without a causal mask. Later sequences are taken to share equally much."""
    pairs = sum(len(sequence) ** 2 for sequence in row.sequences)
    later_sequences = len(row.sequences) - 1
    if later_sequences == 0:
        return pairs
    shared_tokens = sum(map(len, row.sequences)) - row.tokens
    return pairs - shared_tokens**2 / later_sequences
