"""The load-balancing loss of a mixture of experts (Switch Transformers, arXiv:2101.03961), over a global batch.

With E experts it is `E * sum(f * p)`. For each expert, `f` is the share of tokens that are sent to it and `p` is its
mean probability, both over all layers and over every token of every sequence of the step. `f` has no gradient, so once
it is known the loss is a sum over tokens, of which each micro-batch takes its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import TrainingError
from framework.core.runtime import distributed
from framework.core.runtime.device import upload
from framework.data import Batch
from framework.engine.prefetch import MicroBatches
from framework.losses import LossOutput
from framework.models.routers import Router, find_routers
from framework.parallel import LossFunction, Strategy


class _Routed(NamedTuple):
    """One call of a router. A token's weight is the number of sequences that have it, which is 0 for padding."""

    top_k: int
    logits: Tensor  # (tokens, experts)
    weights: Tensor  # (tokens,)


class RouterLoss:
    """Adds `coefficient` times the load-balancing loss to any objective's loss, and reports it as `router_loss`.

    A step calls `count`, and then trains inside `added_to`. Every rank makes both calls.
    """

    def __init__(self, strategy: Strategy, coefficient: float) -> None:
        self.strategy = strategy
        self.packed = strategy.packed
        self.coefficient = coefficient
        self.routers = find_routers(self.packed.model)
        self.packed.keep_last_tokens()  # They predict nothing, but they are routed.
        self._outputs: list[tuple[Router, object]] | None = None
        self._has_gradients = False

    def count(self, micro: MicroBatches) -> Tensor | None:
        """Return how many of the step's tokens go to each expert, as (experts,), from a pass without gradients.

        If each rank has one micro-batch, return None instead, since the training pass can then do the counting.
        """
        if set(distributed.gather(len(micro.batches))) == {1}:
            return None
        counts = []

        def note(batch: Batch, routed: list[_Routed]) -> None:
            if batch is not self.packed.filler:
                counts.append(_tokens_per_expert(routed))

        with self._watching(note):
            self.strategy.collect(micro.units, micro.batches)
        return self._summed_over_replicas(counts)

    @contextmanager
    def added_to(self, loss_function: LossFunction, counts: Tensor | None) -> Iterator[LossFunction]:
        """Yield `loss_function` plus each micro-batch's share of this loss. `counts` comes from `count`."""
        latest: list[_Routed] = []

        def note(batch: Batch, routed: list[_Routed]) -> None:
            latest[:] = [] if batch is self.packed.filler else routed

        def with_router_loss(values: Tensor, batch: Batch) -> LossOutput:
            routed = list(latest)
            latest[:] = []
            share = loss_function(values, batch)
            sent = self._summed_over_replicas([_tokens_per_expert(routed)]) if counts is None else counts
            tokens = sent.sum() / self.routers[0].top_k
            probabilities = sum((logits.float().softmax(-1) * weights[:, None]).sum(0) for _, logits, weights in routed)
            loss = len(sent) * ((sent / tokens) * (probabilities / tokens)).sum()
            return LossOutput(share.loss + self.coefficient * loss, {**share.metrics, "router_loss": loss.detach()})

        with self._watching(note):
            yield with_router_loss

    @contextmanager
    def _watching(self, note: Callable[[Batch, list[_Routed]], None]) -> Iterator[None]:
        """After each forward pass, give `note` the batch and the routers' calls."""

        def begin(module: nn.Module, arguments: tuple[Batch]) -> None:
            self._outputs = []
            self._has_gradients = torch.is_grad_enabled()

        def end(module: nn.Module, arguments: tuple[Batch], output: object) -> None:
            found = self._outputs
            self._outputs = None
            note(arguments[0], self._weighted(arguments[0], found or []))

        with ExitStack() as hooks:
            hooks.enter_context(self.packed.register_forward_pre_hook(begin))
            hooks.enter_context(self.packed.register_forward_hook(end))
            for router in self.routers:
                hooks.enter_context(router.module.register_forward_hook(partial(self._keep_output, router)))
            try:
                yield
            finally:
                self._outputs = None

    def _keep_output(self, router: Router, module: nn.Module, arguments: object, output: object) -> None:
        """This computes nothing, so that a layer saves the same tensors when backward runs it again."""
        if self._outputs is None:
            return
        if self._has_gradients and not torch.is_grad_enabled():
            raise TrainingError(
                "train.router_loss_coefficient: the routers run without gradients, as in reentrant checkpointing. "
                "Remove your own activation checkpointing, and set train.activation_checkpointing=true."
            )
        self._outputs.append((router, output))

    def _weighted(self, batch: Batch, found: Sequence[tuple[Router, object]]) -> list[_Routed]:
        calls = self.packed.prepared(batch)
        per_call = len(found) // len(calls)
        routed = []
        for number, call in enumerate(calls):
            counts = np.bincount(np.concatenate(call.paths), minlength=call.tensors["input_ids"].numel())
            weights = upload(counts, self.packed.runtime.device)
            outputs = found[number * per_call : (number + 1) * per_call]
            routed += [_Routed(router.top_k, router.logits(output), weights) for router, output in outputs]
        return routed

    def _summed_over_replicas(self, counts: list[Tensor]) -> Tensor:
        gathered = distributed.gather([part.cpu() for part in counts], self.strategy.data_group)
        return torch.stack([part for parts in gathered for part in parts]).sum(0).to(self.packed.runtime.device)


def _tokens_per_expert(routed: Sequence[_Routed]) -> Tensor:
    """Return (experts,) integers, whose sum does not depend on how the batch was split."""
    counts = routed[0].weights.new_zeros(routed[0].logits.shape[-1])
    for top_k, logits, weights in routed:
        chosen = logits.detach().topk(top_k).indices
        counts.scatter_add_(0, chosen.flatten(), weights.repeat_interleave(top_k))
    return counts
