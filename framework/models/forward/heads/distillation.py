"""The heads of distillation. The teacher's head gives the targets, and the student's measures the divergence."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from framework.data import Batch, TokenSequence
from framework.models.forward.heads.base import ModelOutput, TokenSplit
from framework.models.forward.heads.labels import LinearLabelHead
from framework.ops import Tokens
from framework.ops.divergence import Divergence, OutputLayer, label_divergences


class TeacherHead(LinearLabelHead):
    """Gives each label's `top_tokens`. Without a `top_k` it gives zeros, and keeps the hidden states on its own rank.

    Attributes:
        how: The divergence, with a copy of the output layer that stays whole however the teacher is sharded.
        states: By the `id` of a sequence, the states that predict its labels.
    """

    def __init__(self, plain: LinearLabelHead, how: Divergence, dtype: torch.dtype, top_k: int | None) -> None:
        super().__init__(plain.layer, plain.scale, plain.softcap)
        weight = plain.layer.weight.detach().to(dtype)
        bias = None if plain.bias is None else plain.bias.detach()
        self.how = replace(how, teacher=OutputLayer(weight, bias, len(weight), plain.scale, plain.softcap))
        self.top_k = top_k
        self.states: dict[int, Tensor] = {}

    def model_tokens(self, sequence: TokenSequence, as_tree: bool) -> Tokens:
        """A student may sample an id of the padding of its vocabulary, which the teacher's may lack."""
        return super().model_tokens(sequence, as_tree).clip(max=self.how.vocabulary - 1)

    def begin(self, batch: Batch) -> None:
        self._sequences = iter(batch.sequences)

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        assert self.how.teacher is not None
        states = states.index_select(0, indices["predictors"]).to(self.how.teacher.weight.dtype)
        if self.top_k is not None:
            with torch.autocast(states.device.type, enabled=False):
                return ModelOutput(self.how.top_tokens(states, self.top_k)[indices["repeats"]])
        rest = states[indices["repeats"]]
        while len(rest):
            sequence = next(self._sequences)
            self.states[id(sequence)] = rest[: sequence.label_count]
            rest = rest[sequence.label_count :]
        return ModelOutput(torch.zeros_like(indices["repeats"], dtype=torch.float32))


class StudentHead(LinearLabelHead):
    """Gives the divergence from the teacher at each label, and as the extra `token_logps` its log-probability.

    Rows of no data set, such as fillers and probes, have no teacher, and get their log-probabilities as values.

    Args:
        plain: The model's own head.
        how: The divergence.
        targets: Returns what the teacher gave for each label of a micro-batch.
    """

    extra_names = ("token_logps",)

    def __init__(self, plain: LinearLabelHead, how: Divergence, targets: Callable[[Batch], Tensor]) -> None:
        super().__init__(plain.layer, plain.scale, plain.softcap)
        self.how = how
        self.targets = targets

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        indices = super().indices(sequences, paths)
        return indices | {"firsts": np.unique(indices["repeats"], return_index=True)[1]}

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        # The targets that no call of the model has used yet. They are looked up late, since only the last stage of a
        # pipeline has them.
        self._waiting: Tensor | None = None

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        if self._batch.examples[0].row == 0:
            return super().outputs(states, indices, split, is_summed)
        waiting = self.targets(self._batch) if self._waiting is None else self._waiting
        targets, self._waiting = waiting.tensor_split([len(indices["repeats"])])
        predictors, labels, counts, firsts = (
            split.take(indices[name]) for name in ("predictors", "labels", "counts", "firsts")
        )
        student = OutputLayer(self.layer.weight, self.bias, self.vocabulary_size, self.scale, self.softcap, self.part)
        results = label_divergences(
            states.index_select(0, predictors),
            student,
            labels,
            targets[firsts],
            self.how,
            counts if is_summed else None,
        )
        values, logps = (split.join(one, len(indices["labels"])).index_select(0, indices["repeats"]) for one in results)
        return ModelOutput(values, {"token_logps": logps})
