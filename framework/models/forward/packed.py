"""Runs a stock transformers model on a micro-batch, packed in the fastest form that the model can take."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import ConfigError, Model
from framework.core.private.torch_names import disabled_torch_function
from framework.core.runtime.device import Runtime, not_finite_error, pinned, upload
from framework.data import Batch, Example, TokenBudget, TokenSequence, cut_batch
from framework.data.images.picture import PlacedImage
from framework.models.forward.heads import Head, ModelOutput, TokenSplit
from framework.models.forward.recast import recasting
from framework.models.forward.weight_copies import WeightCopies
from framework.models.lora import base_model_of
from framework.models.patches.attention import attending_to, enable_tree_attention
from framework.models.patches.recurrent import Recurrence, enable_tree_recurrence, recurring_along
from framework.models.patches.replace import replacing
from framework.models.patches.sparse import SparsePart, enable_sparse_attention, unfolded_masks, unfolding_attention
from framework.models.vision.encoding import vision_of
from framework.models.vision.features import Features
from framework.models.vision.inputs import ImageInputs, ImageTable, Shown
from framework.ops import Tokens, TokenTree
from framework.ops.attention import AttentionFeatures
from framework.ops.attention_spans import LayerKind, with_spans
from framework.ops.tree_nodes import TreeNodes

Packing = Literal["tree", "padded", "single"]
"""A micro-batch is one token tree, a right-padded batch, or a call of the model for each sequence."""
_EXTRAS = "output extras"
_MODEL_INPUTS = "input_ids", "attention_mask", "position_ids", "token_type_ids"


@dataclass(frozen=True, eq=False)
class PackingPlan:
    """How a model takes a micro-batch. The start-up check, `find_packing`, returns the fastest plan that is exact.

    Plans are compared by identity, so that what other checks find out about a model can be filed under its plan.

    Attributes:
        packing: The form of a micro-batch.
        causal: Whether a token depends only on the tokens before it, so that sequences can share a prefix.
        recurrence: How a tree passes through the model's recurrent layers, if it has any.
        needs: What the layers ask of tree attention in training.
        span_layers: The kinds of layer in which each token of an image sees all of that image, in a tree.
        unfolds: The part of sparse or chunked attention that is given each sequence of a tree as a row of its own.
    """

    packing: Packing
    causal: bool = True
    recurrence: Recurrence | None = None
    needs: tuple[AttentionFeatures, ...] = ()
    span_layers: tuple[LayerKind, ...] = ()
    unfolds: SparsePart | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of the model keeps what has been filed under its plan.


@dataclass(frozen=True)
class PackedInputs:
    """The inputs of one call of the model, prepared on the host.

    Attributes:
        tree: The token tree, or None for a padded batch.
        paths: For each sequence, which rows of the hidden states hold its tokens.
        tensors: The model's inputs and the head's indices, in pinned memory.
        images: The inputs for its images, if it has any.
    """

    tree: TokenTree | None
    paths: list[np.ndarray]
    tensors: dict[str, Tensor]
    images: ImageInputs | None = None


class _MaskOfOnes(Tensor):
    """Answers `mask == 1` on the host. Models with recurrent layers ask that, and would wait for the device."""

    __torch_function__ = disabled_torch_function
    __hash__ = Tensor.__hash__

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        if isinstance(other, int):
            return torch.full(self.shape, other == 1)
        return super().__eq__(other)  # type: ignore[return-value]


class PackedModel(nn.Module):
    """A transformers model and a head, as one module that takes a micro-batch. This is what strategies wrap.

    The forward pass returns `ModelOutput.values` as a plain tensor, since wrappers such as DDP and pipeline stages
    handle tensors. `output_of` adds the head's extras to it.

    Args:
        model: The transformers model, or a peft model around one.
        runtime: The device and the precision.
        packing: How sequences are packed. `choose_packing` finds the fastest exact way.
        head: What follows the last hidden states.

    Attributes:
        plan: The plan in use, whose fields are attributes too. It stays the same through `adopt` and `with_head`.
        vision: How the model sees images, if it was loaded to see any.
        split: How the tokens of a tree are divided between ranks.
        filler: The batch that a rank runs when it has no rows left, to keep its collectives in step with the others.
        is_summed: Whether every output of the present pass will get the same gradient, as `summed` promises.
        recasts: Whether backward makes autocast's copies of the weights again, instead of keeping them.
        weight_copies: The half-precision copies that a step's passes share, if the memory plan has room for them.
        reads_last_tokens: Whether a tree keeps the tokens that the head has no use for.
    """

    def __init__(self, model: Model, runtime: Runtime, packing: Packing, head: Head | None = None) -> None:
        super().__init__()
        self.model = model
        self.runtime = runtime
        self.head = head or Head()
        self.vision = vision_of(model)
        self.split = TokenSplit()
        self.filler = Batch([Example(0, "", [[TokenSequence(np.zeros(5, np.int32), np.arange(5) > 0)]])])
        self.is_summed = False
        self._is_sharded = False
        self.recasts = False
        self.weight_copies: WeightCopies | None = None
        self.reads_last_tokens = False
        self.use_plan(PackingPlan(packing))

    def use_plan(self, plan: PackingPlan) -> None:
        """Pack all later micro-batches as `plan` says."""
        self.plan = plan
        self.packing = plan.packing
        self.causal = plan.causal
        self.recurrence = plan.recurrence
        self.needs = plan.needs

    def with_plan(self, plan: PackingPlan, split: TokenSplit | None = None) -> Self:
        """Return a packed model that runs the same model and head under another plan, so that it can be tried."""
        twin = copy.copy(self)
        twin.use_plan(plan)
        twin.split = split or self.split
        return twin

    def forward(self, batch: Batch) -> Tensor:
        """Return the head's values for `batch`, in which each row has `head.output_count` entries."""
        self.head.begin(batch)
        with self.runtime.autocast(cached=False), recasting() if self.recasts else nullcontext():
            features = self.image_features(batch.images)
            with nullcontext() if batch.images else self._running_idle_towers():
                calls = self.prepared(batch)
                parts = [self.head.outputs(*self._run(one, features), self.split, self.is_summed) for one in calls]
        output = ModelOutput.concatenate(parts)
        batch.prepared[_EXTRAS] = output.extras
        return output.values

    def image_features(self, images: Sequence[PlacedImage]) -> Features:
        """Return the tables of some distinct images, which are none without any. Call it under autocast."""
        if not images:
            return {}
        if self.vision is None:
            raise ConfigError("model: it is given rows with images, and was not loaded to see any. Use another model.")
        return self.vision.features(self.model, images, self.runtime)

    def expect_images(self, passes: Iterable[Sequence[PlacedImage]], is_next: bool = False) -> None:
        """Begin to decode the images of some passes, with `is_next` before any others. Any thread may call it."""
        if self.vision is not None:
            self.vision.expect(passes, self.runtime, is_next)

    def _running_idle_towers(self) -> AbstractContextManager[object]:
        """Let a pass without images run any towers in the model, and add zero times their features to its embeddings.

        Every rank then gathers and reduces the same weights in the same order, and gives the towers a gradient.
        """
        if self.vision is None or self.vision.towers is not None or not (self._is_sharded or torch.is_grad_enabled()):
            return nullcontext()
        features = self.image_features(self.vision.processor.probe_images[:1])
        zero = sum(0 * table[0, 0] for table in features.values())
        return self.model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output + zero)

    @torch.no_grad()
    def run(self, rows: Sequence[Example], max_tokens: int) -> Tensor:
        """Return the values of `rows` on the CPU, in their order, computed by this process alone without gradients."""
        batches = self.cut(rows, TokenBudget(max_tokens))
        self.expect_images(batch.images for batch in batches)
        order = torch.cat(self.places(rows, batches)).argsort().cpu()
        values = torch.cat([self(batch).cpu() for batch in batches])[order]
        if not values.isfinite().all():
            raise not_finite_error(self.runtime)
        return values

    def output_of(self, values: Tensor, batch: Batch) -> ModelOutput:
        """Return the whole output of the latest forward pass on `batch`, which returned `values`."""
        return ModelOutput(values, batch.prepared.pop(_EXTRAS, {}))

    def states(self, sequences: Sequence[Tokens | TokenSequence]) -> tuple[Tensor, list[np.ndarray]]:
        """Return hidden states of shape (tokens, width), and for each sequence which of those rows are its own."""
        shown = list(map(Shown.of, sequences))
        table = ImageTable(image for one in shown for image in one.images)
        inputs = self._pack(shown, table, lambda paths: {})
        return self._run(inputs, self.image_features(table.images))[0], inputs.paths

    def adopt(self, model: Model) -> None:
        """Run `model` from here on. The present model is a copy of it with fewer layers, made for the checks."""
        self.model = model.eval()
        if self.packing == "tree":
            self.enable_tree()
        self.head.attach(model)

    def enable_tree(self) -> None:
        """Patch the model so that it follows a tree as the plan says."""
        if self.plan.unfolds != "attention":  # Unfolded, it runs the model's own, which some models know by its name.
            enable_tree_attention(base_model_of(self.model))
        if self.plan.unfolds:
            enable_sparse_attention(self.model)
        enable_tree_recurrence(self.model)

    def with_head(self, head: Head) -> Self:
        """Return a packed model that runs the same model in the same way, and ends in another head."""
        twin = copy.copy(self)
        twin.head = head
        return twin

    @contextmanager
    def using_head(self, head: Head) -> Iterator[None]:
        """Let the passes inside the block end in `head`, whatever wraps this module."""
        own = self.head
        self.head = head
        try:
            yield
        finally:
            self.head = own

    def run_sharded(self, split: TokenSplit | None = None) -> None:
        """Prepare for a strategy that shards the weights, and that with a `split` also divides the tokens."""
        self.recasts = self.runtime.precision != "fp32"
        self.split = split or self.split
        self._is_sharded = True

    def keep_weight_copies(self, is_on: bool) -> None:
        """Say whether the passes of a step share one half-precision copy of the trained matrices."""
        self.weight_copies = WeightCopies(self.model, self.runtime.dtype) if is_on else None

    def keep_last_tokens(self) -> None:
        """Let a tree hold the tokens that the head has no use for, such as each sequence's last."""
        self.reads_last_tokens = True

    def cut(self, examples: Sequence[Example], budget: TokenBudget) -> list[Batch]:
        """Split rows into micro-batches within the `budget`, as this model packs them."""
        is_padded = self.packing != "tree" or self.recurrence == "unfolded" or self.plan.unfolds == "attention"
        return cut_batch(examples, budget, padded=is_padded, shared=self.causal)

    def places(self, rows: Sequence[Example], batches: Sequence[Batch]) -> list[Tensor]:
        """Return, for each micro-batch, the indices of its outputs among those of the `rows` that it was cut from."""
        ends = np.cumsum([0, *map(self.head.output_count, rows)])
        spans = {id(row): np.arange(ends[index], ends[index + 1]) for index, row in enumerate(rows)}
        per_batch = (np.concatenate([spans[id(row)] for row in batch.examples]) for batch in batches)
        return [upload(indices, self.runtime.device) for indices in per_batch]

    def summed(self, is_summed: bool) -> AbstractContextManager[None]:
        """If `is_summed`, promise that every output of a pass inside the block will get the same gradient."""
        return replacing(self, "is_summed", is_summed)

    def unchanging_weights(self) -> AbstractContextManager[None]:
        """Promise that no weight changes inside the block, so that its passes can share one cast of each."""
        return nullcontext() if self.weight_copies is None else self.weight_copies.made()

    def prepared(self, batch: Batch) -> list[PackedInputs]:
        """Return the inputs of each call of the model. Any thread may ask for them ahead of the forward pass."""
        key = id(self), self.packing
        if key not in batch.prepared:
            calls = [[sequence] for sequence in batch.sequences] if self.packing == "single" else [batch.sequences]
            batch.prepared[key] = list(map(partial(self._pack_call, ImageTable(batch.images)), calls))
        return batch.prepared[key]

    def _pack_call(self, table: ImageTable, sequences: Sequence[TokenSequence]) -> PackedInputs:
        may_shorten = self.packing == "tree" and not self.reads_last_tokens
        shown = [Shown(self.head.model_tokens(sequence, may_shorten), sequence.images) for sequence in sequences]
        return self._pack(shown, table, partial(self.head.indices, sequences))

    def _pack(
        self, shown: Sequence[Shown], table: ImageTable, indices: Callable[[list[np.ndarray]], dict[str, np.ndarray]]
    ) -> PackedInputs:
        sequences = [one.ids for one in shown]
        if self.packing == "tree":
            content_keys = [table.keys(one.ids, one.images) for one in shown]
            tree = TokenTree(sequences, self.runtime.device, self.causal, content_keys)
            paths = tree.paths
            arrays = {"input_ids": tree.tokens[None], "position_ids": self.head.position_ids(tree)[None]}
        else:
            tree = None
            lengths = np.array([len(sequence) for sequence in sequences])
            is_real = np.arange(lengths.max()) < lengths[:, None]
            arrays = {"input_ids": np.zeros(is_real.shape, np.int64), "attention_mask": is_real}
            arrays["input_ids"][is_real] = np.concatenate(sequences)
            paths = [number * is_real.shape[1] + np.arange(length) for number, length in enumerate(lengths)]
        arrays |= indices(paths)
        tensors = {name: pinned(array, self.runtime.device, torch.int64) for name, array in arrays.items()}
        images = self.image_inputs(table, shown, paths, tree or arrays["input_ids"].shape)
        return PackedInputs(tree, paths, tensors, images)

    def image_inputs(
        self,
        table: ImageTable,
        shown: Sequence[Shown],
        paths: Sequence[np.ndarray],
        layout: TokenTree | tuple[int, ...],
    ) -> ImageInputs | None:
        """Return `ImageInputs.of` these arguments for this model, or None if no sequence has an image."""
        if self.vision is None or not any(one.images for one in shown):
            return None
        return ImageInputs.of(self.model, self.vision, table, shown, paths, layout, self.runtime.device)

    def _run(self, packed: PackedInputs, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the hidden states and the head's indices, both on the device."""
        tensors = {name: upload(tensor, self.runtime.device) for name, tensor in packed.tensors.items()}
        inputs = {name: tensors.pop(name) for name in _MODEL_INPUTS if name in tensors}
        ids = inputs["input_ids"]
        if "token_type_ids" in inputs:
            inputs["token_type_ids"] = inputs["token_type_ids"][: ids.numel()].view_as(ids)
        of_images = {} if packed.images is None else packed.images.arguments(features)
        if packed.tree is None:
            return self.head.hidden_states(self.model, inputs | of_images).flatten(0, 1), tensors
        inputs = {name: self.split.take(tensor[0])[None] for name, tensor in inputs.items()}
        nodes = TreeNodes(packed.tree)
        mask = self._mask_for_tree(nodes, inputs["input_ids"])
        attend = with_spans(self.split.attend, packed.images.spans if packed.images else (), self.plan.span_layers)
        with (
            attending_to(packed.tree, attend),
            recurring_along(nodes, self.recurrence),
            unfolding_attention(nodes, self.plan.unfolds),
        ):
            states = self.head.hidden_states(self.model, {**inputs, **of_images, "attention_mask": mask})
        return self.split.join(states.flatten(0, 1), len(packed.tree)), tensors

    def _mask_for_tree(self, nodes: TreeNodes, input_ids: Tensor) -> Any:
        if self.plan.unfolds == "attention":
            return unfolded_masks(base_model_of(self.model), nodes, torch.float32)
        mask = torch.ones_like(input_ids)
        return mask.as_subclass(_MaskOfOnes) if self.recurrence is not None and not mask.is_cpu else mask
