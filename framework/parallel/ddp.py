"""The strategy for torch's DistributedDataParallel, which keeps the full model on every rank."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from framework.core.capabilities import Capability, declares
from framework.core.runtime import distributed
from framework.parallel.strategy import PARALLEL, Strategy


@PARALLEL.register_module()
@declares(Capability.IGNORES_MEGATRON_SECTION)
class DistributedDataParallel(Strategy):
    """Data parallelism through `torch.nn.parallel.DistributedDataParallel`, whose arguments it takes.

    By default, `find_unused_parameters` is on only for models with a vision tower or with experts.

    Attributes:
        engine: torch's wrapper, on which communication hooks can be registered.
    """

    in_step = False

    def __init__(
        self,
        module: nn.Module,
        device_ids: list[int] | None = None,
        output_device: int | None = None,
        dim: int = 0,
        broadcast_buffers: bool = False,
        process_group: Any = None,
        bucket_cap_mb: int | None = None,
        find_unused_parameters: bool | None = None,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
    ) -> None:
        super().__init__(module)
        distributed.join(even_alone=True)
        self.data_group = process_group
        self.in_step = broadcast_buffers  # Otherwise only a step's last backward pass communicates.
        self._needs_warm_up = self.replicas > 2 and not static_graph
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

    def forward_backward(self, micro_batches: Sequence[Any], *arguments: Any) -> dict[str, float]:
        if self._needs_warm_up:
            self._needs_warm_up = False
            self._warm_up()
        return super().forward_backward(micro_batches, *arguments)

    def _warm_up(self) -> None:
        """Run one backward pass on the filler, so that a resumed run's first step rounds as in an uninterrupted run.

        torch rebuilds its gradient buckets after the first backward pass. With more than two ranks, that changes the
        order of their sums.
        """
        device = self.packed.runtime.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            (self(self.packed.filler).sum() * 0).backward()
        self.zero_grad()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        module = self.engine if torch.is_grad_enabled() else self.module
        return module(*inputs, **named)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self.engine.no_sync()

    def average_gradients(self) -> None:
        """Do nothing, since the last backward pass has averaged them."""


def _may_have_unused_parameters(module: nn.Module) -> bool:
    has_vision_tower = any(getattr(getattr(part, "config", None), "vision_config", None) for part in module.modules())
    return has_vision_tower or any(".experts." in name for name, _ in module.named_parameters())
