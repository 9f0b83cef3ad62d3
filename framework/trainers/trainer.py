"""`EpochBasedTrainer`: the one training loop."""

import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from framework.checkpoint import Checkpoint
from framework.config import Config, modelscope_keys
from framework.config.optimizing import OptimizerSection
from framework.core import (
    Capability,
    ConfigError,
    Model,
    Tokenizer,
    TrainingError,
    declares,
    has_capability,
    hub,
    say,
)
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES
from framework.core.runtime.host_memory import ALLOCATOR, without_full_collections
from framework.core.user_code import is_users
from framework.data import Batch, Example
from framework.engine import Engine, ModelSetup
from framework.engine.parameter_roles import parameter_roles
from framework.export.from_run import Exporter
from framework.hooks import Hook
from framework.hooks.base import priority_value
from framework.hooks.configured import configured_hooks
from framework.hooks.periodic import PeriodicHook
from framework.models import model_source
from framework.objectives import Objective, SftObjective
from framework.optim import Schedule, build_optimizer
from framework.optim.optimizers import Role
from framework.parallel import Strategy, build_parallel
from framework.run.batches import RunBatches
from framework.run.checkpointer import Checkpointer
from framework.run.held_out import keep_held_out
from framework.run.identity import RunIdentity
from framework.run.progress import Progress
from framework.run.safeguard import Safeguard
from framework.run.summary import write_sample_prompts
from framework.run.work_folder import WorkFolder
from framework.trainers.arguments import ConfigSource, read_config, take_lr_lambda
from framework.trainers.cautions import warn_before_training, warn_of_unlikely_settings
from framework.trainers.description import describe_epoch, describe_run, step_speed
from framework.trainers.disk import require_disk
from framework.trainers.evaluator import Evaluator
from framework.trainers.foreign_methods import OF_HOOKS, OF_TRAINERS, OwnOptimizers, refuse_uncalled
from framework.trainers.reference_pass import ReferencePass
from framework.trainers.resolve import GivenObjects, ResolvedConfig, resolve_config
from framework.trainers.run_length import check_periods


class EpochBasedTrainer:
    """Trains a model on an objective. Its arguments are ModelScope's.

    Building a trainer checks its config and data, and writes only to the token cache. Weights load when first needed.

    Args:
        model: A model's folder or hub id, or a loaded transformers or peft model.
        cfg_file: A path, a mapping or a `Config`. The default is the model's `configuration.json`.
        cfg_modify_fn: Changes the `Config` in place, or returns another.
        cfg_options: Values by dotted key, which are set after `cfg_modify_fn`.
        train_dataset: Paths, or any iterable of rows, in place of `dataset.train`.
        eval_dataset: The same in place of `dataset.val`, or a mapping from names to these.
        optimizers: An optimizer and a scheduler in place of the config's. Either may be None.
        work_dir: Replaces `train.work_dir`.
        seed: Replaces `train.seed`.
        tokenizer: A loaded tokenizer in place of the model's.
        callbacks: Further hooks.
        overwrite: Whether the first `train()` removes a run that is in the work folder, instead of continuing it.
        **settings: Further values that replace the config's, such as `max_epochs` or `device`.

    Attributes:
        cfg: The checked config with all its defaults, which cannot be changed.
        kept_defaults: The keys for which the run in the work folder keeps an earlier default.
        step: The number of optimizer steps done. `iter`, `inner_iter` and `epoch` number the one under way, from 0.
        train_outputs: The metrics of the latest step. A hook may add its own before they are logged.
        metric_values: The results of the latest evaluation.
        cleanup: An `ExitStack` for hooks, which is closed when the run ends, however it ends.
    """

    objective_class: ClassVar[type[Objective]] = SftObjective
    extra_keys: ClassVar[type | None] = None
    """A dataclass whose fields become further keys of the config's section `train`, and so of `cfg.train`."""
    cleanup: ExitStack
    train_outputs: dict[str, float]
    metric_values: dict[str, float] | None = None
    baseline_values: dict[str, float] | None = None
    evaluated_step: int | None = None

    @without_full_collections()
    @hub.deciding_together()
    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | None = None,
        cfg_file: ConfigSource = None,
        cfg_modify_fn: Callable[[Config], Config | None] | None = None,
        cfg_options: Mapping[str, Any] | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        work_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        tokenizer: Tokenizer | None = None,
        callbacks: Hook | Sequence[Hook] | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> None:
        distributed.join()
        refuse_uncalled(type(self), OF_TRAINERS)
        refuse_uncalled(self.objective_class, OF_TRAINERS)
        settings |= {"model": model, "work_dir": work_dir, "seed": seed}
        given = read_config(cfg_file, cfg_modify_fn, cfg_options, settings)
        loaded = model if isinstance(model, nn.Module) else None
        self._given = GivenObjects(loaded, train_dataset, eval_dataset, optimizers[1], take_lr_lambda(given), tokenizer)
        self._overwrite = overwrite
        resolved = self._resolve(given)
        self.kept_defaults = resolved.kept_defaults
        self._announcement = resolved.announcement
        self.cfg = cfg = resolved.cfg
        self.runtime = resolved.runtime
        self.folder = WorkFolder(cfg.train.work_dir)
        self.work_dir = str(self.folder.path)
        self.log = self.folder.log
        self.display = self.objective_class.display

        source = model_source(cfg.model, model=loaded)
        setup = ModelSetup(cfg, self.runtime, source, self.build_model, self.to_parallel, optimizers[0])
        self.source = setup.source
        tokenized = self.objective_class.reader(cfg).read(self.source, tokenizer, train_dataset, eval_dataset)
        if keep_held_out(tokenized, None if overwrite else self.folder.checkpoints):
            self.kept_defaults += ("dataset.val_ratio",)
        self.objective = objective = self.objective_class(cfg, self.source, self.runtime, tokenized)
        self.data = objective.data
        self.tokenizer = self.data.tokenizer
        self.engine = Engine(setup, objective.workload())

        self.identity = RunIdentity(objective, self.engine, optimizers, type(self), self._given.lr_lambda)
        is_cacheable = has_capability(type(self), Capability.CACHEABLE)
        self.reference_pass = ReferencePass(objective, objective.reference, self.engine, is_cacheable)
        self.evaluator = Evaluator(objective, self.engine, self.folder)
        self.global_batches = RunBatches(cfg.train, self.data.train.examples, objective.epoch_rows)
        self.checkpointer = Checkpointer(self.engine, self.folder, self.identity, self.global_batches)
        self.safeguard = Safeguard(self, self.checkpointer)
        self.exporter = Exporter(self.identity, self.folder)
        self._own_optimizers: OwnOptimizers | None = None

        self.max_iters = self.global_batches.last_step
        self.iters_per_epoch = self.global_batches.steps_per_epoch
        self.max_epochs = math.ceil(self.max_iters / max(1, self.iters_per_epoch))
        self.step = self.iter = self.inner_iter = self.epoch = 0
        self.train_outputs = {}

        self.hooks: list[Hook] = []
        extra_hooks = [callbacks] if isinstance(callbacks, Hook) else callbacks or []
        for hook in [*configured_hooks(cfg, bool(self.data.val)), *objective.hooks(), *extra_hooks]:
            self.register_hook(hook)
        self.invoke_hook("after_init")

    def _resolve(self, given: Config) -> ResolvedConfig:
        given = self.rebuild_config(given)
        modelscope_keys.translate(given)
        warn_of_unlikely_settings(given)
        extra_keys = [keys for keys in dict.fromkeys((self.extra_keys, self.objective_class.extra_keys)) if keys]
        resolved = resolve_config(given, self.objective_class, self._given, extra_keys, resumes=not self._overwrite)
        if not is_users(type(self).get_metrics):
            return resolved
        self.cfg = resolved.cfg
        metrics = self.get_metrics()
        given.merge_from_dict({"evaluation.metrics": None})
        given.merge_from_dict({"evaluation.metrics": metrics})
        return resolve_config(given, self.objective_class, self._given, extra_keys, resumes=not self._overwrite)

    # What a subclass may override

    def rebuild_config(self, cfg: Config) -> Config:
        """Return the config, changed as you wish. It has not been checked yet, and lacks its defaults."""
        return cfg

    @declares(Capability.AS_CONFIGURED)
    def build_model(self) -> nn.Module:
        """Return the transformers model, or a peft model around one. Parameters that require gradients are trained."""
        return self.source.load_model()

    def get_metrics(self) -> list[str | Mapping[str, Any]]:
        """Return the entries of `evaluation.metrics`, as in ModelScope. Only `cfg` is set when this is called."""
        return self.cfg.safe_get("evaluation.metrics")

    def build_optimizer(self, cfg: Config, default_args: Mapping[str, Any] | None = None) -> Optimizer:
        """Return the optimizer of `self.model`, as in ModelScope. `cfg` is a copy of the whole config."""
        section = OptimizerSection({**(default_args or {}), **cfg.to_dict()["train"]["optimizer"]})
        roles = parameter_roles(self.model, section)
        trained = {name: tensor for name, tensor in self.model.named_parameters() if tensor.requires_grad}
        return build_optimizer(section, list(trained.values()), [roles.get(name, Role()) for name in trained])

    def create_optimizer_and_scheduler(self) -> tuple[Optimizer, LRScheduler | None, dict[str, Any], dict[str, Any]]:
        """Return the optimizer, its scheduler or None for the config's, and the options of each, as in ModelScope."""
        optimizer = self.engine.setup.given_optimizer or self.build_optimizer(Config(self.cfg.to_dict()))
        return optimizer, None, {}, {}

    def to_parallel(self, model: nn.Module) -> nn.Module:
        """Wrap `model`, whose forward pass takes a `Batch`, in a `Strategy` or in any data-parallel wrapper."""
        return build_parallel(self.engine.parallel_section(model))

    def train_step(self, model: Strategy, inputs: list[Example]) -> dict[str, float]:
        """Take one optimizer step on the global batch `inputs`. Set `train_outputs` to its metrics, and return them."""
        step = self.objective.prepare_step(inputs, self.engine)
        self.train_outputs = self.engine.train_batch(step, self.objective.loss)
        return self.train_outputs

    def evaluation_step(self, data: Batch) -> dict[str, Any]:
        """Return what the metrics are given for one batch of validation rows. See `Objective.eval_outputs`."""
        self.engine.load()
        return self.objective.eval_outputs(data, self.engine)

    # Training

    def train(self, *, overwrite: bool | None = None) -> dict[str, float]:
        """Train from the latest checkpoint, or with `overwrite` afresh, and export. Return the last step's metrics."""
        overwrite = self._overwrite if overwrite is None else overwrite
        if isinstance(overwrite, str):
            raise ConfigError(f"overwrite: {overwrite!r} is text. Pass True to remove the run, or False to keep it.")
        if overwrite and not self.engine.has_initial_weights:
            raise TrainingError("this trainer's weights have changed, so it cannot start anew. Build a new one.")
        if overwrite and self.kept_defaults:
            raise ConfigError(
                f"{self.kept_defaults[0]}: this trainer has taken it from the run in '{self.work_dir}', to continue "
                "that. To start anew, build the trainer with overwrite=True."
            )
        self.report()
        with self.folder.claim(self.cfg if overwrite else None):
            self._start()
            with ExitStack() as self.cleanup:
                self.cleanup.enter_context(self.engine.prefetcher.running(self.runtime))
                self.invoke_hook("before_run")
                with self.safeguard.running():
                    if self.safeguard.progress.stage:
                        self._finish_saved_step()
                    while self.step < self.max_iters:
                        self._train_epoch()
                self._remove_overwritten_run()  # It is still there if a hook has stopped this one before any step.
            if self.cfg.train.export.enabled:
                self.export(self.folder.output)
            self.engine.dither.remove(DTYPES[self.exporter.settings.dtype])
            self.invoke_hook("after_run")
            return distributed.run_on_main(self.log.final_metrics)

    def report(self) -> None:
        """Print what will be trained on and what looks wrong with it, and refuse what cannot be trained."""
        if self._announcement:
            say(self._announcement)
        self.data.report()
        describe_epoch(self.global_batches, len(self.data.train.examples))
        self.evaluator.check_sets()
        self.folder.protect_models(self.cfg)
        self.objective.check_training_data()
        warn_before_training(self.objective)

    def find_checkpoint(self, overwrite: bool = False) -> Checkpoint | None:
        """Return the checkpoint that `train` would go on from, if any, and settle the run's length."""
        self._create_own_optimizers()
        checkpoint = self.checkpointer.find_resumable(self.step, self.max_iters, overwrite)
        if self.global_batches.is_continued:
            self.max_iters = self.global_batches.last_step
            self.max_epochs = self.global_batches.locate(self.max_iters - 1)[0] + 1
        begun_with = checkpoint.state["config"] if checkpoint and not self.checkpointer.is_of_another_run else {}
        check_periods(self.cfg, bool(self.data.val), self.global_batches, begun_with)
        return checkpoint

    def _create_own_optimizers(self) -> None:
        """Call the subclass's `create_optimizer_and_scheduler` or `build_optimizer`, if it has either."""
        methods = type(self).create_optimizer_and_scheduler, type(self).build_optimizer
        if self._own_optimizers is None and any(map(is_users, methods)):
            self._own_optimizers = own = OwnOptimizers.of(self.create_optimizer_and_scheduler())
            self.engine.setup.given_optimizer = own.optimizer
            self.identity.add_optimizers(own.optimizer, own.scheduler or self._given.scheduler, self.model)

    @without_full_collections()
    def _start(self) -> None:
        """Do everything between the checks of the config and data and the first step."""
        checkpoint = self.find_checkpoint()
        own_checkpoint = None if self.checkpointer.is_of_another_run else checkpoint
        self._first_step = first_step = checkpoint.state["step"] if checkpoint else 0
        first_batches = list(self.global_batches.batches(0, min(4, self.max_iters)))
        self.engine.plan_run(first_batches, self.max_iters, checkpoint.state if checkpoint else {})
        require_disk(self, first_step)
        if self.runtime.device.type == "cpu":
            ALLOCATOR.keep_freed_memory()
        self.exporter.check_given_model()
        # The reference goes first. A separate one is then gone before the model loads, and the model itself is still
        # as it was at step 0.
        saved_in = checkpoint.path.parent.parent if checkpoint else None
        reference_line = self.reference_pass.score_run(
            self.global_batches, first_step, self.max_iters, self.evaluator, saved_in
        )
        self.engine.load()
        self.exporter.check_model()
        self.checkpointer.check_models(checkpoint, self.reference_pass.separate_model)
        self._prepare_optimizing()
        start_line = describe_run(self.engine)
        self._restore(checkpoint)
        self.engine.dither.ensure()  # Before any hook, which would otherwise take the dither for a part of an update.
        distributed.run_on_main(lambda: self.folder.begin(self.identity.state_dict(), own_checkpoint, self.data.sets))
        distributed.run_on_main(lambda: write_sample_prompts(self.folder, self.source, self.data))
        if self.cfg.train.checkpoint.enabled:
            self.reference_pass.keep_scores(self.folder.path, is_new=own_checkpoint is None)
        start_line["val_hashes"] = [data.fingerprint() for data in self.data.val.values()]
        self.log.write("start", **start_line, first_step=self.step + 1, max_iters=self.max_iters)
        if reference_line:
            self.log.write("reference", **reference_line)

    def _prepare_optimizing(self) -> None:
        engine = self.engine
        own = self._own_optimizers
        scheduler = (own and own.scheduler) or self._given.scheduler
        if scheduler is None and self._given.lr_lambda is not None:
            scheduler = LambdaLR(engine.strategy.optimizer, self._given.lr_lambda)
        engine.prepare_training(self.max_iters, self.iters_per_epoch, scheduler)
        if own and own.scheduler:
            period = self.iters_per_epoch if own.by_epoch else 1
            engine.schedule = Schedule(engine.optimizer, own.scheduler, self.max_iters, period, warmup=None)
        self.optimizer = engine.optimizer
        self.lr_scheduler = engine.schedule.scheduler

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        for hook in self.hooks:
            if hook.follows_scores:  # It may have been registered after the trainer was built.
                hook.after_init(self)
        self.safeguard.progress = Progress()
        if checkpoint:
            self.step = self.iter = checkpoint.state["step"]
            self.safeguard.progress = self.checkpointer.restore(checkpoint, self.hooks, self.max_iters)
            if self.safeguard.progress.is_stopped:
                self.max_iters = self.step

    def _move_to(self, step: int) -> None:
        self.iter = step
        self.epoch, self.inner_iter = self.global_batches.locate(step)

    def _train_epoch(self) -> None:
        self.epoch, self.inner_iter = self.global_batches.locate(self.step)
        if self.safeguard.progress.epochs_begun <= self.epoch:
            self.safeguard.progress.epochs_begun = self.epoch + 1
            self.invoke_hook("before_train_epoch")
        stop = min(self.max_iters, self.step + self.iters_per_epoch - self.inner_iter)
        batches = self.global_batches.batches(self.step, stop)
        for rows, next_rows in itertools.pairwise(itertools.chain(batches, [[]])):
            self._move_to(self.step)
            self.engine.begin_step(self.step)
            self.invoke_hook("before_train_iter")
            if self.step >= self.max_iters:
                break
            self._take_step(rows, next_rows)
            if self.step >= self.max_iters or not next_rows:
                return
        # A hook has stopped the run before a step.
        if self.step > self._first_step:
            self._move_to(self.step - 1)
            self._close_step()
        elif self.step == 0:
            self.invoke_hook("after_train_epoch")

    def _take_step(self, rows: list[Example], next_rows: list[Example]) -> None:
        self.safeguard.meet()
        started = time.perf_counter()
        self.engine.prefetch(next_rows)
        if lookahead := self.objective.lookahead:
            lookahead.next_rows = next_rows or next(self.global_batches.batches(self.step + 1, self.step + 2))
        self.train_outputs = self.train_step(self.engine.strategy, rows) or self.train_outputs
        self.train_outputs |= step_speed(self.engine, rows, started)
        self.step += 1
        if self.step == self._first_step + 1:
            self._remove_overwritten_run()
        self.safeguard.count_step()
        self.invoke_hook("after_train_iter")
        self._close_step()

    def _finish_saved_step(self) -> None:
        """Make the calls after the checkpoint's step that its run had not made yet, such as the last evaluation."""
        progress = self.safeguard.progress
        self._move_to(self.step - 1)
        self.engine.begin_step(self.iter)
        for name, value in progress.results.items():
            setattr(self, name, value)
        if progress.stage == "after_train_iter":
            self.invoke_hook("after_train_iter")
        self._close_step()

    def _close_step(self) -> None:
        """End the epoch and the run if the latest step has ended them, and save if that is due."""
        progress = self.safeguard.progress
        progress.stage = "closing"
        is_over = self.step >= self.max_iters or self.inner_iter + 1 == self.iters_per_epoch
        if is_over and progress.epochs_ended <= self.epoch:
            self.invoke_hook("after_train_epoch")
            progress.epochs_ended = self.epoch + 1
        if progress.is_stopped:  # That may have come after the turn of the hooks that log and evaluate the last step.
            late = [hook for hook in self.hooks if hook.acted_at not in (None, self.step)]
            self.safeguard.take_turns("last", late, partial(self._call_hook, "after_train_iter"))
        period = self.cfg.train.checkpoint.period
        self.safeguard.end_step(PeriodicHook(period.by_epoch, period.interval).is_due(self))

    def _remove_overwritten_run(self) -> None:
        distributed.run_on_main(self.folder.remove_overwritten_run)
        self._overwrite = False

    # What hooks and programs call

    def evaluate(self, checkpoint_path: str | os.PathLike[str] | Checkpoint | None = None) -> dict[str, float]:
        """Return the loss and the metrics of the present weights, or of a checkpoint's, which then stay loaded."""
        self.evaluator.require_sets()
        self.safeguard.meet()
        checkpoint = self.checkpointer.open(checkpoint_path)
        if checkpoint is not None:
            self.evaluator.require_held_out(checkpoint.state, checkpoint.path)
        row_count = sum(len(data.examples) for data in self.evaluator.sets.values())
        self.reference_pass.score(self.evaluator.batches(), row_count)
        self.engine.load()
        if checkpoint is not None:
            self.step = self.checkpointer.load_weights(checkpoint)
        self.engine.dither.repair()
        with self.evaluator.evaluating(self.invoke_hook):
            self.metric_values = self.evaluator.run(self.evaluation_step, self.invoke_hook, self.step)
        return self.metric_values

    def evaluate_baseline(self) -> dict[str, float]:
        """Evaluate for the summary only: no hook is called, and `metric_values` stays as it is."""
        hooks = self.hooks
        metric_values = self.metric_values
        self.hooks = []
        try:
            self.baseline_values = self.evaluate()
            return self.baseline_values
        finally:
            self.hooks = hooks
            self.metric_values = metric_values

    def save_checkpoint(self) -> Path:
        """Save the present step, and return the checkpoint's folder."""
        return self.safeguard.save()

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the present model to `folder`, in place of an earlier export there."""
        self.safeguard.meet()
        self.exporter.export(Path(folder).expanduser(), self.step)

    def stop(self) -> None:
        """End the run with the step just taken. It is saved and exported like any last step."""
        self.safeguard.progress.is_stopped |= self.step < self.max_iters
        self.max_iters = self.step

    def register_hook(self, hook: Hook) -> None:
        """Add a hook. It runs after those of its priority that are there already."""
        refuse_uncalled(type(hook), OF_HOOKS)
        self.hooks.append(hook)
        self.hooks.sort(key=lambda one: priority_value(one.PRIORITY))

    def invoke_hook(self, stage: str) -> None:
        """Call the method `stage`, such as `after_train_iter`, of every hook."""
        if self.safeguard.progress.stage and stage in ("after_train_iter", "after_train_epoch"):
            self.safeguard.take_turns(stage, self.hooks, partial(self._call_hook, stage))
        else:
            for hook in list(self.hooks):
                self._call_hook(stage, hook)

    def _call_hook(self, stage: str, hook: Hook) -> None:
        general_stage = stage.replace("_train_", "_").replace("_val_", "_")
        self.safeguard.before_code_of(getattr(hook, stage), getattr(hook, general_stage, None))
        getattr(hook, stage)(self)

    @property
    def model(self) -> Model:
        """The transformers or peft model. Reading this loads the weights, and neither wraps nor shards them."""
        return self.engine.setup.model

    @model.setter
    def model(self, model: Model) -> None:
        self.engine.setup.model = model

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the run's files."""
        return distributed.is_main()
