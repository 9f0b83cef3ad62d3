"""Online RL: the model answers each prompt several times, and learns from which answers got the higher reward."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from framework.core.config.checker import Checker
from framework.core.config.rollout import Rollout, VllmEngine
from framework.core.console import warn
from framework.core.errors import ConfigError
from framework.core.runtime import distributed
from framework.core.runtime.device import upload
from framework.data import Batch, Example, PromptEncoder, PromptParser, RowParser, TokenizedSet
from framework.engine import Engine, Step
from framework.engine.live_reference import frozen_bytes, frozen_source
from framework.engine.model_setup import ModelSetup
from framework.hooks import Hook
from framework.losses import PolicyLoss, PolicyScores
from framework.models import PackedModel, model_source
from framework.models.forward.decoding import require_decoder
from framework.models.forward.drawing import Sampling
from framework.models.forward.sampling import Request, Sample
from framework.objectives.base import Defaults, Objective
from framework.objectives.policy_step import policy_step
from framework.rewards import Reward, RewardScorer, Scores, check_rewards, required_columns
from framework.rollouts import EVALUATION_STEP, Episode, EpisodeRunner, Toolbox
from framework.rollouts.hooks import HandOverHook, RolloutLogHook
from framework.rollouts.records import as_completion, episode_values, rollout_lines, step_metrics
from framework.rollouts.vllm import VllmClient


class GrpoObjective(Objective):
    """Its rows are prompts. `prepare_step` samples and scores their completions, and those are the step's rows."""

    layouts = "prompt"
    loss_family = PolicyLoss
    defaults = Defaults(loss="dapo", lr=1e-6, lora_lr=1e-5, metrics=("reward",))
    uses_dropout = False  # The distribution that is trained must be the one that was sampled.
    samples_rows = True
    own_keys = "train.rewards", "train.rollout"
    metric_input = "rewards"
    progress_metrics = "reward", "completion_length"
    criterion: PolicyLoss
    latest_rollouts: Sequence[dict[str, Any]] = ()
    """The lines of the latest step's file of rollouts."""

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

    @cached_property
    def settings(self) -> Rollout:
        return Rollout(**self.cfg.to_dict()["train"]["rollout"])

    @cached_property
    def scorer(self) -> RewardScorer:
        return RewardScorer(self.cfg.to_dict()["train"]["rewards"], self.settings.timeout)

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.settings.tools, self.settings.timeout)

    @cached_property
    def server(self) -> VllmClient | None:
        return VllmClient(VllmEngine(**self.settings.engine)) if isinstance(self.settings.engine, dict) else None

    def hooks(self) -> list[Hook]:
        return [RolloutLogHook(lambda: self.latest_rollouts), *([HandOverHook(self.server)] if self.server else [])]

    def users_components(self) -> list[Any]:
        return [*self.scorer.functions.values(), *self.toolbox.functions.values()]

    # Data

    @classmethod
    def field_names(cls, cfg: Mapping[str, Any]) -> set[str]:
        return super().field_names(cfg).union(required_columns(cfg["train"]["rewards"]))

    def build_parser(self) -> RowParser:
        columns: Any = self.cfg.dataset.columns
        needed = required_columns(self.cfg.to_dict()["train"]["rewards"])
        return PromptParser(self.layouts, columns, (*self.extra_fields, *needed))

    def build_encoder(self, tokenizer: Any) -> PromptEncoder:
        options = self.cfg.to_dict()["preprocessor"]["chat_template_kwargs"]
        encoder = PromptEncoder(tokenizer, options, self.toolbox.descriptions)
        self.runner = EpisodeRunner(self.settings, encoder, self.toolbox, self.source.positions)
        return encoder

    def check_training_data(self) -> None:
        positions, longest = self.source.positions, self.data.longest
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

    def pack(self, model: Any) -> PackedModel:
        packed = super().pack(model)
        require_decoder(packed)
        vars(packed.head)["temperature"] = self.settings.temperature
        return packed

    def longest_sequence(self) -> int:
        longest = self.data.longest + self.settings.max_new_tokens
        return min(longest, self.source.positions or longest)

    def largest_unit(self) -> int:
        # A template may write an earlier turn otherwise than it was drawn, and the tree then holds both.
        return self.longest_sequence() + (self.settings.max_new_tokens if self.settings.tools else 0)

    def default_max_tokens(self) -> int:
        """A CPU is as fast on a few completions as on many, and a long prompt may exceed this size anyway."""
        return self.runtime.short_rows_max_tokens

    def reserved_bytes(self, setup: ModelSetup) -> int:
        reserved = sum(one.resident_bytes() for one in self.scorer.functions.values() if isinstance(one, Reward))
        separate = self.cfg.ref_model and model_source(self.cfg.ref_model, "ref_model")
        source = frozen_source(setup, separate) if self.criterion.uses_reference else None
        return reserved + (frozen_bytes(source, setup) if source else 0)

    def load_other_models(self, engine: Engine) -> None:
        if self.server is not None:
            distributed.run_on_main(self.server.check)
        for function in self.scorer.functions.values():
            if isinstance(function, Reward):
                function.load(self.runtime)

    # A step

    def prepare_step(self, rows: Sequence[Example], engine: Engine) -> Step:
        started, count = time.perf_counter(), self.settings.num_generations
        episodes = self._sample(rows, count, engine.step, engine, self.server)
        seconds = time.perf_counter() - started
        scores = self._score(episodes, engine)
        engine_settings = self.server.settings if self.server else None
        step, advantages = policy_step(
            episodes, scores.total.reshape(-1, count), self, engine, self.settings.max_new_tokens, engine_settings
        )
        self.latest_rollouts = rollout_lines(episodes, scores, advantages)
        metrics = step_metrics(episodes, scores, count, bool(self.settings.tools)) | {"rollout_seconds": seconds}
        return replace(step, metrics={**metrics, **step.metrics})

    def scores(self, values: Tensor, batch: Batch) -> PolicyScores:
        def joined(name: str) -> Tensor | None:
            if name not in batch.examples[0].extras:
                return None
            parts = [np.atleast_1d(example.extras[name]) for example in batch.examples]
            return upload(np.concatenate(parts).astype(np.float32), values.device)

        advantages, old = joined("advantage"), joined("old")
        assert advantages is not None
        return PolicyScores(
            values,
            batch.label_counts,
            joined("reference"),
            advantages=advantages,
            old_token_logps=values.detach() if old is None else old,
            corrections=joined("corrections"),
        )

    def _sample(
        self, rows: Sequence[Example], count: int, step: int, engine: Engine, server: VllmClient | None = None
    ) -> list[Episode]:
        settings, stop_tokens = self.settings, engine.generator.stop_tokens
        sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)

        def sample(requests: Sequence[Request]) -> list[Sample]:
            if server is None:
                return engine.sample(requests, sampling)
            return distributed.run_on_main(partial(server.sample, requests, sampling, stop_tokens))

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

    def has_loss(self, data: TokenizedSet) -> bool:
        return False
