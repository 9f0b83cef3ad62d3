"""The heads of language models, which give the log-probability of each label token."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import Model
from framework.core.runtime.device import Runtime, compute_dtype
from framework.data import Example, TokenSequence
from framework.models.forward.heads.base import Head, ModelOutput, TokenSplit
from framework.models.patches.copied_weights import copy_of
from framework.models.patches.skipping import input_of_output_layer
from framework.ops import KernelChoice, Tokens, label_logprobs
from framework.ops.head import choose_head
from framework.ops.head_tiled import VocabularyPart


class LabelHead(Head):
    """Gives one log-probability for each label, in the order of the sequences and of their tokens.

    Args:
        temperature: What the logits are divided by, so that the results are those that tokens were sampled with.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = temperature

    def without_temperature(self) -> Self:
        """Return this head as an export of its model would have it."""
        twin = copy.copy(self)
        twin.temperature = 1.0
        return twin

    def logprobs(self, states: Tensor, labels: Tensor, direction: Tensor | None) -> Tensor:
        """Return the log-probabilities, of shape (labels,), given the states that predict the `labels`.

        If `direction` is given, the result's gradient is known to be a multiple of it.
        """
        raise NotImplementedError

    def output_count(self, example: Example) -> int:
        return sum(sequence.label_count for sequence in example.sequences)

    def model_tokens(self, sequence: TokenSequence, as_tree: bool) -> Tokens:
        """A sequence's last token predicts nothing, so a tree leaves it out."""
        return sequence.input_ids[:-1] if as_tree else sequence.input_ids

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        # A label is predicted from the token before it.
        predictors = [path[np.flatnonzero(one.trained) - 1] for one, path in zip(sequences, paths, strict=True)]
        labels = [sequence.input_ids[sequence.trained] for sequence in sequences]
        # Answers that begin alike predict the same labels from the same states, and these are computed once.
        pairs = np.stack([np.concatenate(predictors), np.concatenate(labels)])
        distinct, repeats, counts = np.unique(pairs, axis=1, return_inverse=True, return_counts=True)
        return {"predictors": distinct[0], "labels": distinct[1], "counts": counts, "repeats": repeats.reshape(-1)}

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        predictors, labels, counts = (split.take(indices[name]) for name in ("predictors", "labels", "counts"))
        logps = self.logprobs(states.index_select(0, predictors), labels, counts if is_summed else None)
        return ModelOutput(split.join(logps, len(indices["labels"])).index_select(0, indices["repeats"]))


class LinearLabelHead(LabelHead):
    """For a model whose logits are `softcap * tanh(scale * layer(hidden) / softcap)`. Only labels get logits."""

    layer: nn.Linear

    def __init__(
        self, layer: nn.Linear, scale: float = 1.0, softcap: float | None = None, temperature: float = 1.0
    ) -> None:
        super().__init__(temperature)
        self.layer = layer
        self.scale = scale
        self.softcap = softcap
        self.part: VocabularyPart | None = None

    @property
    def vocabulary_size(self) -> int:
        return _unwrapped(self.layer).out_features

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.layer, "bias", _unwrapped(self.layer).bias)

    def describe(self, runtime: Runtime) -> KernelChoice:
        return choose_head(runtime.device, runtime.dtype)

    def attach(self, model: Model) -> None:
        self.layer = model.get_output_embeddings()

    def use_vocabulary_part(self, part: VocabularyPart) -> None:
        self.part = part

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        return input_of_output_layer(model, inputs, self.layer, self.vocabulary_size)

    def logprobs(self, states: Tensor, labels: Tensor, direction: Tensor | None) -> Tensor:
        copy = copy_of(self.layer, "weight", compute_dtype(states))
        scale = self.scale / self.temperature
        softcap = self.softcap and self.softcap / self.temperature
        return label_logprobs(states, self.layer.weight, labels, self.bias, scale, softcap, self.part, direction, copy)


class FullLogitsHead(LabelHead):
    """For any other language model. It computes all logits itself, and they take the role of the hidden states."""

    calls_model_head = True

    def describe(self, runtime: Runtime) -> KernelChoice:
        return KernelChoice("full", "the model's head is not a plain linear layer", None)

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        return model(**inputs, use_cache=False).logits

    def logprobs(self, states: Tensor, labels: Tensor, direction: Tensor | None) -> Tensor:
        logits = states.float() if self.temperature == 1 else states.float() / self.temperature
        return logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]


def _unwrapped(layer: nn.Linear) -> nn.Linear:
    """peft's wrappers for trained tokens and `modules_to_save` give the weight in use, but not always its sizes."""
    return getattr(layer, "original_module", layer)


@torch.no_grad()
def find_linear_head(model: Model, input_ids: Tensor, temperature: float = 1.0) -> LinearLabelHead | None:
    """Return a head for `model` if its logits are a linear layer's output, at most scaled and soft-capped.

    Model families keep those two numbers under many names, so they are measured instead: the layer's output is
    replaced with known values, and the logits show what the model did to them.
    """
    layer = model.get_output_embeddings()
    if type(_unwrapped(layer)) is not nn.Linear:
        return None
    # A cap leaves the tiny value as it is, which gives the scale, and turns the huge one into the cap.
    tiny = 2.0**-16
    huge = 2.0**40
    known = torch.linspace(-60, 60, _unwrapped(layer).out_features, device=input_ids.device)
    known[:2] = torch.tensor([tiny, huge])
    shapes = []

    def replace_output(layer: nn.Module, arguments: object, output: Tensor) -> Tensor:
        shapes.append(output.shape[:-1])
        return known.expand_as(output).clone()

    with layer.register_forward_hook(replace_output):
        logits = model(input_ids=input_ids, use_cache=False).logits[0, -1].float()
    if logits.shape != known.shape or shapes != [input_ids.shape]:
        return None
    scale = float(logits[0]) / tiny
    ceiling = float(logits[1])
    if abs(scale - 1) < 1e-6:
        scale = 1.0
    softcap = ceiling if ceiling < scale * huge / 2 else None
    expected = known * scale if softcap is None else softcap * torch.tanh(known * scale / softcap)
    if not torch.allclose(logits, expected, rtol=1e-5, atol=1e-6):
        return None
    return LinearLabelHead(layer, scale, softcap, temperature)
