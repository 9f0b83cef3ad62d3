"""Runs a stock model on a micro-batch of sequences, laid out in the fastest way that it can take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from framework.core.runtime.device import Runtime, pinned, upload
from framework.data import Batch, Example, TokenSequence, cut_batch
from framework.models.forward.attention import attending_to, enable_tree_attention
from framework.models.forward.recast import recasting
from framework.models.lora import base_model_of
from framework.ops import AttentionOptions, tree_attention
from framework.ops.attention import AttentionFeatures
from framework.ops.kernel_choice import KernelChoice
from framework.ops.tree import Tokens, TokenTree

Packing = Literal["tree", "padded", "single"]


class TokenSplit:
    """How the flat row is shared between ranks. In this form one rank has it all."""

    def take(self, tensor: Tensor) -> Tensor:
        """This rank's tokens."""
        return tensor

    def join(self, tensor: Tensor, length: int) -> Tensor:
        """The values of all `length` tokens, from those of this rank's."""
        return tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
        return tree_attention(query, key, value, tree, options)


@dataclass(frozen=True)
class PackedInputs:
    """Sequences as one call of the model takes them. All that needs no device has been done."""

    tree: TokenTree | None
    paths: list[np.ndarray]
    """For each sequence, which rows of the hidden states are its tokens'."""
    tensors: dict[str, Tensor]
    """On the host, pinned: the model's inputs, and what else the forward pass looks up."""


class PackedModel(nn.Module):
    """`packing` lays sequences out as one flat tree, padded on the right, or one at a time.

    Its forward pass takes a micro-batch and gives one tensor, in which each row has `output_count` entries.
    """

    causal = True
    is_summed = False
    recasts = False
    takes_left_padding: bool | None = None
    """In generation. None until that has been tried."""

    def __init__(self, model: Any, runtime: Runtime, packing: Packing) -> None:
        super().__init__()
        self.model, self.runtime, self.packing = model, runtime, packing
        self.split = TokenSplit()
        self.needs: list[AttentionFeatures] = []  # What its layers ask of tree attention in training.
        # What a rank runs when it has no rows left and must keep in step with the others.
        self.filler = Batch([Example(0, "", [[TokenSequence(np.zeros(5, np.int32), np.arange(5) > 0)]])])

    def adopt(self, model: Any) -> None:
        """Run `model` in the way that was chosen for the present one, which is a thin copy of it."""
        if self.packing == "tree":
            enable_tree_attention(base_model_of(model))
        self.model = model.eval()

    @property
    def head_choice(self) -> KernelChoice:
        """What follows the hidden states."""
        raise NotImplementedError

    def output_count(self, example: Example) -> int:
        raise NotImplementedError

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        """What `outputs` needs to find its way in the hidden states."""
        raise NotImplementedError

    def outputs(self, states: Tensor, indices: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def run_model(self, inputs: dict[str, Any]) -> Tensor:
        """The last hidden states for the model's `inputs`."""
        raise NotImplementedError

    def inputs(self, sequences: Sequence[TokenSequence]) -> list[Tokens]:
        return [sequence.input_ids for sequence in sequences]

    def position_ids(self, tree: TokenTree) -> np.ndarray:
        return tree.positions

    def cut(self, examples: Sequence[Example], max_tokens: int) -> list[Batch]:
        return cut_batch(examples, max_tokens, padded=self.packing != "tree", shared=self.causal)

    def places(self, rows: Sequence[Example], batches: Sequence[Batch]) -> list[Tensor]:
        """For each batch, where its outputs lie among those of the `rows` that it was cut from."""
        ends = np.cumsum([0, *map(self.output_count, rows)])
        spans = {id(row): np.arange(ends[index], ends[index + 1]) for index, row in enumerate(rows)}
        own = (np.concatenate([spans[id(row)] for row in batch.examples]) for batch in batches)
        return [upload(places, self.runtime.device) for places in own]

    @contextmanager
    def summed(self, is_summed: bool) -> Iterator[None]:
        """If `is_summed`, a promise that every output of a pass inside will get the same gradient."""
        self.is_summed = is_summed
        try:
            yield
        finally:
            self.is_summed = False

    def prepared(self, batch: Batch) -> list[PackedInputs]:
        """One for each call of the model. Any thread may ask for them ahead of the forward pass."""
        if (key := (id(self), self.packing)) not in batch.prepared:
            calls = [[sequence] for sequence in batch.sequences] if self.packing == "single" else [batch.sequences]
            batch.prepared[key] = [self._lay_out(self.inputs(call), partial(self.indices, call)) for call in calls]
        return batch.prepared[key]

    def forward(self, batch: Batch) -> Tensor:
        with self.runtime.autocast(cached=False), recasting() if self.recasts else nullcontext():
            return torch.cat([self.outputs(*self._run(laid)) for laid in self.prepared(batch)])

    def states(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[np.ndarray]]:
        """A row of hidden states per token, and for each sequence the rows of its tokens."""
        laid = self._lay_out(sequences, lambda paths: {})
        return self._run(laid)[0], laid.paths

    def _lay_out(
        self, sequences: Sequence[Tokens], indices: Callable[[list[np.ndarray]], dict[str, Any]]
    ) -> PackedInputs:
        if self.packing == "tree":
            tree = TokenTree(sequences, self.runtime.device, self.causal)
            paths, arrays = tree.paths, {"input_ids": tree.tokens[None], "position_ids": self.position_ids(tree)[None]}
        else:
            lengths = np.array([len(sequence) for sequence in sequences])
            real = np.arange(lengths.max()) < lengths[:, None]
            tree, arrays = None, {"input_ids": np.zeros(real.shape, np.int64), "attention_mask": real}
            arrays["input_ids"][real] = np.concatenate(sequences)
            paths = [
                row[:length] for row, length in zip(np.arange(real.size).reshape(real.shape), lengths, strict=True)
            ]
        arrays |= indices(paths)
        return PackedInputs(
            tree, paths, {name: pinned(array, self.runtime.device, torch.int64) for name, array in arrays.items()}
        )

    def _run(self, laid: PackedInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """The hidden states, and the indices."""
        tensors = {name: upload(tensor, self.runtime.device) for name, tensor in laid.tensors.items()}
        if laid.tree is None:
            inputs = {name: tensors.pop(name) for name in ("input_ids", "attention_mask")}
            return self.run_model(inputs).flatten(0, 1), tensors
        inputs = {name: self.split.take(tensors.pop(name)[0])[None] for name in ("input_ids", "position_ids")}
        with attending_to(laid.tree, self.split.attend):
            own = self.run_model({**inputs, "attention_mask": torch.ones_like(inputs["input_ids"])})
        return self.split.join(own.flatten(0, 1), len(laid.tree)), tensors
