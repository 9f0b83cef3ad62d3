"""How a run's config becomes the plans for loading its model and its reference model."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import trainable_tensors
from framework.config import RunConfig
from framework.core import Capability, ConfigError, Model, UserError, has_capability
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime, seed_everything
from framework.engine.compiling import CompilePlan
from framework.engine.loading import LoadedModel, LoadPlan, load_model, load_weights
from framework.engine.parameter_roles import parameter_roles
from framework.memory.cluster import is_planning
from framework.memory.size import as_trained
from framework.models import Fingerprint, ModelSource, PackedModel, base_model_of, fingerprint, has_adapter, load_exact
from framework.models.freezing import freeze
from framework.models.loading.mapped import store_frozen_in_half_precision
from framework.models.saving.published import carry_published_files
from framework.optim import build_optimizer
from framework.optim.optimizers import Role
from framework.parallel import Strategy
from framework.parallel.section import strategy_traits


class ModelSetup:
    """Knows how to build a run's model. Nothing is loaded until it is asked for.

    Args:
        cfg: The run's config.
        runtime: The device and the precision.
        source: Where the model comes from.
        build_model: Returns the transformers model, or a peft model around one.
        to_parallel: Wraps the packed model in a strategy.
        optimizer: An optimizer that the caller has made for that model, if any.
    """

    def __init__(
        self,
        cfg: RunConfig,
        runtime: Runtime,
        source: ModelSource,
        build_model: Callable[[], nn.Module],
        to_parallel: Callable[[nn.Module], nn.Module],
        optimizer: Optimizer | None = None,
    ) -> None:
        self.cfg = cfg
        self.runtime = runtime
        self.build_model = build_model
        self.to_parallel = to_parallel
        self.given_optimizer = optimizer
        self.traits = strategy_traits(cfg)
        self.keeps_small_updates = True
        # A model that the caller has built is never rounded.
        has_frozen = cfg.model.get("lora") is not None and source.loaded is None
        self.frozen_in_half_precision = (
            has_frozen and runtime.precision != "fp32" and self.traits.allows_half_precision_storage
        )
        is_mapped = self.traits.shards or self.frozen_in_half_precision or source.frozen_format is not None
        self.source = source.mapped_copy() if is_mapped else source
        self._model: Model | None = None

    def round_to_nearest(self) -> None:
        """Load models without unbiased rounding, for a run that began without it."""
        self.keeps_small_updates = False

    @property
    def model(self) -> Model:
        """The transformers or peft model. Reading this loads the weights, and neither wraps nor shards them."""
        if self._model is None:
            self._model = load_weights(self.source, self.runtime, self._build_seeded)
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        self._model = model

    def is_inside(self, module: nn.Module) -> bool:
        """Return whether `module` holds the trained model, and not a reference or a teacher."""
        return any(part is self._model for part in module.modules())

    @cached_property
    def outline(self) -> Model:
        """The model with its adapter, and without weights unless it has code of its own, which may need them."""
        needs_weights = self.source.trust_remote_code and not is_planning()
        model = self.model if needs_weights else self.source.meta_model
        return as_trained(model, self.source.new_adapter or self.source.lora)

    @property
    def mark_half_precision(self) -> Callable[[Model], None] | None:
        """What marks the frozen weights that are stored in the precision of the computation, if any are."""
        mark = partial(store_frozen_in_half_precision, dtype=self.runtime.dtype)
        return mark if self.frozen_in_half_precision else None

    @property
    def spills(self) -> bool:
        """Whether whole models are kept in scratch files, since no process may hold one in its memory."""
        return self.traits.expert_parallel_size > 1

    @property
    def resident_bytes(self) -> int:
        """The device memory that the model takes already."""
        if self._model is None or self.source.mapped:
            return 0
        return sum(parameter.nbytes for parameter in self._model.parameters())

    def load(
        self,
        pack: Callable[[Model], PackedModel],
        compile_plan: CompilePlan | None = None,
        copies_weights: bool = False,
    ) -> LoadedModel:
        """Load the model that is trained."""
        # Sharding replaces the parameters that the caller's optimizer was made for, so they are found again by name.
        unsharded = dict(self.model.named_parameters()) if self.given_optimizer is not None else {}
        roles: dict[str, Role] = {}

        def build() -> Model:
            """Read the weights only now, when one rank of each machine has downloaded them."""
            if self.given_optimizer is None:
                roles.update(parameter_roles(self.model, self.cfg.train.optimizer))
            return self.model

        plan = LoadPlan(
            self.runtime,
            pack,
            build=build,
            mark_half_precision=self.mark_half_precision,
            wrap=self.to_parallel,
            shards=self.traits.shards,
            build_optimizer=partial(self._build_optimizer, unsharded, roles),
            grad_clip=self.cfg.train.optimizer.options.grad_clip,
            takes_fingerprint=True,
            compile=compile_plan,
            copies_weights=copies_weights,
            keeps_small_updates=self.keeps_small_updates,
            spills=self.spills,
        )
        return load_model(self.source, plan)

    def load_frozen(
        self, source: ModelSource, pack: Callable[[Model], PackedModel], in_half: bool = False
    ) -> LoadedModel:
        """Load another model, which is never trained, and shard it if the trained one is sharded.

        With `in_half`, one that is not sharded stores its matrices in the precision of the computation.
        """

        def mark(model: Model) -> None:
            store_frozen_in_half_precision(model.requires_grad_(False), self.runtime.dtype)

        is_rounded = in_half and self.runtime.precision != "fp32" and not self.traits.shards
        plan = LoadPlan(
            self.runtime,
            pack,
            mark_half_precision=mark if is_rounded else None,
            takes_fingerprint=True,
            keeps_small_updates=self.keeps_small_updates,
            spills=self.spills,
        )
        return load_model(source, replace(plan, wrap=self.to_parallel, shards=True) if self.traits.shards else plan)

    @property
    def shard_count(self) -> int:
        """Over how many ranks a frozen model's weights are split, at the least."""
        if self.traits.zero_stage == 3:
            return min(self.traits.shard_sizes or [distributed.world_size()])
        return self.traits.layout.tensor_model_parallel_size * self.traits.layout.pipeline_model_parallel_size

    @property
    def is_as_configured(self) -> bool:
        """Whether the model is the one that the config describes, and not one that the caller's code has built."""
        return self.source.loaded is None and has_capability(self.build_model, Capability.AS_CONFIGURED)

    @property
    def merges_into_files(self) -> bool:
        """Whether the run holds its frozen weights rounded, so that a merged export must start from their files."""
        is_rounded = self.frozen_in_half_precision or self.source.frozen_format is not None
        return is_rounded and self.cfg.train.export.merge_lora

    def with_exact_base(self, trained: Model, initial: Fingerprint) -> Model:
        """Load the model from its files again, and give it the adapter of `trained`. One rank calls this.

        The weights that the run holds quantized are marked so, and the export rounds them as it writes them.

        Raises:
            UserError: The files are gone, or no longer hold the weights that the run began with.
        """
        exact = load_exact(self.source, self._build_seeded)
        if fingerprint(exact, alone=True).base != initial.base:
            raise UserError(f"the weights of '{self.source.files.base_location.name}' have changed since the run began")
        carry_published_files(base_model_of(trained), base_model_of(exact))
        for target, tensor in zip(trainable_tensors(exact).values(), trainable_tensors(trained).values(), strict=True):
            target.data = tensor.detach().to("cpu", copy=True)
        return exact

    def _build_seeded(self) -> Model:
        seed_everything(self.cfg.train.seed, "model")
        model = self.build_model()
        if not self.is_as_configured:
            self.source.note_published_files(model)
            if self.source.freeze and not has_adapter(model):
                freeze(model, self.source.freeze)
        return model

    def _build_optimizer(
        self, unsharded: dict[str, Tensor], roles: dict[str, Role], strategy: Strategy, parameters: list[Tensor]
    ) -> Optimizer:
        optimizer = self.given_optimizer
        if optimizer is None:
            by_id = {id(tensor): roles[name] for name, tensor in strategy.held().items() if name in roles}
            return build_optimizer(self.cfg.train.optimizer, parameters, [by_id.get(id(p), Role()) for p in parameters])
        names = {id(parameter): name for name, parameter in unsharded.items()}
        if not any(id(parameter) in names for group in optimizer.param_groups for parameter in group["params"]):
            raise ConfigError("optimizers: it holds the parameters of another model. Pass that one as `model`.")
        shards = strategy.held()
        for group in optimizer.param_groups:
            local = (shards.get(names[id(p)]) if id(p) in names else p for p in group["params"])
            group["params"] = [parameter for parameter in local if parameter is not None]
        unsharded.clear()  # This was the last reference to the unsharded weights.
        return optimizer
