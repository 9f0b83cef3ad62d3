"""The strategy for torch's DistributedDataParallel, which keeps the full model on every rank."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.core import Capability, declares
from framework.core.runtime import distributed
from framework.core.runtime.device import keeping_random_state
from framework.data import Batch
from framework.parallel.strategy import PARALLEL, LossFunction, Strategy
from framework.parallel.sums import adding_gradients_together


@PARALLEL.register_module()
@declares(Capability.IGNORES_MEGATRON_SECTION)
class DistributedDataParallel(Strategy):
    """Data parallelism through `torch.nn.parallel.DistributedDataParallel`, whose arguments it takes.

    By default, `find_unused_parameters` is on only for models with a vision tower, experts or an indexer.

    Attributes:
        engine: torch's wrapper, on which communication hooks can be registered.
    """

    _averages_in_backward = True

    def __init__(
        self,
        module: nn.Module,
        device_ids: list[int] | None = None,
        output_device: int | None = None,
        dim: int = 0,
        broadcast_buffers: bool = False,
        process_group: Any = None,  # The config is checked against these annotations, and JSON has no such type.
        bucket_cap_mb: int | None = None,
        find_unused_parameters: bool | None = None,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
    ) -> None:
        super().__init__(module)
        distributed.join(even_alone=True)
        self.data_group = process_group
        self._in_step = broadcast_buffers  # Otherwise only a step's last backward pass communicates.
        self._needs_warm_up = not static_graph
        self._uses_bucket_views = gradient_as_bucket_view
        self._bucket_views: dict[Tensor, Tensor] = {}
        if find_unused_parameters is None:
            find_unused_parameters = _may_have_unused_parameters(module)
        on_cpu = next(module.parameters()).device.type == "cpu"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers`")  # Its successor is not in torch 2.11.
            self.engine = nn.parallel.DistributedDataParallel(
                module,
                device_ids=None if on_cpu else device_ids,
                output_device=None if on_cpu else output_device,
                dim=dim,
                broadcast_buffers=broadcast_buffers,
                process_group=process_group,
                bucket_cap_mb=bucket_cap_mb,
                find_unused_parameters=find_unused_parameters,
                gradient_as_bucket_view=gradient_as_bucket_view,
                static_graph=static_graph,
            )

    def forward_backward(
        self, micro_batches: Sequence[Batch], loss_function: LossFunction, scaler: torch.amp.GradScaler
    ) -> dict[str, float]:
        if self._needs_warm_up:
            self._needs_warm_up = False
            self._warm_up()
        metrics = super().forward_backward(micro_batches, loss_function, scaler)
        self._note_bucket_views()
        return metrics

    def _warm_up(self) -> None:
        """Run two passes on the filler, after which torch has rebuilt its gradient buckets, and their views are known.

        With more than two ranks, the buckets decide the order of sums. So this also makes a resumed run's first step
        round as in an uninterrupted run.
        """
        with keeping_random_state(self.packed.runtime.device):
            for _ in range(2):
                self.zero_grad()
                (self(self.packed.filler).sum() * 0).backward()
        self._note_bucket_views()
        self.zero_grad()

    def _note_bucket_views(self) -> None:
        """Call this after a synchronized pass, which leaves each gradient as a view of its bucket."""
        if self._uses_bucket_views:
            self._bucket_views |= {p: p.grad for p in self.parameters() if p.grad is not None}

    def forward(self, *inputs: object, **named: object) -> Tensor:
        module = self.engine if torch.is_grad_enabled() else self.module
        return module(*inputs, **named)

    def _accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self._accumulating_in_buckets()

    @contextmanager
    def _accumulating_in_buckets(self) -> Iterator[None]:
        """Add gradients up in the buckets, where torch would allocate a second set until the step's last pass.

        A parameter gets its view back only when a gradient arrives. One that gets none keeps None, so that the
        optimizer leaves it alone, as it does in one process.
        """
        with self.engine.no_sync(), ExitStack() as hooks:
            for parameter, view in self._bucket_views.items():
                if parameter.grad is None and parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(partial(_restore_view, parameter, view)))
            with adding_gradients_together(self._adapter_matrices):
                yield


def _restore_view(parameter: Tensor, view: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and parameter.grad is None:
        parameter.grad = view.zero_()


def _may_have_unused_parameters(module: nn.Module) -> bool:
    has_vision_tower = any(getattr(getattr(part, "config", None), "vision_config", None) for part in module.modules())
    # An expert may get no token, and the indexer of sparse attention never gets a gradient.
    return has_vision_tower or any(".experts." in name or ".indexer." in name for name, _ in module.named_parameters())
