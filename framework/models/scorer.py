"""The forward pass of every language-model objective: a micro-batch in, the log-probability of its labels out."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from framework.core.device import Runtime
from framework.data import Batch, Example, TokenSequence, cut_batch
from framework.models.attention import attending_to
from framework.models.head import Head
from framework.ops import TokenTree

Packing = Literal["tree", "padded", "single"]


class LabelScorer(nn.Module):
    """`packing` lays sequences out as one flat tree, padded on the right, or one at a time.

    Without a `head`, the model computes all its logits itself.
    """

    def __init__(self, model: Any, runtime: Runtime, packing: Packing, head: Head | None) -> None:
        super().__init__()
        self.model, self.runtime, self.packing, self.head = model, runtime, packing, head

    def cut(self, examples: Sequence[Example], max_tokens: int) -> list[Batch]:
        return cut_batch(examples, max_tokens, padded=self.packing != "tree")

    def forward(self, batch: Batch) -> Tensor:
        with self.runtime.autocast():
            if self.packing == "single":
                return torch.cat([self._score([sequence]) for sequence in batch.sequences])
            return self._score(batch.sequences)

    def _score(self, sequences: Sequence[TokenSequence]) -> Tensor:
        states, paths = self.states(sequences)
        # A label is predicted from the token before it.
        places = np.concatenate([path[np.flatnonzero(s.trained) - 1] for s, path in zip(sequences, paths, strict=True)])
        labels = np.concatenate([sequence.input_ids[sequence.trained] for sequence in sequences])
        # Answers that begin alike share those labels.
        distinct, repeats = np.unique(np.stack([places, labels]), axis=1, return_inverse=True)
        distinct_places, distinct_labels = self._tensor(distinct)
        states = states.index_select(0, distinct_places)
        if self.head is not None:
            logps = self.head.logprobs(states, distinct_labels)
        else:
            logps = states.float().log_softmax(-1).gather(1, distinct_labels[:, None])[:, 0]
        return logps.index_select(0, self._tensor(repeats.reshape(-1)))

    def states(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[np.ndarray]]:
        """A row of hidden states (or logits) per token, and for each sequence the rows of its tokens."""
        if self.packing == "tree":
            # A sequence's last token predicts nothing, so it is left out.
            tree = TokenTree([sequence.input_ids[:-1] for sequence in sequences], self.runtime.device)
            with attending_to(tree):
                real = np.ones((1, len(tree)), bool)
                return self._run(tree.tokens[None], real, position_ids=self._tensor(tree.positions[None])), tree.paths
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate([sequence.input_ids for sequence in sequences])
        return self._run(ids, real), list(np.arange(ids.size).reshape(ids.shape))

    def _run(self, ids: np.ndarray, real: np.ndarray, **inputs: Any) -> Tensor:
        inputs.update(input_ids=self._tensor(ids), attention_mask=self._tensor(real), use_cache=False)
        states = self.model(**inputs).logits if self.head is None else self.head.hidden_states(self.model, inputs)
        return states.flatten(0, 1)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.runtime.device)
