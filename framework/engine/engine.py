"""`Engine`: forward passes, optimizer steps and generation, with the same results however a batch is split."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from framework.checkpoint import Checkpoint
from framework.checkpoint.tensors import load_tensors
from framework.core import TrainingError
from framework.core.runtime import distributed
from framework.core.runtime.device import is_out_of_memory, seed_everything
from framework.core.user_code import describe_code
from framework.data import Batch, Example, TokenBudget, TokenSequence
from framework.engine.compiling import CompilePlan
from framework.engine.coupled import CoupledLoss
from framework.engine.dither import Dither
from framework.engine.loading import LoadedModel
from framework.engine.model_setup import ModelSetup
from framework.engine.not_finite import NotFinite, describe_step
from framework.engine.prefetch import MicroBatches, Prefetcher
from framework.engine.router_loss import RouterLoss
from framework.engine.sampling import sample_across_replicas, sampling_share, serve_on_replicas
from framework.engine.step import SideWork, Step, StepLoss, weighted_share
from framework.engine.workload import Workload
from framework.generation.batch_limit import BatchLimit
from framework.generation.drawing import Sampling
from framework.generation.feed import Feed, Request, Sample
from framework.generation.generator import Generator
from framework.generation.memory_estimate import GenerationMemory
from framework.losses import LossOutput
from framework.memory.budget import MemoryBudget
from framework.memory.estimate import estimate_footprint
from framework.memory.pace import RunLength, gains_from_compiling
from framework.memory.towers import TowerMemory
from framework.models import Fingerprint, ModelOutput
from framework.models.forward.activation_checkpointing import enable_activation_checkpointing
from framework.models.towers import present_name
from framework.ops import Tokens
from framework.optim import Schedule, build_schedule
from framework.parallel import LossFunction, Strategy
from framework.parallel.section import parallel_section

T = TypeVar("T")
# Some models' gradients overflow fp16 even unscaled, in the norms on their queries and keys.
_LEAST_LOSS_SCALE = 2**-8


@dataclass(frozen=True)
class GenerationSettings:
    """The limits of `Engine.generate`.

    Attributes:
        max_new_tokens: The greatest length of an answer.
        max_tokens: The size of a training micro-batch, from which the size of a batch of prompts is derived.
    """

    max_new_tokens: int
    max_tokens: int


class Engine:
    """Owns the strategy, the optimizer, the schedule, the loss scale and the memory plan.

    Every rank makes the same calls with the same rows, and gets the same results. `load` comes first, and
    `prepare_training` before the first `train_batch`.

    Args:
        setup: Builds the run's model.
        workload: What the objective will ask of it.

    Attributes:
        step: The step that is under way, counted from 0.
        has_initial_weights: Whether no update or checkpoint has changed the weights yet.
        latest_rows: The rows that the latest step trained on.
        is_whole: Whether the weights and the optimizer can be saved as those of the latest step. An update turns it
            off until the caller has counted its step, and so does a failure inside a pass of a sharded model.
    """

    optimizer: Optimizer
    schedule: Schedule
    scaler: torch.amp.GradScaler

    def __init__(self, setup: ModelSetup, workload: Workload) -> None:
        self.setup = setup
        self.workload = workload
        self.cfg = setup.cfg
        self.runtime = setup.runtime
        self.prefetcher = Prefetcher(self._pack)
        self.has_initial_weights = True
        self.is_whole = True
        self.latest_rows: Sequence[Example] = ()
        self.length = RunLength()
        self.total_steps = 0
        self.steps_per_epoch = 0
        self.step = 0
        self._loaded: LoadedModel | None = None
        self._router_loss: RouterLoss | None = None
        self._began_compiled: bool | None = None
        self._memory_retries = 0
        self._has_stranded_gradients = False

    def plan_run(self, first_batches: Sequence[Sequence[Example]], total_steps: int, saved: Mapping[str, Any]) -> None:
        """Settle how the model will be loaded for a run. `load` follows.

        Args:
            first_batches: The run's first global batches, from which `train.compile: auto` estimates its length.
            total_steps: The number of steps in the run.
            saved: The state of the checkpoint that the run resumes from, which is empty for a new run.
        """
        if saved:
            self.budget.load_state_dict(saved["budget"])
            self._began_compiled = saved["began_compiled"]
            if not saved["keeps_small_updates"]:
                self.setup.round_to_nearest()
        if self.setup.is_as_configured:
            self.budget.require_room()
        units = [unit for rows in first_batches for unit in self.workload.units(rows)]
        flops = self.budget.footprint.size.operations(units, causal=True)
        self.total_steps = total_steps
        self.length = RunLength(flops * total_steps / max(1, len(first_batches)), total_steps)

    def state_dict(self) -> dict[str, Any]:
        """Return the engine's entries of a checkpoint's `state.json`."""
        return {
            "loss_scale": self.scaler.state_dict(),
            "keeps_small_updates": self.setup.keeps_small_updates,
            "dither": self.loaded.rounding.dither,
            "budget": self.budget.state_dict(),
        }

    def load_tensors(self, checkpoint: Checkpoint, optimizer: Optimizer | None) -> None:
        """Take the trained weights from a checkpoint, and the state of `optimizer` if one is given."""
        self.has_initial_weights = False
        model = self.setup.model
        load_tensors(checkpoint.path, self.strategy.state(model, optimizer), partial(present_name, model))
        self.is_whole = True
        self.dither.adopt(checkpoint.state["dither"], checkpoint.state["step"])

    def load(self) -> LoadedModel:
        """Load, check, shard and compile the model, unless that has been done."""
        if self._loaded is None:
            copies_weights = self.budget.footprint.copies_weights
            for companion in self.workload.companions:
                companion.load(self.setup)
            self._loaded = self.setup.load(self.workload.pack, self._compile_plan(), copies_weights)
        return self._loaded

    def parallel_section(self, module: nn.Module) -> dict[str, Any]:
        """Return the arguments of `build_parallel` for `module`. The trained model gets the plan's `shard_size`."""
        section = {**parallel_section(self.cfg), "module": module}
        if self.setup.traits.shard_sizes and section.get("shard_size") == "auto" and self.setup.is_inside(module):
            section["shard_size"] = self.budget.footprint.replicas
        return section

    @property
    def loaded(self) -> LoadedModel:
        assert self._loaded is not None, "call Engine.load() first"
        return self._loaded

    @property
    def strategy(self) -> Strategy:
        return self.loaded.strategy

    @property
    def fingerprint(self) -> Fingerprint:
        """The hash of the model as it was loaded, before any update or checkpoint."""
        assert self.loaded.fingerprint is not None
        return self.loaded.fingerprint

    @cached_property
    def budget(self) -> MemoryBudget:
        """The memory plan. It needs no weights, so that a model that does not fit is refused before they load."""
        setup = self.setup
        workload = self.workload
        footprint = estimate_footprint(
            setup.outline,
            setup.source,
            self.runtime,
            setup.traits,
            self.cfg.train.optimizer,
            setup.frozen_in_half_precision,
            workload.uses_dropout,
        )
        reserved = sum(companion.resident_bytes(setup) for companion in workload.companions)
        towers = TowerMemory.of(setup.source)
        reserved += towers.weights + towers.per_encoded_token * workload.largest_image
        free = self.runtime.free_memory() + setup.resident_bytes - reserved
        sizes = workload.largest_unit, workload.ideal_tokens, workload.longest_sequence
        return MemoryBudget(self.cfg, self.runtime, setup.traits, footprint, free, *sizes)

    @property
    def eval_max_tokens(self) -> int:
        """The size of evaluation's micro-batches, in tokens."""
        configured = self.cfg.evaluation.dataloader.max_tokens
        return self.budget.plan.max_tokens if configured == "auto" else configured

    @cached_property
    def dither(self) -> Dither:
        loaded = self.load()
        return Dither(loaded.strategy, self.setup.model, loaded.rounding)

    @cached_property
    def generator(self) -> Generator:
        positions = self.setup.source.positions
        memory = GenerationMemory(self.setup.outline, self.runtime.dtype, self.setup.mark_half_precision)
        limit = BatchLimit(self.runtime, can_retry=not self.setup.traits.shards)
        stop_tokens = self.workload.stop_tokens
        return Generator(self.load().packed, stop_tokens, positions, memory=memory, batch_limit=limit, is_trained=True)

    @property
    def has_users_model_code(self) -> bool:
        """Whether the user's code has built the model or runs inside it, which a plain folder may not hold."""
        return bool(self.fingerprint.code or describe_code(self.setup.build_model, self.setup.source))

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor that training can change, unsharded and under the model's own name, one at a time."""
        state = self.strategy.state(self.setup.model)
        for name in state.whole:
            yield name, state.read(name)

    @torch.no_grad()
    def forward(self, rows: Sequence[Example], max_tokens: int | None = None) -> ModelOutput:
        """Return the model's output for `rows`, in their order and without gradients.

        Micro-batches hold `max_tokens`. By default they follow the memory plan, and shrink if memory runs out.
        """
        if max_tokens is None:
            return self._with_retries(rows, self._collect)
        units = self.workload.units(rows)
        batches = self._cut(self.strategy, units, self.budget.token_budget(max_tokens))
        with self._passing():
            return self._collect(MicroBatches(units, batches))

    def forward_with(self, model: LoadedModel, rows: Sequence[Example]) -> Tensor:
        """Return the values of another `model`, such as a reference, for `rows`, without dropout and gradients.

        It gets the micro-batches that training will use, so that both passes round alike.
        """
        strategy = model.strategy.eval()
        with self._passing():
            return strategy.collect(rows, self._cut(strategy, rows, self.budget.token_budget()))

    @contextmanager
    def _passing(self) -> Iterator[None]:
        """Run the model. If a sharded one fails, its weights may be left gathered, and its collectives under way."""
        was_whole = self.is_whole
        self.is_whole = was_whole and not self.setup.traits.shards
        yield
        self.is_whole = was_whole

    def _cut(self, strategy: Strategy, units: Sequence[Example], budget: TokenBudget) -> list[Batch]:
        if self.budget.plan.savings.tiles:  # A reference pass needs them too, and comes before `prepare_training`.
            enable_activation_checkpointing(strategy.packed.model, self.budget.long_batches)
        return strategy.cut(units, budget)

    def trainer_state(self, step: int) -> object:
        """Return the `trainer_state` that reward functions get in this step."""
        from transformers import TrainerState

        return TrainerState(epoch=step / (self.steps_per_epoch or 1), global_step=step, max_steps=self.total_steps)

    def generate(self, prompts: Sequence[Tokens | TokenSequence], settings: GenerationSettings) -> list[list[int]]:
        """Return the greedy answer to each prompt, without its stop token."""
        free = min(distributed.gather(self.runtime.free_memory()))
        with self._passing():
            return self.strategy.generate(
                lambda own: self.generator(own, settings.max_new_tokens, settings.max_tokens, free=free), prompts
            )

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """Return a sample for each request, drawn without dropout. Each replica draws those of some of the prompts."""
        with self._passing():
            return sample_across_replicas(
                self.strategy, self.generator.sampler, requests, sampling, self.budget.plan.max_tokens
            )

    @property
    def sampling_share(self) -> tuple[int, int] | None:
        """This rank's index among those whose feeds `serve` answers, and their number. The other ranks have None."""
        return sampling_share(self.strategy)

    def serve(self, feed: Feed, sampling: Sampling) -> None:
        """Answer this rank's feed, without dropout, and return when the feeds of all ranks are finished."""
        with self._passing():
            serve_on_replicas(self.strategy, self.generator.sampler, feed, sampling, self.budget.plan.max_tokens)

    def prepare_training(self, total_steps: int, steps_per_epoch: int, scheduler: LRScheduler | None) -> None:
        """Build the optimizer, the schedule and the loss scale. A ready `scheduler` replaces the config's."""
        if self._has_stranded_gradients:
            raise TrainingError("this trainer holds the gradients of a step that failed. Build a new one to resume.")
        self.optimizer = self.strategy.optimizer
        if not self.has_initial_weights:  # An earlier call of `train` may have failed in the middle of a step.
            self.strategy.zero_grad()
        self.steps_per_epoch = steps_per_epoch
        self._follow_memory_plan()
        if coefficient := self.cfg.train.router_loss_coefficient:
            self._router_loss = RouterLoss(self.strategy, coefficient)
        section = self.cfg.train.lr_scheduler
        self.schedule = build_schedule(section, self.optimizer, total_steps, steps_per_epoch, scheduler)
        self.scaler = torch.amp.GradScaler(self.runtime.device.type, enabled=self.runtime.precision == "fp16")

    def begin_step(self, step: int) -> None:
        """Set the random seeds, the learning rate and dropout for `step`, which counts from 0."""
        self.step = step
        self.has_initial_weights = False
        self.seed_step()
        self.schedule.move_to(step)
        self.strategy.train(self.workload.uses_dropout)

    def seed_step(self) -> None:
        """Seed every generator from the run's seed and the step, so that a checkpoint need hold none of them."""
        if stream := self.strategy.dropout_stream:
            seed_everything(self.cfg.train.seed, self.step, stream)
        else:
            seed_everything(self.cfg.train.seed, self.step)

    def prefetch(self, rows: Sequence[Example]) -> None:
        """Start packing the rows of the next step in the background."""
        if not self.workload.samples_rows:
            self.prefetcher.request(rows, self.budget.token_budget())

    def train_batch(self, step: Step, loss: StepLoss) -> dict[str, float]:
        """Take one optimizer step on a global batch, and return `loss`, `grad_norm`, `lr` and the loss's metrics."""
        self.latest_rows = step.rows
        self.dither.ensure()
        with step.side_work or nullcontext():
            updates = [self._train_once(step, loss) for _ in range(step.updates)]
        self.dither.watch(self.step)
        metrics = {name: fmean(update[name] for update in updates) for name in updates[0]}
        return metrics | {name: metrics.get(name, 0) + value for name, value in step.metrics.items()}

    def _train_once(self, step: Step, loss: StepLoss) -> dict[str, float]:
        first_scale = None
        while True:
            metrics = self._with_retries(step.rows, partial(self._forward_backward, step, loss))
            step_loss = metrics.pop("loss")
            if step.side_work and math.isfinite(step_loss) and not self._finish_keeping_gradients(step.side_work):
                continue
            norm = self._update() if math.isfinite(step_loss) else math.nan
            if math.isfinite(norm):
                lr = float(self.optimizer.param_groups[0]["lr"])
                return {"loss": step_loss, "grad_norm": norm, "lr": lr, **metrics}
            self.strategy.zero_grad()
            first_scale = first_scale or self.scaler.state_dict()
            may_retry = self.scaler.is_enabled() and self.scaler.get_scale() > _LEAST_LOSS_SCALE
            if not (math.isfinite(step_loss) and may_retry):
                culprits = self._rows_that_fail(step, loss)
                if first_scale:
                    self.scaler.load_state_dict(first_scale)
                is_fp16 = self.scaler.is_enabled()
                raise NotFinite(describe_step(self.step + 1, step_loss, norm, is_fp16, step.rows, culprits))
            # fp16 overflowed. The step is taken again at a smaller scale, since skipping it would skip its rows, and
            # with the same dropout, since how often it overflows depends on the layout.
            self.scaler.update(self.scaler.get_scale() / 2)
            self.seed_step()

    def _finish_keeping_gradients(self, work: SideWork) -> bool:
        """Finish the work, and return whether the gradients are still there. Running out of memory drops them."""
        retries = self._memory_retries
        self._has_stranded_gradients = self.strategy.shards  # Only an update clears those of a sharded model.
        work.finish()
        self._has_stranded_gradients = False
        return self._memory_retries == retries

    def _rows_that_fail(self, step: Step, loss: StepLoss) -> list[Example]:
        """Return the rows whose own loss or gradient is not finite, or none if rows cannot be run by themselves."""
        # A teacher has left its states on the ranks that the whole step's rows were dealt to.
        if step.couples_rows or (self.workload.companions and distributed.world_size() > 1):
            return []
        if self.strategy.shards:  # Its gradients cannot be dropped without an update, so only the outputs are tried.
            return [row for row in step.rows if not self.forward([row]).values.isfinite().all()]
        failing = []
        for row in step.rows:
            metrics = self._with_retries([row], partial(self._forward_backward, replace(step, rows=[row]), loss))
            if not (math.isfinite(metrics["loss"]) and math.isfinite(self.strategy.gradient_norm(math.inf))):
                failing.append(row)
            self.strategy.zero_grad()
        return failing

    def _compile_plan(self) -> CompilePlan | None:
        setting = self.cfg.train.compile
        is_possible = self.setup.traits.supports_compile and not self.cfg.train.router_loss_coefficient
        is_wanted = self._began_compiled
        if is_wanted is None:
            is_wanted = gains_from_compiling(self.length, self.budget.footprint.size, self.runtime)
        if setting is not True and not (setting == "auto" and is_possible and is_wanted):
            return None
        plan = self.budget.plan
        return CompilePlan(setting is True, plan.max_tokens, plan.recompute, self.workload.uses_dropout)

    def _pack(self, rows: Sequence[Example], budget: TokenBudget) -> MicroBatches:
        units = self.workload.units(rows)
        batches = self._cut(self.strategy, units, budget)
        for batch in batches:
            self.loaded.packed.prepared(batch)
        self.loaded.packed.expect_images(batch.images for batch in batches)
        return MicroBatches(units, batches)

    def _follow_memory_plan(self) -> None:
        """Apply the plan, which a checkpoint or a lack of memory may have changed since the model was loaded."""
        if not self.budget.footprint.copies_weights:
            self.loaded.packed.keep_weight_copies(False)
        if self.budget.plan.recompute:
            enable_activation_checkpointing(self.setup.model, self.budget.long_batches)

    def _with_retries(self, rows: Sequence[Example], run: Callable[[MicroBatches], T]) -> T:
        """Call `run` on the micro-batches of `rows`, and again with a smaller memory plan if memory runs out."""
        while True:
            micro = self.prefetcher.get(rows, self.budget.token_budget())
            try:
                with self._passing():
                    return run(micro)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside the handler, whose traceback holds the tensors of the failed pass.
            if distributed.world_size() > 1 or self.strategy.shards:  # The other ranks are in the middle of the step.
                raise self.budget.exhausted(self.step + 1)
            self._memory_retries += 1
            self.strategy.zero_grad()
            gc.collect()
            self.runtime.empty_cache()
            self.budget.shrink(micro.batches, self.step + 1)
            self.prefetcher.clear()
            self._follow_memory_plan()
            self.seed_step()

    def _collect(self, micro: MicroBatches) -> ModelOutput:
        """Run forward passes without gradients, and gather the output of all ranks in the order of the units."""
        values = self.strategy.collect(micro.units, micro.batches)
        if not self.loaded.packed.head.extra_names:
            return ModelOutput(values)
        outputs = [self.loaded.packed.output_of(values, batch) for batch in micro.batches]
        extras = self.strategy.from_output_ranks(partial(self._gather_extras, micro, outputs))
        return ModelOutput(values, {name: tensor.to(values.device) for name, tensor in extras.items()})

    def _gather_extras(self, micro: MicroBatches, outputs: Sequence[ModelOutput]) -> dict[str, Tensor]:
        return {
            name: self.strategy.gather(micro.units, micro.batches, [one.extras[name].detach() for one in outputs]).cpu()
            for name in self.loaded.packed.head.extra_names
        }

    def _forward_backward(self, step: Step, loss: StepLoss, micro: MicroBatches) -> dict[str, float]:
        packed = self.loaded.packed

        def share_of_loss(values: Tensor, batch: Batch) -> LossOutput:
            if step.side_work:
                step.side_work.advance()
            return weighted_share(loss, packed.head, packed.output_of(values, batch), batch, step)

        with packed.unchanging_weights():
            loss_function = self._coupled_loss(step, loss, micro) if step.couples_rows else share_of_loss
            with self._with_router_loss(loss_function, micro) as loss_function, packed.summed(step.is_linear):
                return self.strategy.forward_backward(micro.batches, loss_function, self.scaler)

    def _with_router_loss(self, loss: LossFunction, micro: MicroBatches) -> AbstractContextManager[LossFunction]:
        """Return a context that gives the loss function, with the router loss added if the config asks for it."""
        if self._router_loss is None:
            return nullcontext(loss)
        # Counting may take a pass of its own, which must have the same dropout as the training pass.
        self.seed_step()
        counts = self._router_loss.count(micro)
        self.seed_step()
        return self._router_loss.added_to(loss, counts)

    def _coupled_loss(self, step: Step, loss: StepLoss, micro: MicroBatches) -> LossFunction:
        """Return the loss function of a step whose loss needs the outputs of all rows at once."""
        packed = self.loaded.packed
        loss_of_all = partial(weighted_share, loss, packed.head, batch=Batch(step.rows), step=step)
        coupled = None
        indices = dict(zip(map(id, micro.batches), packed.places(micro.units, micro.batches), strict=True))
        if set(distributed.gather(len(micro.batches))) != {1}:
            # A first pass without gradients collects the outputs, with the same dropout as the second pass.
            self.seed_step()
            coupled = CoupledLoss(loss_of_all, self._collect(micro))
            self.seed_step()

        def share_of_loss(values: Tensor, batch: Batch) -> LossOutput:
            output = packed.output_of(values, batch)
            # With one micro-batch on each rank, the training pass itself gives all outputs.
            whole = coupled or CoupledLoss(loss_of_all, self._gather(micro, output))
            has_first_unit = any(unit is micro.units[0] for unit in batch.examples)
            return whole.share(output, indices[id(batch)], reports=has_first_unit)

        return share_of_loss

    def _gather(self, micro: MicroBatches, output: ModelOutput) -> ModelOutput:
        values = self.strategy.gather(micro.units, micro.batches, [output.values.detach()])
        extras = self._gather_extras(micro, [output])
        return ModelOutput(values, {name: tensor.to(values.device) for name, tensor in extras.items()})

    def _update(self) -> float:
        """Clip the gradient and update the weights. Return the gradient's norm before clipping."""
        was_whole = self.is_whole
        self.is_whole = False
        try:
            norm = self.strategy.update(self.scaler)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise self.budget.exhausted(self.step + 1) from None
            raise
        self.is_whole = was_whole and not math.isfinite(norm)
        return norm
