"""The strategy for torch's FSDP2: every rank holds a shard of each tensor, and gathers a layer while it runs."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TrainingState, trainable_tensors
from framework.config import Checker, RunConfig
from framework.core import Capability, declares
from framework.core.runtime import distributed
from framework.data import Batch, Example
from framework.models import ModelSource, decoder_layers
from framework.models.half_precision import autocast_linears
from framework.models.loading.mapped import move_to_device
from framework.models.lora import fused_experts
from framework.parallel.experts import KEY as EXPERTS_KEY
from framework.parallel.experts import Division, divide_experts, find_experts, why_not_divisible
from framework.parallel.sharded import ShardedStrategy
from framework.parallel.strategy import PARALLEL, Prompt, StrategyTraits, T

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy

# What stays in fp32 is gathered for the whole pass, so it may be only this share of a layer's matrices.
_MOST_IN_FP32 = 1 / 16
# Newer releases of torch have renamed this collective, and warn of its old name.
_all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(eq=False, repr=False)
class _FsdpState(TrainingState):
    """The training state of a model whose parameters are DTensors.

    Attributes:
        divisions: How each tensor of divided experts is cut, by name. Its DTensor stands for one rank's experts.
        expert_mesh: The ranks over which those are divided.
    """

    divisions: Mapping[str, Division] = field(default_factory=dict)
    expert_mesh: Any = None

    def gathered(self, name: str, part: Tensor | None) -> Tensor:
        own = self._unsharded(name, part)
        if name not in self.divisions:
            return own
        ranks = self.expert_mesh.size()
        parts = own.new_empty(ranks * len(own), *own.shape[1:])
        _all_gather_into(parts, own.contiguous(), self.expert_mesh.get_group())
        return self.divisions[name].joined(parts.unflatten(0, (ranks, -1)))

    def _unsharded(self, name: str, part: Tensor | None) -> Tensor:
        """Concatenate the rows of the ranks that share one copy of the tensor.

        `DTensor.full_tensor` would use a coalesced collective, which can corrupt the heap over gloo: the group's worker
        threads write each collective's name to one string without a lock, and only such long names are on the heap.
        """
        from torch.distributed.tensor import DTensor

        if not isinstance(part, DTensor):
            return super().gathered(name, part)
        ranks = part.device_mesh.size(-1)
        own = part.to_local()
        # The last ranks may have fewer rows, or none, but all must send the same number.
        padded = own.new_zeros(math.ceil(len(part) / ranks), *part.shape[1:])
        padded[: len(own)] = own
        whole = padded.new_empty(len(padded) * ranks, *part.shape[1:])
        _all_gather_into(whole, padded, part.device_mesh.get_group("shard"))
        return whole[: len(part)]

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        shard = self.held[name]
        if not isinstance(shard, DTensor):
            return whole
        # It is sliced while it is still mapped from its file, so that only this rank's rows are read and moved.
        if name in self.divisions:
            whole = self.divisions[name].part(whole, self.expert_mesh.get_local_rank(), self.expert_mesh.size())
        mesh = shard.device_mesh
        rows = math.ceil(len(whole) / mesh.size(-1))
        own = whole[mesh.get_local_rank("shard") * rows :][:rows]
        return DTensor.from_local(own, mesh, shard.placements, shape=shard.shape, stride=shard.stride())


@PARALLEL.register_module()
@declares(Capability.IGNORES_MEGATRON_SECTION)
class FullyShardedDataParallel(ShardedStrategy):
    """Shards the weights, the gradients and the optimizer's state, with torch's `fully_shard`.

    In half precision, the layers' matrices are gathered in that precision, to which autocast would round them anyway.
    All other weights are gathered in fp32, and all gradients are reduced in fp32.

    Args:
        module: The model, still mapped from its files.
        reshard_after_forward: If false, layers stay gathered until backward, which saves a third of the traffic.
        shard_size: How many consecutive ranks share one copy of the training state. With `auto`, these are the ranks
            of one machine if the memory plan has room for that, and otherwise all ranks.
        expert_parallel_size: Over how many consecutive ranks each layer's experts are divided. A rank then gathers only
            its own experts, from the ranks that have the same ones, and tokens travel to their experts.
    """

    module: Any  # `fully_shard` gives it the methods of an `FSDPModule`.
    _averages_in_backward = True  # Each pass reduces, so that no rank holds a full gradient for long.

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        shard_size: int | Literal["auto"] = "auto",
        expert_parallel_size: int = 1,
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(module)
        model = self.packed.model
        dtype = self.packed.runtime.dtype
        self.shard_size = distributed.world_size() if shard_size == "auto" else shard_size
        # A reference or a teacher may have other experts than the trained model, or none.
        is_divided = expert_parallel_size > 1 and why_not_divisible(model, expert_parallel_size) is None
        self.expert_parallel_size = expert_parallel_size if is_divided else 1
        mesh = self._mesh(shard=self.shard_size)
        self._shard_group = mesh.get_group("shard")
        # Inputs are not cast, so the residual stream stays in fp32.
        half = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._divisions: dict[str, Division] = {}
        self._expert_mesh: Any = None
        if is_divided:
            self._divide_experts(half, reshard_after_forward)
        # FSDP gathers a group of weights in one dtype. So each layer's group leaves out its fp32 weights, which are
        # registered a second time under the root module, and join that group.
        gathered_in_fp32 = nn.ParameterList()
        for layer in decoder_layers(model):
            move_to_device(layer, self.device)
            exact = None if dtype == torch.float32 else _fp32_weights(layer)
            options: dict[str, Any] = {} if exact is None else {"mp_policy": half, "ignored_params": set(exact)}
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshard_after_forward, **options)
            gathered_in_fp32.extend(exact or [])
        self.packed.add_module("gathered_in_fp32", gathered_in_fp32)
        # The embeddings and the output layer stay gathered through a pass, since the head uses that layer's weight.
        fully_shard(move_to_device(module, self.device), mesh=mesh, reshard_after_forward=False)

    def _mesh(self, **sizes: int) -> "DeviceMesh":
        """Return a mesh that cuts each group of `shard_size` ranks into `sizes`. Any replicas come first."""
        from torch.distributed.device_mesh import init_device_mesh

        if self.shard_size != distributed.world_size():
            sizes = {"replicate": distributed.world_size() // self.shard_size, **sizes}
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def _divide_experts(self, half: "MixedPrecisionPolicy", reshard_after_forward: bool) -> None:
        """Give this rank its experts, and shard them over the ranks that have the same ones."""
        from torch.distributed.fsdp import fully_shard

        ranks = self.expert_parallel_size
        mesh = self._mesh(shard=self.shard_size // ranks, experts=ranks, alone=1)
        assert mesh.mesh_dim_names is not None
        self._expert_mesh = mesh["experts"]
        same_experts = mesh[mesh.mesh_dim_names[:-2]]
        names = {parameter: name for name, parameter in self.packed.model.named_parameters()}
        for experts in find_experts(self.packed.model):
            # A weight that stays in fp32, such as a bias, cannot join the root's group, which has another mesh.
            is_half = self.packed.runtime.dtype != torch.float32 and _are_trained_matrices(experts)
            divisions = divide_experts(experts, self._expert_mesh, mesh["alone"])
            self._divisions |= {names[parameter]: division for parameter, division in divisions.items()}
            options: dict[str, Any] = {"mp_policy": half} if is_half else {}
            move_to_device(experts, self.device)
            fully_shard(experts, mesh=same_experts, reshard_after_forward=reshard_after_forward, **options)

    @classmethod
    def traits_for(cls, section: Mapping[str, Any]) -> StrategyTraits:
        experts = section.get("expert_parallel_size", 1)
        # Ranks exchange tokens in every call of their experts, in amounts that they must tell one another.
        is_whole = experts == 1
        traits = StrategyTraits(
            zero_stage=3,
            expert_parallel_size=experts,
            supports_tiles=is_whole,
            supports_compile=is_whole,
            supports_quantization=is_whole,
        )
        size = section.get("shard_size", "auto")
        if size != "auto":
            return replace(traits, shard_sizes=(size,))
        ranks = distributed.world_size()
        on_machine = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        has_equal_machines = 1 < on_machine < ranks and ranks % on_machine == 0
        fits_machine = has_equal_machines and on_machine % max(1, experts) == 0
        return replace(traits, shard_sizes=(on_machine, ranks) if fits_machine else (ranks,))

    @classmethod
    def check_config(
        cls, checker: Checker, cfg: RunConfig, section: Mapping[str, Any], source: ModelSource | None
    ) -> None:
        size = section.get("shard_size", "auto")
        ranks = distributed.world_size()
        if size != "auto" and (size < 1 or ranks % size):
            checker.add("parallel.shard_size", f"{size} does not divide the run's {ranks} processes. Use 'auto'.")
            return
        experts = section.get("expert_parallel_size", 1)
        group = ranks if size == "auto" else size
        if experts < 1 or group % experts:
            sharers = f"the run's {ranks} processes" if size == "auto" else f"parallel.shard_size, which is {size}"
            checker.add(EXPERTS_KEY, f"{experts} does not divide {sharers}. Choose a number that does.")
        elif experts > 1 and source is not None and (problem := why_not_divisible(source.meta_model, experts)):
            checker.add(EXPERTS_KEY, problem)

    @property
    def description(self) -> str:
        is_hybrid = self.shard_size < distributed.world_size()
        groups = f", sharded in groups of {self.shard_size}" if is_hybrid else ""
        experts = f", with experts divided over {self.expert_parallel_size}" if self._divisions else ""
        return super().description + groups + experts

    def _accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        """Let only a step's last pass reduce across the groups. Each pass reduces within them."""
        self.module.set_requires_all_reduce(is_last or self.shard_size == distributed.world_size())
        return nullcontext()

    def collect(self, rows: Sequence[Example], micro_batches: Sequence[Batch]) -> Tensor:
        outputs = super().collect(rows, micro_batches)
        self._reshard()
        return outputs

    def gradient_norm(self, norm_type: float) -> Tensor:
        gradients = [distributed.local_shard(p.grad) for p in self.parameters() if p.grad is not None]
        return self._norm_over(gradients, self._shard_group, norm_type)

    def generate(self, generator: Callable[[Sequence[Prompt]], list[T]], prompts: Sequence[Prompt]) -> list[T]:
        with torch.no_grad():
            self.module(self.packed.filler)  # FSDP must start from its root module, which this leaves gathered.
        answers = super().generate(partial(self._generate_in_step, generator), prompts)
        self._reshard()
        return answers

    def _reshard(self) -> None:
        for module in self.module.modules():
            if hasattr(module, "reshard"):
                module.reshard()

    def state(self, model: nn.Module, optimizer: Optimizer | None = None) -> TrainingState:
        return _FsdpState(
            self.held(), trainable_tensors(self.meta_model), optimizer, self._divisions, self._expert_mesh
        )


def _are_trained_matrices(experts: nn.Module) -> bool:
    return all(one.requires_grad and one.ndim == 3 for one in experts.parameters())


def _fp32_weights(layer: nn.Module) -> list[nn.Parameter] | None:
    """Return the weights that a layer may use in fp32, such as norms, biases, routers and those of recurrent scans.

    Return None if the layer is better gathered as it is stored, because its matrices are frozen in half precision or
    because too much of it is of an unknown kind.
    """
    matrices = {layer.get_parameter(name) for name in fused_experts(layer)}
    matrices.update(module.weight for module in autocast_linears(layer))
    # Divided experts are sharded already, in a group of their own.
    others = [one for one in layer.parameters() if one not in matrices and not hasattr(one, "to_local")]
    is_small = sum(map(torch.numel, others)) <= _MOST_IN_FP32 * sum(map(torch.numel, matrices))
    return others if is_small and all(p.dtype == torch.float32 for p in layer.parameters()) else None
