"""torch's DistributedDataParallel: the whole model on every rank."""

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
    """The arguments are torch's. By default, unused parameters are looked for only where there may be some."""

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
        self.data_group, self.in_step = process_group, broadcast_buffers
        self._is_settled = self.replicas <= 2 or static_graph
        if find_unused_parameters is None:
            has_parts = any(getattr(getattr(part, "config", None), "vision_config", None) for part in module.modules())
            find_unused_parameters = has_parts or any(".experts." in name for name, _ in module.named_parameters())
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
        if not self._is_settled:
            # torch lays its buckets out anew after the first backward pass, and with more than two ranks that changes
            # the order of their sums. A pass on nothing makes a resumed run's first step round as it did unbroken.
            device, self._is_settled = self.packed.runtime.device, True
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                (self(self.packed.filler).sum() * 0).backward()
            self.zero_grad()
        return super().forward_backward(micro_batches, *arguments)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return (self.engine if torch.is_grad_enabled() else self.module)(*inputs, **named)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self.engine.no_sync()

    def average_gradients(self) -> None:
        """The last backward pass has done it."""
