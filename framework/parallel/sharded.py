"""The base class of the strategies that shard a model: FSDP, DeepSpeed and Megatron."""

import copy
import enum
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from framework.checkpoint.state import trainable_tensors
from framework.core import ConfigError, Model
from framework.core.runtime import distributed
from framework.core.runtime.spill import spilled
from framework.models import base_model_of
from framework.models.patches.replace import replacing
from framework.parallel.strategy import Prompt, Strategy, T


class _Activity(enum.Enum):
    """What a rank is doing while the ranks generate."""

    PASSING = enum.auto()
    WAITING = enum.auto()
    FINISHED = enum.auto()


class ShardedStrategy(Strategy):
    """A strategy in which no rank holds the full training state.

    Its `module` is still mapped from the model's files. A subclass moves this rank's shards to `device`, and
    overrides `state`, through which checkpoints and exports get unsharded tensors.
    """

    shards = True
    _generates_in_step = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        distributed.join(even_alone=True)
        self.device = self.packed.runtime.device
        self.packed.run_sharded()
        if self.packed.packing == "single":
            raise ConfigError(
                "parallel.type: this model runs one sequence at a time, so its ranks cannot keep in step. "
                "Use DistributedDataParallel, or lower preprocessor.max_length if the warning above names a length."
            )
        meta_parameters = {
            id(p): nn.Parameter(torch.empty_like(p, device="meta", dtype=torch.float32), p.requires_grad)
            for p in self.packed.model.parameters()
        }
        # The tuple keeps it from being registered as a submodule.
        self._meta_model = (copy.deepcopy(self.packed.model, memo=meta_parameters).float(),)

    @property
    def meta_model(self) -> Model:
        """The unsharded model, with its parameters on the meta device."""
        return self._meta_model[0]

    def whole_model(self, trained_only: bool = False) -> Model | None:
        """Gather the model in rank 0's host memory, a tensor at a time. The other ranks return None."""
        state = self.state(self.packed.model)
        wanted = trainable_tensors(self.meta_model)
        if not trained_only:
            wanted |= dict(self.meta_model.named_parameters())
        replacements = {}
        for name, tensor in wanted.items():
            gathered = state.read(name)
            if distributed.is_main():
                gathered = spilled(gathered.to("cpu", tensor.dtype, copy=True))
                replacements[id(tensor)] = nn.Parameter(gathered, tensor.requires_grad) if tensor.is_meta else gathered
        return copy.deepcopy(self.meta_model, memo=replacements) if distributed.is_main() else None

    def _norm_over(self, parts: Sequence[Tensor], group: torch.distributed.ProcessGroup, norm_type: float) -> Tensor:
        """Return the norm of a gradient of which the ranks of `group` hold disjoint `parts`."""
        local_norm = nn.utils.get_total_norm([part for part in parts if part.numel()], norm_type)
        return torch.tensor(distributed.gather(float(local_norm), group), dtype=torch.float64).norm(norm_type).float()

    def _generate_in_step(self, generator: Callable[[Sequence[Prompt]], list[T]], prompts: Sequence[Prompt]) -> list[T]:
        """Call `generator` for a model whose every forward pass needs all ranks, because it gathers its weights.

        Before each pass, the ranks tell one another what they are doing. One that waits or has finished makes a pass
        on dummy tokens whenever another makes a real one.
        """

        def announce_pass(module: nn.Module, arguments: object) -> None:
            if self._generates_in_step:
                distributed.gather(_Activity.PASSING)

        announcing = base_model_of(self.packed.model).register_forward_pre_hook(announce_pass, prepend=True)
        with announcing, replacing(self, "_generates_in_step", True):
            answers = generator(prompts)
        while self._follow_passes(_Activity.FINISHED) != {_Activity.FINISHED}:
            pass
        return answers

    def keep_in_step(self) -> None:
        if self._generates_in_step:
            with replacing(self, "_generates_in_step", False):
                self._follow_passes(_Activity.WAITING)

    def _follow_passes(self, own: _Activity) -> set[_Activity]:
        """Return what the ranks are doing, after a pass on dummy tokens if one of them makes a pass."""
        activities = set(distributed.gather(own))
        if _Activity.PASSING in activities:
            ids = torch.zeros(1, 2, dtype=torch.int64, device=self.device)
            with torch.no_grad(), self.packed.runtime.autocast():
                base_model_of(self.packed.model)(input_ids=ids, use_cache=False)
        return activities
