"""A trainer's model, from its files to a strategy on the device."""

from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import trainable_tensors
from framework.core.config import Config
from framework.core.console import warn
from framework.core.errors import ConfigError, first_line
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime, seed_everything
from framework.data import Example, TokenSequence
from framework.models import Fingerprint, ModelSource, PackedModel, fingerprint
from framework.models.forward.compile import enable_compilation
from framework.models.forward.probe import probe_sequences
from framework.models.loading.mapped import copy_first_layers, move_to_device, store_frozen_in_half_precision
from framework.ops.kernel_choice import require_close
from framework.optim import build_optimizer
from framework.parallel import PARALLEL, Strategy, build_parallel
from framework.parallel.section import parallel_section


class ModelAssembly:
    """Each part is made when it is first used, on all ranks at once."""

    cfg: Config
    runtime: Runtime
    source: ModelSource
    optimizers: tuple[Optimizer | None, Any]
    compiled = False

    def pack(self, model: Any) -> PackedModel:
        raise NotImplementedError

    def build_model(self) -> nn.Module:
        """Override to build the transformers model, or a peft model around one, in another way."""
        return self.source.load_model()

    def to_parallel(self, model: nn.Module) -> nn.Module:
        """Override to wrap `model`, whose forward pass takes a micro-batch, in another strategy."""
        return build_parallel({**parallel_section(self.cfg), "module": model})

    @cached_property
    def shards(self) -> bool:
        return getattr(PARALLEL.get(parallel_section(self.cfg)["type"]), "shards", False)

    @cached_property
    def frozen_in_half_precision(self) -> bool:
        """A model that the caller built is not rounded. ZeRO wants one dtype."""
        has_frozen = self.cfg.model.get("lora") is not None and self.source.loaded is None
        return has_frozen and self.runtime.precision != "fp32" and parallel_section(self.cfg)["type"] != "DeepSpeed"

    @cached_property
    def model(self) -> Any:
        return self._built() if self.source.mapped else move_to_device(self._built(), self.runtime.device)

    @cached_property
    def scorer(self) -> PackedModel:
        return self._packed(self.model, self.source)

    @cached_property
    def initial_model(self) -> Fingerprint:
        """Taken before the first update, and before a checkpoint is restored."""
        return fingerprint(self.model)

    @cached_property
    def strategy(self) -> Strategy:
        self._whole_parameters = dict(self.model.named_parameters()) if self.optimizers[0] else {}
        self.sizes = {
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "trained_parameters": sum(p.numel() for p in self.model.parameters() if p.requires_grad),
        }
        self.initial_model  # noqa: B018  (It cannot be taken once the model is rounded or split.)
        if self.frozen_in_half_precision:
            store_frozen_in_half_precision(self.scorer.model, self.runtime.dtype)
        strategy = self._wrapped(self.scorer)
        strategy.prepare(partial(self._build_optimizer, strategy), self.cfg.train.optimizer.options.grad_clip)
        self.compiled = self.cfg.train.compile and self._compile(strategy)
        return strategy

    def reference_strategy(self, source: ModelSource) -> tuple[Strategy, Fingerprint]:
        """Another model, which is never trained, split as this one is."""
        source.mapped = self.shards
        model = source.load_model() if source.mapped else move_to_device(source.load_model(), self.runtime.device)
        identity, packed = fingerprint(model), self._packed(model, source)
        strategy = self._wrapped(packed) if self.shards else Strategy(packed)
        strategy.prepare(None)
        return strategy, identity

    def whole_model(self) -> Any:
        """The present weights in a plain model, on rank 0 at least: all that the export needs, and none rounded."""
        if not self.cfg.train.export.merge_lora:
            return self.strategy.whole_model(trained_only=True)
        model = (
            self.strategy.whole_model(trained_only=True)
            if self.frozen_in_half_precision
            else self.strategy.whole_model()
        )
        if not (self.frozen_in_half_precision and distributed.is_main()):
            return model
        exact = self._built()  # Its frozen weights are as their files hold them.
        for ours, trained in zip(trainable_tensors(exact).values(), trainable_tensors(model).values(), strict=True):
            ours.detach().copy_(trained.detach())
        return exact

    def _built(self) -> Any:
        seed_everything(self.cfg.train.seed, "model")
        return self.source.complete(self.build_model())

    def _packed(self, model: Any, source: ModelSource) -> PackedModel:
        if not source.mapped:
            return self.pack(model)
        packed = self.pack(move_to_device(copy_first_layers(model), self.runtime.device))
        packed.adopt(model)
        return packed

    def _wrapped(self, packed: PackedModel) -> Strategy:
        wrapped = self.to_parallel(packed if self.shards else move_to_device(packed, self.runtime.device))
        strategy = wrapped if isinstance(wrapped, Strategy) else Strategy(wrapped)
        return strategy if strategy.shards else move_to_device(strategy, self.runtime.device)

    def _build_optimizer(self, strategy: Strategy, parameters: list[Tensor]) -> Optimizer:
        if (given := self.optimizers[0]) is None:
            return build_optimizer(self.cfg.train.optimizer, parameters)
        # Splitting a model replaces the parameters that the caller's optimizer was made for.
        held, names = strategy.held(), {id(parameter): name for name, parameter in self._whole_parameters.items()}
        if not any(id(parameter) in names for group in given.param_groups for parameter in group["params"]):
            raise ConfigError("optimizers: it holds the parameters of another model. Pass that one as `model`.")
        for group in given.param_groups:
            parts = (held.get(names[id(p)]) if id(p) in names else p for p in group["params"])
            group["params"] = [part for part in parts if part is not None]
        self._whole_parameters = {}
        return given

    def _compile(self, strategy: Strategy) -> bool:
        if self.scorer.packing != "tree":
            warn("train.compile is not used: this model does not run as a token tree.")
            return False
        parts = [TokenSequence(ids, ids != ids[0]) for ids in probe_sequences(self.model)]
        rows = [Example(0, "", [[part]]) for part in parts]
        expected = strategy.collect(rows, strategy.cut(rows, 64))
        undo = enable_compilation(self.model)
        try:
            require_close([strategy.collect(rows, strategy.cut(rows, 64))], [expected], self.runtime.dtype)
        except Exception as error:  # Compilers fail in any number of ways.
            warn(f"train.compile failed its check on this device ({first_line(error)}), and is not used.")
            undo()
            return False
        return True
