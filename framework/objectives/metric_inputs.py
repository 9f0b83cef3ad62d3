"""Gives evaluation's metrics what they need beyond the model's scores: answers, rewards and the likeliest tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from framework.config import Rollout, RunConfig
from framework.config.sections import names_reward
from framework.core import DataError, bullets
from framework.core.user_code import is_users
from framework.data import Batch, Example, RunData, TokenizedSet
from framework.data.layouts.accounting import accounting
from framework.data.layouts.image_fields import IMAGE_FIELDS
from framework.data.solutions import FINAL_FIELDS, SOLUTION, find_solution
from framework.engine import Companion, Engine, ModelSetup
from framework.metrics import METRICS, Metric
from framework.metrics.reward import RewardOfAnswers
from framework.models.forward.heads.margins import margin_head
from framework.objectives.column_use import column_use
from framework.objectives.generated_answers import AnswerGenerator, GeneratedTurn
from framework.rl.rewards import REWARDS, Completion, Reward, RewardScorer, SolutionCheck, required_columns
from framework.rl.rewards.base import applies_to, build_reward

Section = Mapping[str, Any]


def is_reward(section: Section) -> bool:
    """Return whether an entry of `evaluation.metrics` names a reward function."""
    return names_reward(section, METRICS, REWARDS)


def build_metric(section: Section) -> Metric:
    """Build an entry of `evaluation.metrics`."""
    return RewardOfAnswers(section["name"]) if is_reward(section) else METRICS.build_from_cfg(section)


def metric_fields(cfg: RunConfig) -> tuple[str, ...] | None:
    """Return the columns that evaluation names, or None if it looks at no column or prompt of its rows."""
    rewards = list(filter(is_reward, cfg.evaluation.metrics))
    others = [METRICS.get(section["type"]) for section in cfg.evaluation.metrics if not is_reward(section)]
    if not (rewards or cfg.evaluation.group_by or any(map(is_users, others))):
        return None
    names = {*column_use(map(build_reward, rewards), {}).by_rewards, *required_columns(rewards)}
    if SOLUTION in names:
        names.update(FINAL_FIELDS)
    return tuple(sorted(names.union(cfg.evaluation.group_columns)))


@dataclass(frozen=True)
class _Judge(Companion):
    """Loads a reward that only evaluation uses. Unlike those of training, it is no part of the run's identity."""

    reward: Reward

    def resident_bytes(self, setup: ModelSetup) -> int:
        return self.reward.resident_bytes(setup)

    def load(self, setup: ModelSetup) -> None:
        self.reward.load(setup)


class MetricInputs:
    """Computes, once for each batch of a language model, all that the run's metrics ask for."""

    def __init__(self, cfg: RunConfig, data: RunData) -> None:
        self.cfg = cfg
        self.answers = AnswerGenerator(data)
        # A metric's weight means nothing, and one of 0 would only turn off the check of its rows.
        self._sections = [{**section, "weight": 1.0} for section in cfg.evaluation.metrics if is_reward(section)]
        self._scorer = RewardScorer(self._sections, Rollout.timeout)

    @property
    def companions(self) -> tuple[Companion, ...]:
        return tuple(_Judge(one) for one in self._scorer.functions.values() if isinstance(one, Reward))

    @cached_property
    def _needs(self) -> set[str]:
        classes = [METRICS.get(section["type"]) for section in self.cfg.evaluation.metrics]
        return {
            need for need in ("needs_turns", "needs_likeliest") if any(getattr(one, need, False) for one in classes)
        }

    def check(self, data: TokenizedSet) -> None:
        """Refuse a validation set on which a metric could not judge its rows."""
        if "needs_turns" in self._needs:
            self.answers.require_readable_calls()
        if not self._sections:
            return
        solutions = SolutionCheck(self._sections)
        required = required_columns(self._sections)
        problems = []
        for row in data.examples:
            columns = self._columns(row)
            if not row.has_gold_answer or not any(applies_to(one, columns) for one in self._sections):
                continue
            images = IMAGE_FIELDS if row.images else ()
            if missing := next((name for name in required if name not in (*columns, *images)), None):
                problems.append(f"{row.place}: it has no field '{missing}'. Add it, or map it in dataset.columns.")
            elif problem := solutions(columns):
                problems.append(f"{row.place}: {problem}")
        if problems:
            raise DataError(
                f"evaluation.metrics: a reward cannot judge these rows of {data.name}:\n{bullets(problems)}"
            )

    def outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return the entries that `Metric.add` describes, besides the log-probabilities."""
        outputs, last_turns = self.answers.outputs(batch, engine, "needs_turns" in self._needs)
        if self._sections and last_turns:
            rows = [row for row in batch.examples if row.has_gold_answer]
            completions = list(map(self._completion, rows, last_turns))
            outputs["rewards"] = self._scorer(completions, engine.trainer_state(engine.step)).by_name
        if "needs_likeliest" in self._needs:
            packed = engine.loaded.packed
            with packed.using_head(margin_head(packed.head)):
                outputs["is_likeliest"] = engine.forward(batch.examples, engine.eval_max_tokens).values >= 0
        return outputs

    def _columns(self, row: Example) -> dict[str, object]:
        """Return the row's columns, with its final answer as `solution`. Rewards get `prompts` in place of `prompt`."""
        columns = {name: value for name, value in row.columns.items() if name != "prompt"}
        with accounting():
            found = find_solution(columns, is_mapped=SOLUTION in self.cfg.dataset.columns)
        return columns if found is None else columns | {SOLUTION: found.value}

    def _completion(self, row: Example, turn: GeneratedTurn) -> Completion:
        prompt = row.prompt or ""
        return Completion(
            row.place,
            prompt,
            turn.plain.text if isinstance(prompt, str) else [turn.scored],
            turn.tokens,
            self._columns(row),
            has_answer=not (turn.is_cut or turn.with_calls.call_error),
            pictures=tuple(image.picture for image in row.images),
        )
