"""A trainer's parts: its config, data and hooks. `evaluation.py`, `step.py` and `loop.py` drive them."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from framework.core.config import Config, modelscope_keys
from framework.core.config.checker import Checker
from framework.core.errors import ConfigError, TrainingError
from framework.core.runtime import distributed
from framework.core.runtime.device import pick_runtime, upload
from framework.data import Batch, Encoder, Example, RowEncoder, Rows, Sampler
from framework.engine.budget import MemoryBudget
from framework.engine.reference import Reference
from framework.hooks import (
    HOOKS,
    BestModelHook,
    CheckpointHook,
    EvaluationHook,
    Hook,
    LogHook,
    ProgressHook,
    SummaryHook,
    TensorboardHook,
)
from framework.hooks.base import priority_value
from framework.losses import AnswerScores, LikelihoodLoss, Loss, Totals, build_loss
from framework.models import Fingerprint, Generator, PackedModel, build_scorer, model_source
from framework.models.loading.size import ModelSize
from framework.objectives.base import Objective
from framework.parallel import Strategy
from framework.trainers.arguments import ConfigSource, read_config
from framework.trainers.assembly import ModelAssembly
from framework.trainers.inputs import RunInputs
from framework.trainers.resolve import resolve_config
from framework.trainers.work_folder import WorkFolder


class BaseTrainer(ModelAssembly):
    """Building a trainer checks its config and data, and writes only to the cache. Weights load when needed."""

    objective: ClassVar[Objective] = Objective(
        rows="sft",
        loss_family=LikelihoodLoss,
        dropout=True,
        loss="cross-entropy",
        metrics=("ppl",),
        lr=2e-5,
        lora_lr=2e-4,
    )

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | None = None,
        cfg_file: ConfigSource = None,
        cfg_modify_fn: Callable[[Config], Config | None] | None = None,
        cfg_options: Mapping[str, Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        work_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        tokenizer: Any = None,
        callbacks: Hook | Sequence[Hook] | None = None,
        **settings: Any,
    ) -> None:
        distributed.join()
        settings |= {"model": model, "work_dir": work_dir, "seed": seed}
        cfg = read_config(cfg_file, cfg_modify_fn, cfg_options, settings)
        loaded = model if isinstance(model, nn.Module) else None
        if optimizers[1] is not None and cfg.safe_get("train.lr_scheduler") is None:
            cfg.merge_from_dict({"train.lr_scheduler": {}})  # Without the default schedule's warm-up.
        passed = [split for split, rows in (("train", train_dataset), ("val", eval_dataset)) if rows is not None]
        modelscope_keys.translate(cfg := self.rebuild_config(cfg))
        self.cfg = cfg = resolve_config(cfg, self.objective, loaded, passed)

        self.runtime = pick_runtime(cfg.device, cfg.train.precision)
        self.source = model_source(cfg.model, model=loaded)
        self.source.mapped = self.shards or self.frozen_in_half_precision
        self.loss: Loss = self.build_loss()
        rows = train_dataset, eval_dataset
        self.data = RunInputs(cfg, self.objective.rows, self.source, tokenizer, *rows, self.build_encoder)
        self.tokenizer = self.data.tokenizer
        self.data.prepare(self.prepare_rows)
        self.optimizers = optimizers
        self.folder = WorkFolder(Path(cfg.train.work_dir).expanduser())
        self.work_dir, self.log = str(self.folder.path), self.folder.log

        loader = cfg.train.dataloader
        self.sampler = Sampler(
            self.data.train.examples,
            loader.global_batch_size,
            loader.shuffle,
            cfg.train.seed,
            cfg.train.train_iters_per_epoch,
            self.epoch_rows,
            self.data.train.examples.column("weight"),
        )
        self.iters_per_epoch = self.sampler.steps_per_epoch
        by_epochs = cfg.train.max_epochs and cfg.train.max_epochs * self.iters_per_epoch
        self.max_iters: int = min(limit for limit in (by_epochs, cfg.train.max_iters) if limit is not None)
        self.max_epochs = math.ceil(self.max_iters / max(1, self.iters_per_epoch))
        self.step = self.iter = self.inner_iter = self.epoch = 0

        self.reference = self._build_reference() if self.loss.uses_reference else None
        self.hooks: list[Hook] = []
        self._register_configured_hooks()
        for hook in [callbacks] if isinstance(callbacks, Hook) else callbacks or []:
            self.register_hook(hook)
        self.invoke_hook("after_init")

    def rebuild_config(self, cfg: Config) -> Config:
        """Override to change the config before it is checked."""
        return cfg

    def build_loss(self) -> Loss:
        return build_loss(self.cfg.train.loss)

    def build_encoder(self, tokenizer: Any) -> RowEncoder:
        return Encoder(tokenizer, self.cfg.to_dict()["preprocessor"]["chat_template_kwargs"])

    def pack(self, model: Any) -> PackedModel:
        """Wrap `model` in the module whose forward pass takes a micro-batch."""
        scorer = build_scorer(model, self.runtime, self.longest)
        if self.cfg.evaluation.generation is not None:
            Generator(scorer, [], None).takes_left_padding()  # Tried now, while the model is whole and in fp32.
        return scorer

    @property
    def default_max_tokens(self) -> int:
        return self.runtime.default_max_tokens

    def prepare_rows(self, examples: Rows) -> Sequence[Example]:
        """What the objective makes of a data set's tokenized rows."""
        return examples

    def epoch_rows(self, epoch: int) -> Sequence[Example]:
        return self.data.train.examples

    def units(self, examples: Sequence[Example]) -> Sequence[Example]:
        """The parts of rows that micro-batches are made of. Only a loss that couples rows may have them split."""
        return examples

    def reference_row(self, example: Example) -> Example:
        """`example` with every answer that the reference must score for it."""
        return example

    def totals(self, examples: Sequence[Example]) -> Totals:
        """What the loss must know of a global batch before it sees any part of it."""
        return Totals(len(examples), tuple(map(sum, zip(*Batch(examples).label_counts, strict=True))))

    def scores(self, token_logps: Tensor, batch: Batch) -> Any:
        """What the loss is given, from the model's outputs for `batch`."""
        reference = upload(self.reference.lookup(batch), token_logps.device) if self.reference else None
        classes = [desirable for example in batch.examples for desirable in example.desirable]
        return AnswerScores(token_logps, batch.label_counts, reference, classes or None)

    @torch.no_grad()
    def outputs(self, examples: Sequence[Example], max_tokens: int) -> Tensor:
        """The model's outputs, in the order of `examples` and without gradients: log-probabilities, or vectors."""
        units = list(self.units(examples))
        return self.strategy.collect(units, self.strategy.cut(units, max_tokens))

    def fill_reference(
        self, batches: Iterable[list[Example]], visits: int = 0, name: str = ""
    ) -> dict[str, Any] | None:
        if self.reference is None:
            return None
        return self.reference.fill((list(map(self.reference_row, batch)) for batch in batches), visits, name)

    @cached_property
    def budget(self) -> MemoryBudget:
        is_placed = ("model" in vars(self) or self.source.trust_remote_code) and not self.source.mapped
        resident = sum(parameter.nbytes for parameter in self.model.parameters()) if is_placed else 0
        largest = max(data.examples.largest(self.objective.unit_size) for data in self.data.sets)
        # A model's own code need not run without weights.
        size = ModelSize.of(self.model if self.source.trust_remote_code else self.source.meta_model, self.source.lora)
        return MemoryBudget(
            self.cfg, self.runtime, size, self.frozen_in_half_precision, resident, largest, self.default_max_tokens
        )

    @property
    def max_tokens(self) -> int:
        return self.budget.plan.max_tokens

    @max_tokens.setter
    def max_tokens(self, count: int) -> None:
        self.budget.plan = replace(self.budget.plan, max_tokens=count)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes a run's files."""
        return distributed.is_main()

    @property
    def longest(self) -> int:
        """No sequence that the model is given is longer."""
        return self.data.longest

    def register_hook(self, hook: Hook) -> None:
        self.hooks.append(hook)
        self.hooks.sort(key=lambda hook: priority_value(hook.PRIORITY))

    def invoke_hook(self, stage: str) -> None:
        # Saving comes last even among hooks of the lowest priority.
        for hook in sorted(self.hooks, key=lambda hook: isinstance(hook, CheckpointHook)):
            getattr(hook, stage)(self)

    def _register_configured_hooks(self) -> None:
        train = self.cfg.train
        self.register_hook(LogHook(by_epoch=False, interval=train.logging.interval))
        self.register_hook(ProgressHook())
        self.register_hook(SummaryHook())
        if train.logging.tensorboard:
            self.register_hook(TensorboardHook())
        self.register_hook(CheckpointHook(train.checkpoint.period.by_epoch, train.checkpoint.period.interval))
        if self.data.val:
            self.register_hook(EvaluationHook(**self.cfg.evaluation.period, at_start=self.cfg.evaluation.at_start))
        if train.checkpoint.best is not None:
            self.register_hook(BestModelHook(**train.checkpoint.best))
        checker = Checker()
        for index, section in enumerate(train.to_dict()["hooks"]):
            priority = section.pop("priority")
            with checker.at(f"train.hooks[{index}]"):
                hook = HOOKS.build_from_cfg(section)
                hook.PRIORITY = hook.PRIORITY if priority is None else priority
                self.register_hook(hook)
        checker.finish()

    def _build_reference(self) -> Reference:
        def own_start() -> tuple[Strategy, Fingerprint]:
            if self.step:
                raise TrainingError("rows need reference scores, but the model has been trained. Build a new trainer.")
            return self.strategy, self.initial_model

        if self.cfg.ref_model is None:
            return Reference(own_start, lambda: self.max_tokens)
        source = model_source(self.cfg.ref_model, "ref_model")
        ours, theirs = self.tokenizer.get_vocab(), source.load_tokenizer().get_vocab()
        if odd := [token for token, number in ours.items() if theirs.get(token) != number]:
            raise ConfigError(
                f"ref_model.name_or_path: its tokenizer differs from the model's, as for the token {odd[0]!r}. "
                "Use a reference with the same vocabulary."
            )
        self.data.check_model(source)

        return Reference(partial(self.reference_strategy, source), lambda: self.max_tokens)
