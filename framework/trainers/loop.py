"""The one training loop."""

import gc
import itertools
import json
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from framework.checkpoint import Checkpoint
from framework.core.console import say
from framework.core.errors import ConfigError, Interrupted, TrainingError
from framework.core.runtime import distributed
from framework.core.runtime.host_memory import ALLOCATOR
from framework.data import Example
from framework.hooks import Hook
from framework.models.forward.activation_checkpointing import enable_activation_checkpointing
from framework.optim import build_schedule
from framework.trainers.description import describe
from framework.trainers.signals import StopRequests
from framework.trainers.step import SteppingTrainer


class EpochBasedTrainer(SteppingTrainer):
    """`step` counts the optimizer steps done. `iter`, `inner_iter` and `epoch` say, from 0, which one is under way."""

    _saved_step = 0
    cleanup: ExitStack
    """Closed when the run ends, however it ends."""

    def train(self) -> None:
        """Train to the end of the run, from the work folder's last checkpoint if it has one, and export."""
        self.report()
        with self.folder.claim():
            self._start()
            with ExitStack() as self.cleanup:
                self._pool = self.cleanup.enter_context(ThreadPoolExecutor(1, initializer=self.runtime.activate))
                self.invoke_hook("before_run")
                self._stop_requests = self.cleanup.enter_context(StopRequests())
                while self.step < self.max_iters:
                    self._train_epoch()
                    self._stop_if_asked()
            self.export(self.folder.output)
            self.invoke_hook("after_run")

    def report(self) -> None:
        """Say what will be trained on and what looks wrong with it, and refuse what cannot be trained."""
        self.data.report()
        if self.sampler.rows_per_epoch != len(self.data.train.examples):
            say(f"with its files' weights, an epoch has {self.sampler.rows_per_epoch:,} rows")
        self.report_evaluation()
        outputs = self.folder.output.resolve(), self.folder.output_best.resolve()
        for key in ("model", "ref_model"):
            source = self.cfg[key] and Path(self.cfg[key].name_or_path).expanduser().resolve()
            if source and any(map(source.is_relative_to, outputs)):
                raise ConfigError(f"train.work_dir: this run's export would overwrite its {key}. Use another folder.")

    def stop(self) -> None:
        """End the run with the step just taken. It is saved and exported as any last step is."""
        self.max_iters = self.step

    def _train_epoch(self) -> None:
        self.epoch, self.inner_iter = divmod(self.step, self.iters_per_epoch)
        if self.inner_iter == 0:  # Or it ran before the checkpoint that this run resumes from.
            self.invoke_hook("before_train_epoch")
        batches = self.sampler.batches(self.step, min(self.max_iters, (self.epoch + 1) * self.iters_per_epoch))
        for batch, following in itertools.pairwise(itertools.chain(batches, [[]])):
            self.iter, self.inner_iter = self.step, self.step % self.iters_per_epoch
            self.seed_step()
            self.schedule.move_to(self.step)
            self.strategy.train(self.objective.dropout)
            self.invoke_hook("before_train_iter")
            started = time.perf_counter()
            self.prepare_ahead(following, self._pool)
            self.train_outputs = self.train_step(self.strategy, batch) or self.train_outputs
            self.runtime.synchronize()
            self.train_outputs |= self._pace(self.units(batch), time.perf_counter() - started)
            self.step += 1
            self.invoke_hook("after_train_iter")
            if self.step >= self.max_iters:
                break
            if following:  # At an epoch's end, its hooks run first.
                self._stop_if_asked()
        self.invoke_hook("after_train_epoch")

    def _stop_if_asked(self) -> None:
        if number := self._stop_requests.pending():
            if self._saved_step != self.step:
                self.save_checkpoint()
            raise Interrupted(number)

    def _start(self) -> None:
        """Everything between the checks of config and data and the first step."""
        checkpoint = self.folder.checkpoints.latest()
        first_step = checkpoint.state["step"] if checkpoint else 0
        if first_step < self.step:
            raise TrainingError("this trainer's weights are ahead of its last checkpoint. Build a new one to resume.")
        self._contents = {"dataset.train": self.data.train.fingerprint()}
        if len(set(distributed.gather(self._contents["dataset.train"]))) > 1:
            raise ConfigError("dataset.train: the ranks have read different rows. Give every machine the same files.")
        if checkpoint:
            self.folder.check_recipe(checkpoint, self.cfg, self._contents)
        if first_step > self.max_iters:
            raise ConfigError(
                f"train.max_iters, train.max_epochs: they end the run at step {self.max_iters}, but '{self.work_dir}' "
                f"is at step {first_step}. Raise them, or set another train.work_dir."
            )

        self.budget.load_state_dict(checkpoint.state.get("budget", {}) if checkpoint else {})
        if type(self).build_model is EpochBasedTrainer.build_model and self.source.loaded is None:
            self.budget.require_room()  # What a model of the caller's own trains is not known beforehand.
        if self.runtime.device.type == "cpu":
            ALLOCATOR.keep_freed_memory()
        # The reference goes first: a separate one is gone before the model loads, and the model itself is still
        # what it was at step 0.
        batches = itertools.chain(self.sampler.batches(first_step, self.max_iters), self.val_batches())
        visits = (self.max_iters - first_step) * self.sampler.batch_size
        reference_pass = self.fill_reference(
            batches, visits + sum(len(d.examples) for d in self.data.val.values()), self._rows_name(first_step)
        )
        if self.reference and self.cfg.ref_model:
            self._contents["ref_model.name_or_path"] = self.reference.identity.weights
            gc.collect()
        self._contents["model.name_or_path"] = self.initial_model.weights
        if checkpoint:
            self.folder.check_recipe(checkpoint, self.cfg, self._contents)

        self.optimizer = self.strategy.optimizer
        if self.budget.plan.recompute:
            enable_activation_checkpointing(self.model)
        plan = describe(self)
        self.schedule = build_schedule(
            self.cfg.train.lr_scheduler, self.optimizer, self.max_iters, self.iters_per_epoch, self.optimizers[1]
        )
        self.lr_scheduler = self.schedule.scheduler
        self.scaler = torch.amp.GradScaler(self.runtime.device.type, enabled=self.runtime.precision == "fp16")
        if checkpoint:
            self._restore(checkpoint)
        distributed.run_on_main(lambda: self.folder.begin(self.cfg, checkpoint, self.data.sets))
        distributed.run_on_main(self._write_prompts)
        self.log.write("start", **plan, first_step=self.step + 1, max_iters=self.max_iters)
        if reference_pass:
            self.log.write("reference", **reference_pass)

    def _rows_name(self, first_step: int) -> str:
        """Stands for all that the run will look up in the reference table."""
        sets = [data.fingerprint() for data in self.data.sets]
        recipe = self.cfg.to_dict()["train"]
        order = [recipe[key] for key in ("type", "seed", "loss", "dataloader", "train_iters_per_epoch")]
        is_ours = type(self).__module__.startswith("framework.")  # A subclass may make other rows of them.
        return json.dumps([sets, order, self.data.longest_allowed, first_step, self.max_iters]) if is_ours else ""

    def _pace(self, units: Sequence[Example], seconds: float) -> dict[str, float]:
        metrics = {
            "step_seconds": seconds,
            "tokens_per_second": sum(unit.tokens for unit in units) / seconds,
            "peak_memory_mib": self.runtime.peak_memory() / 2**20,
        }
        if peak := self.runtime.peak_flops:
            operations = self.budget.footprint.size.operations(units, self.scorer.causal)
            metrics["mfu"] = operations / (seconds * peak * distributed.world_size())
        return metrics

    def save_checkpoint(self) -> Path:
        state = {
            "config": self.cfg.to_dict(),
            "contents": self._contents,
            "log_size": self.log.sync(),
            "loss_scale": self.scaler.state_dict(),
            "budget": self.budget.state_dict(),
            "origin": asdict(self._origin()),
            "hooks": {name: kept for name, hook in self._named_hooks().items() if (kept := hook.state_dict())},
        }
        self._saved_step = self.step
        write_tensors = partial(self.strategy.save_tensors, model=self.model, optimizer=self.optimizer)
        return self.folder.checkpoints.save(
            self.step, state, write_tensors, self.cfg.train.checkpoint.period.max_checkpoint_num
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.step = self.iter = checkpoint.state["step"]
        self.strategy.load_tensors(checkpoint.path, self.model, self.optimizer)
        if checkpoint.state["loss_scale"]:
            self.scaler.load_state_dict(checkpoint.state["loss_scale"])
        for name, hook in self._named_hooks().items():
            if name in checkpoint.state["hooks"]:
                hook.load_state_dict(checkpoint.state["hooks"][name])
        if self.step < self.max_iters:
            say(f"resuming from {checkpoint.path}")
        else:
            say(f"this run finished at step {self.step}. To train further, raise train.max_epochs or train.max_iters.")

    def _named_hooks(self) -> dict[str, Hook]:
        counts: Counter[str] = Counter()
        named = {}
        for hook in self.hooks:
            counts[name := type(hook).__name__] += 1
            named[f"{name}.{counts[name]}"] = hook
        return named
