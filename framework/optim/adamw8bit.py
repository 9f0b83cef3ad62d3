"""AdamW with its two moments in 8 bits, from torchao's update and block-wise quantization.

torchao's own optimizer cuts blocks from a rank's flattened shard, so that its rounding depends on the number of
processes. Here a block lies within one row. FSDP shards by rows, so the codes and the scales are ordinary state
tensors that are the same on any layout, and a checkpoint holds them as they are.
"""

import functools
import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from framework.core import ConfigError, install_advice
from framework.core.private import torch_names
from framework.core.runtime.distributed import local_shard

_MOMENTS = "exp_avg", "exp_avg_sq"
_LARGEST_BLOCK = 256
_SMALLEST_BLOCK = 8
_SMALLEST_QUANTIZED = 4096
# Uncompiled, an update takes many temporary copies of what it is given.
_ENTRIES_AT_ONCE = 2**18
# These are the learning rate, the two betas, the weight decay and eps, in the order in which torchao takes them.
_Settings = tuple[Tensor, float, float, float, float]


class AdamW8bit(Optimizer):
    """AdamW whose state takes about 2 bytes for each parameter, instead of 8.

    Vectors and matrices of fewer than 4,096 entries keep their moments in fp32.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: What is added to the root of the second moment.
        weight_decay: The decoupled weight decay.
    """

    has_quantized_state = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if find_spec("torchao") is None:
            raise ConfigError(f"train.optimizer.type: AdamW8bit is an extra. {install_advice('quantization')}")
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise ValueError("lr, eps and weight_decay must be 0 or more, and betas at least 0 and below 1.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            settings = torch.tensor(float(group["lr"])), beta1, beta2, group["weight_decay"], group["eps"]
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step(parameter, settings)
        return loss

    def _step(self, parameter: Tensor, settings: _Settings) -> None:
        state = self.state[parameter]
        if not state:
            state.update(_initial_state(parameter))
        state["step"] += 1
        stored = [state[name] for name in (*_MOMENTS, "exp_avg_scale", "exp_avg_sq_scale") if name in state]
        tensors = [local_shard(tensor).detach() for tensor in (parameter, parameter.grad, *stored)]
        if not tensors[0].numel():
            return
        tables = _code_tables(parameter.device)
        if parameter.device.type == "cuda":
            with torch_names.disable_cache_limit():  # It compiles once for each shape.
                _compiled_update()(tensors, tables, state["step"], settings)
            return
        tensors = [torch.atleast_1d(tensor) for tensor in tensors]
        rows = max(1, _ENTRIES_AT_ONCE // tensors[0][0].numel())
        for parts in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            _update(list(parts), tables, state["step"], settings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state. torch would cast the codes to the parameters' dtype."""
        super().load_state_dict({**state_dict, "state": {}})
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        for index, parameter in zip(indices, parameters, strict=True):
            for key, value in state_dict["state"].get(index, {}).items():
                restored = value if key == "step" else _sharded_like(parameter, local_shard(value).to(parameter.device))
                self.state[parameter][key] = restored


def _update(tensors: list[Tensor], tables: list[Tensor], step: Tensor, settings: _Settings) -> None:
    """Take one step in place. `tensors` are a parameter, its gradient, the two moments and any scales of theirs."""
    from torchao.optim.adam import single_param_adam
    from torchao.optim.quant_utils import dequant_with_qmap, quantize_8bit_with_qmap, scale_tensor

    parameter, gradient, *moments = tensors[:4]
    quantized = list(zip(moments, tensors[4:], tables, strict=False))
    if quantized:
        moments = [dequant_with_qmap(codes, table, scales.view(-1)) for codes, scales, table in quantized]
    single_param_adam(parameter, gradient, step, *moments, None, *settings, True, False)
    for moment, (codes, scales, table) in zip(moments, quantized, strict=False):
        scaled, new_scales = scale_tensor(moment, codes.numel() // scales.numel())
        codes.copy_(quantize_8bit_with_qmap(scaled, table))
        scales.copy_(new_scales.view(scales.shape))


@functools.cache
def _compiled_update() -> Callable[..., None]:
    return torch.compile(_update, fullgraph=True, dynamic=False)


@functools.cache
def _code_tables(device: torch.device) -> list[Tensor]:
    """Return the value of each code, for the first moment and for the second, which is never negative."""
    from torchao.optim.quant_utils import create_dynamic_map

    return [torch.tensor(create_dynamic_map(signed=signed), device=device) for signed in (True, False)]


def _initial_state(parameter: Tensor) -> dict[str, Tensor]:
    row = math.prod(parameter.shape[1:])
    block = max(size for size in range(1, _LARGEST_BLOCK + 1) if row % size == 0)
    is_quantized = block >= _SMALLEST_BLOCK and parameter.numel() >= _SMALLEST_QUANTIZED
    state = {"step": torch.tensor(0.0)}
    local = local_shard(parameter)
    for moment in _MOMENTS:
        zeros = local.new_zeros(local.shape, dtype=torch.uint8 if is_quantized else torch.float32)
        state[moment] = _sharded_like(parameter, zeros)
        if is_quantized:
            scales = local.new_zeros(len(local), row // block, dtype=torch.float32)
            state[f"{moment}_scale"] = _sharded_like(parameter, scales)
    return state


def _sharded_like(parameter: Any, rows: Tensor) -> Tensor:
    """Take a tensor with a row for each of this rank's rows of `parameter`, and declare it sharded as that is."""
    if not hasattr(parameter, "to_local"):
        return rows
    from torch.distributed.tensor import DTensor

    whole = torch.empty(len(parameter), *rows.shape[1:], device="meta")
    return DTensor.from_local(
        rows, parameter.device_mesh, parameter.placements, shape=whole.shape, stride=whole.stride()
    )
