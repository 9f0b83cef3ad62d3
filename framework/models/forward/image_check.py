"""The start-up check of images, which compares each way of packing them with the stock model on its own inputs."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import ConfigError, Model, first_line
from framework.core.runtime.device import is_out_of_memory
from framework.core.runtime.true_fp32 import true_fp32
from framework.data import TokenSequence
from framework.data.images.picture import PlacedImage
from framework.models.forward.closeness import PlainAttention, is_close
from framework.models.forward.heads import FullLogitsHead, Head
from framework.models.forward.packed import PackedModel, PackingPlan
from framework.models.loading.probe_copy import repeated_layers
from framework.models.lora import base_model_of
from framework.models.patches.attention import set_attention, stock_attention
from framework.models.patches.recurrent import plain_recurrent_kernels
from framework.models.patches.replace import replacing
from framework.models.patches.skipping import input_of_output_layer
from framework.models.vision.encoding import Vision
from framework.models.vision.features import in_dtype_of, joined
from framework.models.vision.parts import image_tower_names, tower_layers, towers_alone, with_towers_of
from framework.ops.attention_spans import LayerKind

# The kinds of layer in which an image's tokens may see one another, which configs say under many names.
_SPAN_CHOICES: tuple[tuple[LayerKind, ...], ...] = (), ("full", "sliding"), ("sliding",), ("full",)


@true_fp32()
@torch.no_grad()
@plain_recurrent_kernels()
def plan_with_images(packed: PackedModel, plan: PackingPlan, explain: Callable[[str], None]) -> PackingPlan:
    """Return the fastest plan, at most `plan`, that is exact on images too. The model must be in fp32 and not sharded.

    Raises:
        ConfigError: No plan is, and the model is sure to get images.
    """
    vision = packed.vision
    if vision is None:
        return plan
    try:
        return _fastest_exact(packed, vision, plan, explain)
    except ConfigError as error:
        if not vision.is_optional:
            raise
        vision.problem = str(error)
        return plan


def _fastest_exact(
    packed: PackedModel, vision: Vision, plan: PackingPlan, explain: Callable[[str], None]
) -> PackingPlan:
    model = base_model_of(packed.model)
    first, second = vision.processor.probe_images
    last = ("A {} or {} it", [second, first]) if vision.processor.takes_several else ("A {} it", [second])
    texts = [("A {} cat", [first]), ("A {} dog", [first]), last]
    packed = packed.with_head(_StatesHead()) if isinstance(packed.head, FullLogitsHead) else packed
    vision.move_to(packed.runtime.device)
    with shortened(packed):
        try:
            sequences, expected = _stock_states(packed, vision, texts)
            if vision.towers is None:
                _require_independent_towers(packed, vision)
        except Exception as error:  # Models that take images in another way fail in any number of ways.
            raise _refusal(packed, _reason(error)) from None
        reason = _why_it_fails(packed, PackingPlan("single", plan.causal), sequences, expected)
        if reason is not None:
            raise _refusal(packed, reason)
        choices = _SPAN_CHOICES[:1] if plan.unfolds else _SPAN_CHOICES  # A span would ignore an indexer's selection.
        for kinds in choices if plan.packing == "tree" else ():
            if (reason := _why_it_fails(packed, replace(plan, span_layers=kinds), sequences, expected)) is None:
                vision.processor.span_limit = _unreached_window(packed, vision, sequences, kinds)
                return replace(plan, span_layers=kinds)
        if plan.packing == "tree":
            set_attention(model, stock_attention(model))
        padded = PackingPlan("padded", plan.causal)
        can_pad = plan.packing != "single" and _why_it_fails(packed, padded, sequences, expected) is None
    if plan.packing == "single" or (plan.packing == "padded" and can_pad):
        return plan
    fallback = "padded batches" if can_pad else "one sequence at a time"
    explain(
        f"this model's images cannot be packed as its text is. Falling back to {fallback}: the same result, but slower."
    )
    return padded if can_pad else PackingPlan("single", plan.causal)


def probe_sequence(vision: Vision, text: str, images: Sequence[PlacedImage]) -> TokenSequence:
    """Return a sequence without labels for a text that has `{}` in the place of each image."""
    processor = vision.processor
    ids = processor.ids(processor.expanded(text.format(*[processor.mark] * len(images)), images))
    return TokenSequence(ids, np.zeros(len(ids), bool), images=tuple(images))


def stock_inputs(vision: Vision, text: str, images: Sequence[PlacedImage], device: torch.device) -> dict[str, Tensor]:
    """Return what the stock processor gives the stock model for such a text."""
    marked = text.format(*[vision.processor.mark] * len(images))
    inputs = vision.processor.whole_inputs(marked, [image.picture.open() for image in images])
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@contextmanager
def shortened(packed: PackedModel) -> Iterator[None]:
    """Skip the towers' layers, and each layer of the language model that is like an earlier one.

    An image has hundreds of tokens, and the checks are of how they reach the layers.
    """
    vision = packed.vision
    assert vision is not None
    layers = [*tower_layers(vision.towers or base_model_of(packed.model)), *repeated_layers(packed.model)]
    with ExitStack() as stack:
        stack.enter_context(vision.without_cache())
        skipping = _Skipping()
        for layer in layers:
            stack.enter_context(replacing(layer, "forward", skipping.forward_of(layer)))
        yield


class _Skipping:
    """Lets layers return their input. What a class of layer returns is learnt from the first one that is called."""

    def __init__(self) -> None:
        self._firsts: dict[type, nn.Module] = {}
        self._wrappers: dict[type, Callable[[Tensor], object]] = {}

    def forward_of(self, layer: nn.Module) -> Callable[..., object]:
        """Return the forward pass that replaces this layer's."""
        kind, own = type(layer), layer.forward
        if kind.forward.__annotations__.get("return") in (Tensor, torch.FloatTensor, "torch.Tensor"):
            self._wrappers[kind] = _itself
            return partial(self._skip, kind)

        def forward(*arguments: Any, **options: Any) -> object:
            if self._firsts.setdefault(kind, layer) is not layer and kind in self._wrappers:
                return self._skip(kind, *arguments, **options)
            output = own(*arguments, **options)
            states = output[0] if isinstance(output, tuple) and len(output) == 1 else output
            if isinstance(states, Tensor):
                self._wrappers[kind] = _itself if states is output else lambda given: (given,)
            return output

        return forward

    def _skip(self, kind: type[nn.Module], /, *arguments: Any, **options: Any) -> object:
        _, first, *_ = inspect.signature(kind.forward).parameters
        return self._wrappers[kind](arguments[0] if arguments else options[first])


def _itself(states: Tensor) -> Tensor:
    return states


class _StatesHead(Head):
    """Gives the input of a language model's output layer, since the logits of an image's tokens can take gigabytes."""

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        vocabulary = base_model_of(model).config.get_text_config().vocab_size
        return input_of_output_layer(model, inputs, model.get_output_embeddings(), vocabulary)


def _stock_states(
    packed: PackedModel, vision: Vision, texts: Sequence[tuple[str, Sequence[PlacedImage]]]
) -> tuple[list[TokenSequence], Tensor]:
    """Return the texts as sequences, and their hidden states, one below the other, from the stock forward pass."""
    for image in vision.processor.probe_images:  # A wrong number of features gets its own message here.
        vision.features(packed.model, [image], packed.runtime)
    states = []
    model = base_model_of(packed.model)
    with with_towers_of(vision.towers, model):
        for text, images in texts:
            inputs = in_dtype_of(model, stock_inputs(vision, text, images, packed.runtime.device))
            states.append(packed.head.hidden_states(packed.model, inputs)[0])
    return [probe_sequence(vision, *text) for text in texts], torch.cat(states)


def _unreached_window(
    packed: PackedModel, vision: Vision, sequences: Sequence[TokenSequence], kinds: Sequence[LayerKind]
) -> int | None:
    """Return a sliding window that no test image exceeds. Families differ in whether it limits an image's own keys."""
    window = getattr(base_model_of(packed.model).config.get_text_config(), "sliding_window", None)
    if "sliding" not in kinds or not window:
        return None
    marks = itertools.chain.from_iterable(sequence.input_ids == vision.token for sequence in sequences)
    longest = max(len(list(run)) for is_placeholder, run in itertools.groupby(marks) if is_placeholder)
    return window if longest <= window else None


def _require_independent_towers(packed: PackedModel, vision: Vision) -> None:
    """Towers in the model encode a pass's images together, and an export's check runs them without the model."""
    model = base_model_of(packed.model)
    images = vision.processor.probe_images
    together = vision.features(packed.model, images, packed.runtime)
    with vision.encoding_with(towers_alone(model, image_tower_names(model))):
        alone = joined([vision.features(packed.model, [image], packed.runtime) for image in images])
    if not all(is_close(together[name], table) for name, table in alone.items()):
        raise _refusal(packed, "its towers give an image other features beside another image")


def _why_it_fails(
    packed: PackedModel, plan: PackingPlan, sequences: Sequence[TokenSequence], expected: Tensor
) -> str | None:
    trial = packed.with_plan(plan, PlainAttention())
    try:
        parts = []
        for call in [[sequence] for sequence in sequences] if plan.packing == "single" else [sequences]:
            states, paths = trial.states(call)
            parts.append(states if plan.packing == "single" else states[np.concatenate(paths)])
        return None if is_close(torch.cat(parts), expected) else "its outputs differ when it is given their features"
    except Exception as error:  # A model that takes no features in place of pixels fails in any number of ways.
        return _reason(error)


def _reason(error: Exception) -> str:
    if isinstance(error, ConfigError) or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
        raise error
    return f"{type(error).__name__}: {first_line(error)}"


def _refusal(packed: PackedModel, reason: str) -> ConfigError:
    return ConfigError(
        f"model.name_or_path: this {base_model_of(packed.model).config.model_type} model cannot be given images here "
        f"({reason}). Use it on text, or choose a model such as Qwen3.5, Gemma or SmolVLM."
    )
