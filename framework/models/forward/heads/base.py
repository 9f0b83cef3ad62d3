"""The interface of a head, and the record that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import Model
from framework.core.runtime.device import Runtime
from framework.data import Batch, Example, TokenSequence
from framework.ops import AttentionOptions, KernelChoice, Tokens, TokenTree, tree_attention
from framework.ops.head_tiled import VocabularyPart


@dataclass(frozen=True)
class ModelOutput:
    """What a forward pass gives for some rows, row after row.

    Attributes:
        values: The log-probability of each label, of shape (labels,), or a vector for each text, of shape
            (texts, width).
        extras: Further floating-point results by name, such as an entropy. Each has as many entries as `values`.
    """

    values: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        """The values, followed by the extras."""
        return [self.values, *self.extras.values()]

    @staticmethod
    def concatenate(parts: Sequence["ModelOutput"]) -> "ModelOutput":
        """Return the outputs of several passes as one, in their order."""
        extras = {name: torch.cat([part.extras[name] for part in parts]) for name in parts[0].extras}
        return ModelOutput(torch.cat([part.values for part in parts]), extras)


class TokenSplit:
    """Says how a packed row's tokens are divided between ranks. In this base class, one rank has them all."""

    def take(self, tensor: Tensor) -> Tensor:
        """Return this rank's part of a tensor of shape (tokens, ...)."""
        return tensor

    def join(self, tensor: Tensor, length: int) -> Tensor:
        """Return the values of all `length` tokens, given those of this rank's."""
        return tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
        """Run tree attention for this rank's tokens. All tensors have the shape (tokens, heads, head size)."""
        return tree_attention(query, key, value, tree, options)


class Head:
    """The last part of a forward pass. `PackedModel` calls it in three stages.

    1. `model_tokens` and `indices` run on the host, possibly in a background thread, while the batch is packed.
    2. `hidden_states` runs the model.
    3. `outputs` picks the hidden states that it needs, by those indices, and computes the result.

    A head owns no parameters. Weights that it needs are added to `base_model_of(model)` in `ModelSource.complete`, so
    that they are sharded, trained and saved with the model. Every `model` here may be a peft model.

    Attributes:
        layer: The model's output layer, if the head uses its weights outside the model's forward pass. Strategies that
            shard the model must keep those weights available.
        calls_model_head: Whether the model computes all its logits itself, which tensor and pipeline parallelism
            cannot split.
        extra_names: The names of the extras that `outputs` returns.
    """

    layer: nn.Linear | None = None
    calls_model_head = False
    extra_names: tuple[str, ...] = ()

    def describe(self, runtime: Runtime) -> KernelChoice:
        """Return the name of the head's kernel and the reason for it, for the start of the log."""
        return KernelChoice(type(self).__name__, "the objective's own", None)

    def attach(self, model: Model) -> None:
        """Point the head at `model`. It was built on a copy of that model with fewer layers."""

    def for_checks(self) -> "Head":
        """Return a head whose outputs depend on the hidden states even before training, for checks of the layers."""
        return self

    def use_vocabulary_part(self, part: VocabularyPart) -> None:
        """Take note that `layer` holds only this rank's slice of the vocabulary."""
        raise NotImplementedError

    def output_count(self, example: Example) -> int:
        """Return how many entries of `ModelOutput.values` belong to this row."""
        raise NotImplementedError

    def model_tokens(self, sequence: TokenSequence, as_tree: bool) -> Tokens:
        """Return the token ids of `sequence` that the model must read."""
        return sequence.input_ids

    def position_ids(self, tree: TokenTree) -> np.ndarray:
        """Return the position id of each of the tree's tokens."""
        return tree.positions

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the integer arrays that `outputs` will need, by name.

        One called `token_type_ids` has a value for each row of the hidden states, and goes to the model instead.

        Args:
            sequences: The sequences of the micro-batch.
            paths: For each sequence, which rows of the hidden states hold its tokens.
        """
        raise NotImplementedError

    def begin(self, batch: Batch) -> None:
        """Take note of the micro-batch whose forward pass begins. It may take several calls of the model."""

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        """Run `model` on its keyword arguments `inputs`, and return states of shape (batch, tokens, width)."""
        raise NotImplementedError

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        """Compute the head's result.

        Args:
            states: The hidden states of all tokens, of shape (tokens, width).
            indices: What `indices` returned, on the device.
            split: Lets the head divide its work between context-parallel ranks. It may be ignored.
            is_summed: Whether every entry of the result is known to get the same gradient.
        """
        raise NotImplementedError
