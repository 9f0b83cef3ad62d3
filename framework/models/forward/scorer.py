"""The forward pass of every language-model objective: a micro-batch in, the log-probability of its labels out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from framework.core.runtime.device import Runtime
from framework.data import Example, TokenSequence
from framework.models.forward.head import Head
from framework.models.forward.packed import PackedModel, Packing
from framework.ops.head import choose_head
from framework.ops.kernel_choice import KernelChoice
from framework.ops.tree import Tokens


class LabelScorer(PackedModel):
    """Without a `head`, the model computes all its logits itself, and they stand in for the hidden states."""

    def __init__(self, model: Any, runtime: Runtime, packing: Packing, head: Head | None) -> None:
        super().__init__(model, runtime, packing)
        self.head = head

    @property
    def head_choice(self) -> KernelChoice:
        if self.head is None:
            return KernelChoice("full", "the model's head is not a plain linear layer", None)
        return choose_head(self.runtime.device, self.runtime.dtype)

    def adopt(self, model: Any) -> None:
        super().adopt(model)
        self.head = self.head and replace(self.head, layer=model.get_output_embeddings())

    def output_count(self, example: Example) -> int:
        return sum(sequence.label_count for sequence in example.sequences)

    def run_model(self, inputs: dict[str, Any]) -> Tensor:
        inputs = {**inputs, "use_cache": False}
        return self.model(**inputs).logits if self.head is None else self.head.hidden_states(self.model, inputs)

    def inputs(self, sequences: Sequence[TokenSequence]) -> list[Tokens]:
        """A sequence's last token predicts nothing, so a tree leaves it out."""
        return [sequence.input_ids[: -1 if self.packing == "tree" else None] for sequence in sequences]

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        # A label is predicted from the token before it.
        places = np.concatenate([path[np.flatnonzero(s.trained) - 1] for s, path in zip(sequences, paths, strict=True)])
        labels = np.concatenate([sequence.input_ids[sequence.trained] for sequence in sequences])
        # Answers that begin alike share those labels.
        distinct, repeats, counts = np.unique(
            np.stack([places, labels]), axis=1, return_inverse=True, return_counts=True
        )
        return {"places": distinct[0], "labels": distinct[1], "counts": counts, "repeats": repeats.reshape(-1)}

    def outputs(self, states: Tensor, indices: dict[str, Tensor]) -> Tensor:
        places, labels, counts = (self.split.take(indices[name]) for name in ("places", "labels", "counts"))
        states = states.index_select(0, places)
        if self.head is not None:
            logps = self.head.logprobs(states, labels, counts if self.is_summed else None)
        else:
            logps = states.float().log_softmax(-1).gather(1, labels[:, None])[:, 0]
        return self.split.join(logps, len(indices["labels"])).index_select(0, indices["repeats"])
