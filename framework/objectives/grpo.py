"""Online RL: the model answers each prompt several times, and learns from which answers got the higher reward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from framework.config import Checker, InProcessVllm, Rollout, RunConfig, VllmEngine
from framework.core import ConfigError, Model, warn
from framework.core.runtime.device import Runtime, upload
from framework.data import Batch, Example, RunData
from framework.engine import Engine, Step, Workload
from framework.generation.decoders import require_decoder
from framework.hooks import Display, Hook
from framework.losses import PolicyLoss, PolicyScores
from framework.models import ModelSource, PackedModel
from framework.objectives.base import Defaults, Objective
from framework.objectives.pending_steps import PendingSteps, SampledStep
from framework.objectives.policy_step import PolicyTargets, policy_step
from framework.objectives.prompt_reader import PromptReader
from framework.rl.episodes import EVALUATION_STEP
from framework.rl.hooks import CleanUpHook, RolloutLogHook
from framework.rl.in_process.policy import InProcessModel, InProcessPolicy
from framework.rl.overlap import OverlappedRollouts
from framework.rl.records import episode_values, rollout_lines, step_metrics
from framework.rl.rewards import Reward
from framework.rl.routing import RouteKeepingPolicy, routed_rows, routing_metrics
from framework.rl.served_model import ServedModel, ServedPolicy
from framework.rl.signal_hook import SignalHook
from framework.rl.source import LocalPolicy, Policy, Rollouts, RolloutSource, check_rollout


class GrpoObjective(Objective):
    """Its rows are prompts. `prepare_step` samples and scores their completions, and those are the step's rows."""

    layouts = "prompt"
    reader_class = PromptReader
    loss_family = PolicyLoss
    defaults = Defaults(loss="dapo", lr=1e-6, lora_lr=1e-5, metrics=("reward",))
    uses_dropout = False  # The distribution that is trained must be the one that was sampled.
    samples_rows = True
    optional_keys = "train.rewards", "train.rollout"
    metric_input = "rewards"
    display = Display(progress_metrics=("reward", "completion_length"))
    criterion: PolicyLoss
    lookahead: PendingSteps | None
    latest_rollouts: Sequence[dict[str, Any]] = ()
    """The lines of the latest step's file of rollouts."""

    def __init__(self, cfg: RunConfig, source: ModelSource, runtime: Runtime, tokenized: RunData) -> None:
        super().__init__(cfg, source, runtime, tokenized)
        self.settings = settings = cfg.train.rollout or Rollout()
        self.rollout_source = RolloutSource(cfg, tokenized.encoder, source.positions)
        self.server: ServedModel | None = None
        self.in_process: InProcessModel | None = None
        if isinstance(settings.engine, VllmEngine):
            self.server = ServedModel(settings.engine, tokenized.tokenizer)
        elif isinstance(settings.engine, InProcessVllm):
            self.in_process = InProcessModel(settings.engine, tokenized.tokenizer, self._longest_request)
        self.lookahead = PendingSteps() if settings.lag else None

    @classmethod
    def check_config(cls, checker: Checker, cfg: dict[str, Any]) -> None:
        check_rollout(checker, cfg["train"])
        if cfg["evaluation"]["generation"] is not None:
            checker.add("evaluation.generation", "validation samples as train.rollout says. Remove this section.")

    def hooks(self) -> list[Hook]:
        hooks: list[Hook] = [SignalHook(lambda: self.latest_rollouts), RolloutLogHook(lambda: self.latest_rollouts)]
        if self.in_process is not None:
            hooks.append(CleanUpHook(self.in_process.stop))
        if self.server is not None:
            hooks.append(CleanUpHook(self.server.forget))
        return hooks

    def users_components(self) -> list[object]:
        return self.rollout_source.users_components()

    def check_training_data(self) -> None:
        for data in self.data.sets:
            self.rollout_source.check_rows(data.examples)
        positions = self.source.positions
        longest = self.data.longest
        if positions and longest >= positions:
            raise ConfigError(
                f"preprocessor.max_length: a prompt fills all {positions:,} positions of the model. Set it lower, to "
                "leave room for the completion."
            )
        if positions and longest + self.settings.max_new_tokens > positions:
            warn(
                f"train.rollout.max_new_tokens: after the longest prompt, the model has only {positions - longest:,} "
                "positions left, so its completions end there."
            )

    # The model

    def pack(self, model: Model) -> PackedModel:
        packed = self._pack_with_temperature(model, self.settings.temperature)
        require_decoder(packed)
        return packed

    def longest_sequence(self) -> int:
        from_reset = self.settings.max_reset_tokens if self.settings.environment else 0
        longest = self.data.longest + from_reset + self.settings.max_new_tokens
        return min(longest, self.source.positions or longest)

    def _largest_episode(self) -> int:
        """A template may write an earlier turn otherwise than it was drawn, and the tree then holds both."""
        has_turns = self.settings.tools or self.settings.environment
        return self.longest_sequence() + (self.settings.max_new_tokens if has_turns else 0)

    def _longest_request(self) -> int:
        largest = self._largest_episode()
        return min(largest, self.source.positions or largest)

    def workload(self) -> Workload:
        workload = super().workload()
        rewards = [one for one in self.rollout_source.scorer.functions.values() if isinstance(one, Reward)]
        samplers = [one for one in (self.server, self.in_process) if one is not None]
        return replace(
            workload,
            largest_unit=self._largest_episode(),
            # A CPU is as fast on a few completions as on many, and a long prompt may exceed this size anyway.
            ideal_tokens=self.runtime.short_rows_max_tokens,
            companions=(*workload.companions, *samplers, *rewards),
        )

    # A step

    def prepare_step(self, rows: Sequence[Example], engine: Engine) -> Step:
        if self.server is not None:
            self.server.update(engine)
        pending = self.lookahead
        sampled = pending.get(engine.step, rows) if pending else None
        sampled = sampled or self._sample(rows, engine.step, engine)
        self.latest_rollouts = sampled.lines
        step = replace(sampled.step, metrics={**sampled.step.metrics, **routing_metrics(sampled.routed, engine)})
        if pending is None or not pending.next_rows:
            return step
        return replace(step, side_work=self._sample_ahead(pending, engine))

    def _sample(self, rows: Sequence[Example], step: int, engine: Engine) -> SampledStep:
        """Return the step of this number, whose episodes the present weights sample."""
        policy = self._policy(rows, engine)
        count = self.settings.num_generations
        seed = self.cfg.train.seed, step
        return self._as_step(
            self.rollout_source.rollouts(rows, count, seed, policy, engine.trainer_state(step)), engine
        )

    def _sample_ahead(self, pending: PendingSteps, engine: Engine) -> OverlappedRollouts | None:
        """Sample the next step with the present weights, or return the work of having the server do so."""
        rows = pending.next_rows
        step = engine.step + 1
        if self.server is None:  # One device does both jobs, and sampling has more memory before the passes.
            pending.put(step, rows, self._sample(rows, step, engine))
            return None

        def receive(rollouts: Rollouts) -> None:
            pending.put(step, rows, self._as_step(rollouts, engine))

        policy = self._served(self.server, engine)
        seed = self.cfg.train.seed, step
        playing = self.rollout_source.playing(
            rows, self.settings.num_generations, seed, policy, engine.trainer_state(step)
        )
        return OverlappedRollouts(playing, policy, receive)

    def _policy(self, rows: Sequence[Example], engine: Engine) -> Policy:
        if self.server is not None:
            return self._served(self.server, engine)
        if self.in_process is not None:
            local = LocalPolicy(engine, self.settings)
            return InProcessPolicy(self.in_process, engine, local.sampling, local.stop_tokens)
        return RouteKeepingPolicy(engine, self.settings, rows)

    def _served(self, server: ServedModel, engine: Engine) -> ServedPolicy:
        local = LocalPolicy(engine, self.settings)
        return ServedPolicy(server.client, local.sampling, local.stop_tokens)

    def _as_step(self, rollouts: Rollouts, engine: Engine) -> SampledStep:
        """Return the step that trains on these episodes. The engine must still hold the weights that sampled them."""
        count = self.settings.num_generations
        episodes = rollouts.episodes
        scores = rollouts.scores
        rewards = scores.total.reshape(-1, count)
        step, advantages = policy_step(episodes, rewards, self.criterion, self.live_reference, engine, self.settings)
        metrics = step_metrics(episodes, scores, count, self.rollout_source.has_tools)
        metrics["rollout_seconds"] = rollouts.seconds
        lines = rollout_lines(episodes, scores, advantages)
        return SampledStep(replace(step, metrics={**metrics, **step.metrics}), lines, routed_rows(episodes))

    def scores(self, values: Tensor, batch: Batch) -> PolicyScores:
        targets = [example.targets_of(PolicyTargets) for example in batch.examples]

        def joined(parts: Sequence[np.ndarray | None]) -> Tensor | None:
            present = [part for part in parts if part is not None]
            return upload(np.concatenate(present).astype(np.float32), values.device) if present else None

        old = joined([one.old_logps for one in targets])
        return PolicyScores(
            values,
            batch.label_counts,
            joined([one.reference_logps for one in targets]),
            advantages=upload(np.array([one.advantage for one in targets], np.float32), values.device),
            old_token_logps=values.detach() if old is None else old,
            corrections=joined([one.corrections for one in targets]),
        )

    # Evaluation

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `rewards`, which has a value for each completion by name, and each row's first completion."""
        count = self.settings.num_generations_eval
        seed = self.cfg.train.seed, EVALUATION_STEP
        policy = LocalPolicy(engine, self.settings)
        rollouts = self.rollout_source.rollouts(batch.examples, count, seed, policy, engine.trainer_state(engine.step))
        return {
            "rewards": episode_values(rollouts.episodes, rollouts.scores, self.rollout_source.has_tools),
            "preds": [episode.answer for episode in rollouts.episodes[::count]],
            "tgts": [row.extras.get("final_answer", row.extras["columns"].get("solution")) for row in batch.examples],
        }
