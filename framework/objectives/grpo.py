"""Online RL: the model answers each prompt several times, and learns from which answers got the higher reward."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from framework.config import Checker, Rollout, RunConfig, VllmEngine
from framework.core import ConfigError, Model, warn
from framework.core.runtime.device import Runtime, upload
from framework.data import Batch, Example, RunData
from framework.engine import Engine, Request, Sample, Sampling, Step, Workload
from framework.generation.decoders import require_decoder
from framework.hooks import Display, Hook
from framework.losses import PolicyLoss, PolicyScores
from framework.models import ModelSource, PackedModel
from framework.objectives.base import Defaults, Objective
from framework.objectives.policy_step import PolicyTargets, policy_step
from framework.objectives.prompt_reader import PromptReader
from framework.rl.episodes import EVALUATION_STEP, Episode, EpisodeRunner
from framework.rl.hooks import RolloutLogHook
from framework.rl.records import as_completion, episode_values, rollout_lines, step_metrics
from framework.rl.rewards import Reward, RewardScorer, Scores, check_rewards
from framework.rl.served_model import ServedModel
from framework.rl.tools import Toolbox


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
    latest_rollouts: Sequence[dict[str, Any]] = ()
    """The lines of the latest step's file of rollouts."""

    def __init__(self, cfg: RunConfig, source: ModelSource, runtime: Runtime, tokenized: RunData) -> None:
        super().__init__(cfg, source, runtime, tokenized)
        self.settings = settings = cfg.train.rollout or Rollout()
        self.scorer = RewardScorer(cfg.train.rewards or (), settings.timeout)
        toolbox = Toolbox(settings.tools, settings.timeout)
        self.runner = EpisodeRunner(settings, tokenized.encoder, toolbox, source.positions)
        self.server = None if settings.engine == "local" else ServedModel(settings.engine, tokenized.tokenizer)

    @classmethod
    def check_config(cls, checker: Checker, cfg: dict[str, Any]) -> None:
        train = cfg["train"]
        train["rewards"] = check_rewards(checker, train["rewards"])
        rollout = train["rollout"] = train["rollout"] or checker.section(Rollout, {}, "train.rollout")
        if rollout["engine"] != "local":
            rollout["engine"] = checker.section(VllmEngine, rollout["engine"], "train.rollout.engine")
        with checker.at("train.rollout.tools"):
            Toolbox(rollout["tools"], rollout["timeout"])
        if cfg["evaluation"]["generation"] is not None:
            checker.add("evaluation.generation", "validation samples as train.rollout says. Remove this section.")

    def hooks(self) -> list[Hook]:
        return [RolloutLogHook(lambda: self.latest_rollouts)]

    def users_components(self) -> list[object]:
        return [*self.scorer.functions.values(), *self.runner.toolbox.functions.values()]

    def check_training_data(self) -> None:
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
        longest = self.data.longest + self.settings.max_new_tokens
        return min(longest, self.source.positions or longest)

    def workload(self) -> Workload:
        workload = super().workload()
        rewards = [function for function in self.scorer.functions.values() if isinstance(function, Reward)]
        servers = [self.server] if self.server else []
        return replace(
            workload,
            # A template may write an earlier turn otherwise than it was drawn, and the tree then holds both.
            largest_unit=workload.longest_sequence + (self.settings.max_new_tokens if self.settings.tools else 0),
            # A CPU is as fast on a few completions as on many, and a long prompt may exceed this size anyway.
            ideal_tokens=self.runtime.short_rows_max_tokens,
            companions=(*workload.companions, *servers, *rewards),
        )

    # A step

    def prepare_step(self, rows: Sequence[Example], engine: Engine) -> Step:
        if self.server is not None:
            self.server.update(engine)
        started = time.perf_counter()
        count = self.settings.num_generations
        episodes = self._sample(rows, count, engine.step, engine, self.server)
        seconds = time.perf_counter() - started
        scores = self._score(episodes, engine)
        rewards = scores.total.reshape(-1, count)
        step, advantages = policy_step(episodes, rewards, self.criterion, self.live_reference, engine, self.settings)
        self.latest_rollouts = rollout_lines(episodes, scores, advantages)
        metrics = step_metrics(episodes, scores, count, bool(self.settings.tools)) | {"rollout_seconds": seconds}
        return replace(step, metrics={**metrics, **step.metrics})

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

    def _sample(
        self, rows: Sequence[Example], count: int, step: int, engine: Engine, server: ServedModel | None = None
    ) -> list[Episode]:
        stop_tokens = engine.generator.stop_tokens
        sampling = Sampling(self.settings.temperature, self.settings.top_p, self.settings.top_k)

        def sample(requests: Sequence[Request]) -> list[Sample]:
            return server.sample(requests, sampling, stop_tokens) if server else engine.sample(requests, sampling)

        return self.runner(rows, count, (self.cfg.train.seed, step), sample, stop_tokens)

    def _score(self, episodes: Sequence[Episode], engine: Engine) -> Scores:
        from transformers import TrainerState

        epoch = engine.step / (engine.steps_per_epoch or 1)
        state = TrainerState(epoch=epoch, global_step=engine.step, max_steps=engine.total_steps)
        return self.scorer(list(map(as_completion, episodes)), state)

    # Evaluation

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `rewards`, which has a value for each completion by name, and each row's first completion."""
        count = self.settings.num_generations_eval
        episodes = self._sample(batch.examples, count, EVALUATION_STEP, engine)
        return {
            "rewards": episode_values(episodes, self._score(episodes, engine), bool(self.settings.tools)),
            "preds": [episode.messages[-1]["content"] for episode in episodes[::count]],
            "tgts": [row.extras["columns"].get("solution") for row in batch.examples],
        }
