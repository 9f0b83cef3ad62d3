"""The heads of sequence classifiers. Their values have the shape (sequences, classes), or (sequences,) for one."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from framework.core import Model
from framework.core.runtime.device import Runtime
from framework.data import Example, TokenSequence
from framework.models.forward.heads.base import Head, ModelOutput, TokenSplit
from framework.models.forward.heads.pooling import encoder_positions, position_padding
from framework.models.lora import base_model_of
from framework.models.patches.skipping import returning, without_pooler
from framework.ops import KernelChoice, Tokens, TokenTree


class ScalarHead(Head):
    """Lets the classifier compute its own score, which it can for one sequence at a time.

    Args:
        model: The classifier.
        takes_types: Whether `TokenSequence.trained` holds token types, which go to the model.
    """

    calls_model_head = True

    def __init__(self, model: Model, takes_types: bool) -> None:
        self.takes_types = takes_types
        self.attach(model)

    def describe(self, runtime: Runtime) -> KernelChoice:
        return KernelChoice("score", "the model scores each sequence as a whole", None)

    def attach(self, model: Model) -> None:
        self.classifier = base_model_of(model)

    def output_count(self, example: Example) -> int:
        return len(example.sequences)

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        if not self.takes_types:
            return {}
        types = np.zeros(len(paths) * max(map(len, paths)), np.int64)
        types[np.concatenate(paths)] = np.concatenate([sequence.trained for sequence in sequences])
        return {"token_type_ids": types}

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        return self.classifier(**inputs).logits[:, None]

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        return ModelOutput(states.float().squeeze(1))


class LastTokenHead(ScalarHead):
    """For decoders. As in transformers, the score is that of the last token that is not the padding token."""

    calls_model_head = False
    _adds_states = False

    def for_checks(self) -> "LastTokenHead":
        """A new head is zero, and would pass no gradient to the layers."""
        twin = copy.copy(self)
        twin._adds_states = True
        return twin

    def model_tokens(self, sequence: TokenSequence, as_tree: bool) -> Tokens:
        real = np.flatnonzero(sequence.input_ids != self.classifier.config.get_text_config().pad_token_id)
        return sequence.input_ids[: real[-1] + 1] if len(real) else sequence.input_ids

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        return {"last": np.array([path[-1] for path in paths])}

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        return self.classifier.base_model(**inputs, use_cache=False)[0]

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        last = states[indices["last"]].float()
        with torch.autocast(states.device.type, enabled=False):  # In bf16, near scores would often be equal.
            scores = self.classifier.score(last)
        if self._adds_states:
            scores = scores + last.abs().mean(1, keepdim=True)
        return ModelOutput(scores.squeeze(1))


class CrossEncoderHead(ScalarHead):
    """For encoders. The layers run without padding, and the classifier's own code then pools their padded states."""

    def attach(self, model: Model) -> None:
        super().attach(model)
        self._padding_token = position_padding(model)

    def position_ids(self, tree: TokenTree) -> np.ndarray:
        return encoder_positions(tree, self._padding_token)

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        width = max(map(len, paths))
        columns = np.stack([np.pad(path, (0, width - len(path)), constant_values=-1) for path in paths])
        return super().indices(sequences, paths) | {"columns": columns}

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        with without_pooler(self.classifier.base_model):
            return self.classifier.base_model(**inputs)[0]

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        columns = indices["columns"]
        pooler = getattr(self.classifier.base_model, "pooler", None)
        padded = states.float().index_select(0, columns.clamp(min=0).flatten()).unflatten(0, columns.shape)
        with torch.autocast(states.device.type, enabled=False):
            encoded = BaseModelOutputWithPooling(padded, None if pooler is None else pooler(padded))
            with returning(self.classifier.base_model, encoded):
                scored = self.classifier(input_ids=torch.zeros_like(columns), attention_mask=(columns >= 0).long())
        return ModelOutput(scored.logits.squeeze(1))
