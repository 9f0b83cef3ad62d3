"""Applies peft's adapters on parameters, such as fused experts and routers, in a way that the compiler can trace.

peft registers a parametrization for each call, which adds the adapter to the whole weight. For experts that costs a
second copy of them and its gradient, and in half precision it rounds small updates away. Importing this imports peft.
"""

from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from framework.core.private.torch_names import own_parameters
from framework.core.private.transformers_names import experts_implementation
from framework.models.layers import GROUPED_EXPERTS, uses_experts_interface
from framework.models.patches.replace import replace_class


def make_adapters_traceable(model: torch.nn.Module) -> None:
    """Replace the forward pass of each adapter on a parameter. Its weights, names and merging stay peft's."""
    for module in model.modules():
        if type(module) is ParamWrapper:
            replace_class(module, TraceableParamWrapper)


class TraceableParamWrapper(ParamWrapper):
    """Hands its adapter to `grouped_experts`, or calls a router with the adapted weight. All else is left to peft."""

    def forward(self, x: Tensor, *args: object, **kwargs: Any) -> Any:
        active = [name for name in self.active_adapters if name in self.lora_A]
        if len(active) == 1 and not (self.disable_adapters or self.merged or "adapter_names" in kwargs):
            base = self.get_base_layer()
            if uses_experts_interface(base) and experts_implementation(base.config) == GROUPED_EXPERTS:
                adapters = {**kwargs.pop("adapters", {}), self.parameter_name: self._factors(active[0])}
                return self.base_layer(x, *args, **kwargs, adapters=adapters)
            if self.base_layer is base and self.parameter_name in own_parameters(base) and self.num_experts == 1:
                adapted = {self.parameter_name: self.get_param() + self.get_delta_weight(active[0])}
                return torch.func.functional_call(base, adapted, (x, *args), kwargs, tie_weights=False)
        return super().forward(x, *args, **kwargs)

    def _factors(self, adapter: str) -> tuple[Tensor, Tensor, float]:
        """peft stacks the experts along the rank: as the outer index in A, and as the inner index in B."""
        down = self.lora_A[adapter].weight.unflatten(0, (self.num_experts, -1)).transpose(1, 2)
        up = self.lora_B[adapter].weight.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)
        return down, up, self.scaling[adapter]
