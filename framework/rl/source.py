"""`RolloutSource`: rows to scored episodes, for training, validation and `espalier sample`."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from framework.config import Checker, InProcessVllm, Rollout, RunConfig, VllmEngine, parameter_names
from framework.core import ConfigError, StepNotTaken
from framework.core.runtime import distributed
from framework.data import Example, PromptEncoder
from framework.data.tokens.replies import ReplyParser
from framework.engine import Engine, Feed, Sampling
from framework.rl.calling.caller import Habits
from framework.rl.calling.own_state import ADVICE, ToolOwners
from framework.rl.environments import check_environments, environments_of
from framework.rl.episode_feed import EpisodeFeed
from framework.rl.episodes import Episode
from framework.rl.lasting_faults import FaultHistory, stop_early
from framework.rl.play import Play, Stage
from framework.rl.records import as_completion
from framework.rl.rewards import Reward, RewardScorer, Scores, check_rewards
from framework.rl.tools import KEY, Toolbox


class Policy(Protocol):
    """What answers the episodes' requests, whose keys are `TurnKey`s. A sample without tokens ends its episode."""

    @property
    def stop_tokens(self) -> Collection[int]:
        """The ids that end a turn."""

    @property
    def share(self) -> tuple[int, int] | None:
        """This rank's index among those that run episodes, and their number. The other ranks have None."""

    def serve(self, feed: Feed) -> None:
        """Answer this rank's feed until it is finished. All ranks call it."""


class LocalPolicy:
    """The model in this process, sampled as `train.rollout` says."""

    def __init__(self, engine: Engine, settings: Rollout) -> None:
        self.engine = engine
        self.sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
        self.stop_tokens = engine.generator.stop_tokens
        self.share = engine.sampling_share

    def serve(self, feed: Feed) -> None:
        """Answer the feed with the model's present weights."""
        self.engine.serve(feed, self.sampling)


@dataclass(frozen=True)
class Rollouts:
    """Episodes, row after row, and their scores. One that has a `fault` has NaN for each reward."""

    episodes: list[Episode]
    scores: Scores
    seconds: float
    """How long sampling, tools and environments took, without the reward functions."""


@dataclass(frozen=True)
class Playing:
    """Episodes that are under way.

    Attributes:
        feed: This rank's episodes, for a policy to serve.
        scored: Returns the episodes of all ranks, which call it together once their feeds are finished.
    """

    feed: EpisodeFeed
    scored: Callable[[], Rollouts]


def check_rollout(checker: Checker, train: dict[str, Any]) -> None:
    """Check `rollout` and `rewards` in the config's section `train`, and fill in their defaults."""
    rollout = train["rollout"] = train["rollout"] or checker.section(Rollout, {}, "train.rollout")
    if rollout["engine"] != "local":
        rollout["engine"] = _check_vllm(checker, rollout["engine"])
    with checker.at(KEY):
        Toolbox(rollout["tools"])
    has_own_rewards = check_environments(checker, rollout)
    if rollout["environment"] and not (has_own_rewards or train["rewards"]):
        checker.add("train.rewards", "missing, and an environment has no get_reward method. Add one of the two.")
    train["rewards"] = check_rewards(checker, train["rewards"], has_environment=bool(rollout["environment"]))


def _check_vllm(checker: Checker, given: object) -> dict[str, Any]:
    """Check `train.rollout.engine`, which is a server's section if it has a `url`."""
    key = "train.rollout.engine"
    if not isinstance(given, Mapping):
        return checker.section(InProcessVllm, {"type": "vllm"}, key)  # The check of `rollout` has reported it.
    section = {name: value for name, value in given.items() if (name, value) != ("url", None)}
    kind: type = InProcessVllm
    other: type = VllmEngine
    advice = "it is for a server. Add the server's `url`, or remove this key to run vLLM in the training processes."
    if "url" in section:
        kind = VllmEngine
        other = InProcessVllm
        advice = "it is for vLLM in the training processes. Remove `url`, or make this a flag of `vllm serve`."
    for name in sorted(section.keys() & parameter_names(other) - parameter_names(kind)):
        checker.add(f"{key}.{name}", advice)
        del section[name]
    return checker.section(kind, section, key)


class RolloutSource:
    """Runs and scores episodes. All ranks call it together, and get all of them.

    Args:
        cfg: The checked config.
        encoder: The encoder that has tokenized the rows.
        positions: The length of the longest sequence that the model takes, or None for no limit.

    Attributes:
        has_tools: Whether any prompt offers tools that are run.
    """

    def __init__(self, cfg: RunConfig, encoder: PromptEncoder, positions: int | None) -> None:
        self.settings = cfg.train.rollout or Rollout()
        self.scorer = RewardScorer(cfg.train.rewards or (), self.settings.timeout)
        self.environments = environments = environments_of(self.settings)
        offers = [environments.toolbox.descriptions, *map(environments.offered, environments.by_name.values())]
        self.has_tools = any(offers)
        parser = ReplyParser(encoder)
        if self.has_tools and not parser.reads_calls:
            key = KEY if self.settings.tools else "train.rollout.environment"
            raise ConfigError(
                f"{key}: the chat template leaves out tools, or "
                "writes calls in a form that cannot be read back. Give another in preprocessor.chat_template, or give "
                "the tokenizer a response_template."
            )
        owners = ToolOwners(environments.toolbox.functions)
        owners.refuse_readers(self.scorer.functions)
        self._faults = FaultHistory()
        keeps_instances = bool(self.scorer.by_group)
        self._stage = Stage(self.settings, encoder, parser, positions, environments, owners, Habits(), keeps_instances)

    def check_rows(self, rows: Sequence[Example]) -> None:
        """Raise a UserError for rows that name no environment of the run's, or that a reward could not judge."""
        if self.environments.by_name and None not in self.environments.by_name:
            for row in rows:
                self.environments.of(row.extras["columns"], row.place)
        for function in self.scorer.functions.values():
            if isinstance(function, Reward):
                function.check_prompts(rows, self.settings.max_new_tokens)

    def users_components(self) -> list[object]:
        """Return the reward functions, the tools and the environments."""
        code = [one for environment in self.environments.by_name.values() for one in environment.code]
        return [*self.scorer.functions.values(), *self.environments.toolbox.functions.values(), *code]

    def rollouts(
        self,
        rows: Sequence[Example],
        count: int | Sequence[int],
        seed: Sequence[int],
        policy: Policy,
        trainer_state: object,
    ) -> Rollouts:
        """Return `count` scored episodes for each row, or each row's own count. `seed` is the same for all of them.

        Raises:
            StepNotTaken: A tool, an environment or a reward function keeps failing.
        """
        with self.playing(rows, count, seed, policy, trainer_state) as batch:
            policy.serve(batch.feed)
            return batch.scored()

    @contextmanager
    def playing(
        self,
        rows: Sequence[Example],
        count: int | Sequence[int],
        seed: Sequence[int],
        policy: Policy,
        trainer_state: object,
    ) -> Iterator[Playing]:
        """Begin the episodes of `rollouts`, and leave serving them to the block, after which they are closed."""
        started = time.perf_counter()
        episodes = _planned(rows, [count] * len(rows) if isinstance(count, int) else count, seed)
        index, shares = policy.share or (-1, 1)
        plays = {
            number: Play(self._stage, episode, policy.stop_tokens)
            for number, episode in enumerate(episodes)
            if episode.group % shares == index
        }
        own = list(plays.values())
        ended: list[Play] = []

        def on_end(number: int) -> None:
            ended.append(own[number])
            stop_early(ended)

        def scored() -> Rollouts:
            for part in distributed.run_on_all_ranks(lambda: self._results(feed, plays)):
                for number, episode in part.items():
                    episodes[number] = replace(episode, row=episodes[number].row)
            self._faults.judge(episodes)
            seconds = time.perf_counter() - started
            return Rollouts(episodes, self._score(episodes, plays, trainer_state), seconds)

        feed = EpisodeFeed([play.run() for play in own], on_end)
        with self._stage.habits:
            try:
                yield Playing(feed, scored)
            finally:
                feed.cancel()
                EpisodeFeed([play.close() for play in own]).finish()

    def _results(self, feed: EpisodeFeed, plays: dict[int, Play]) -> dict[int, Episode]:
        if feed.failure is not None:
            raise feed.failure
        if changed := self._stage.owners.changed():
            raise StepNotTaken(
                f"{KEY}: '{changed[0]}' has changed a part of its object that cannot be copied, which all episodes "
                f"would see. {ADVICE} If that is no episode's state, set the object's attribute is_shared = True."
            )
        return {number: play.episode for number, play in plays.items()}

    def _score(self, episodes: Sequence[Episode], plays: dict[int, Play], trainer_state: object) -> Scores:
        sound = [number for number, episode in enumerate(episodes) if episode.fault is None]
        completions = [
            replace(
                as_completion(episodes[number], is_dialogue=bool(self.environments.by_name)),
                environment=plays[number].instance.held if number in plays else None,
                environment_name=self.environments.of(episodes[number].row.extras["columns"]).name,
            )
            for number in sound
        ]
        scores = self.scorer(completions, trainer_state)

        def spread(values: Sequence[object] | np.ndarray, missing: object) -> list[object]:
            by_number = dict(zip(sound, values, strict=True))
            return [by_number.get(number, missing) for number in range(len(episodes))]

        return Scores(
            {name: np.array(spread(values, np.nan), float) for name, values in scores.by_name.items()},
            np.array(spread(scores.total, np.nan), float),
            scores.metrics,
            {name: spread(values, None) for name, values in scores.columns.items() if len(values) == len(sound)},
        )


def _planned(rows: Sequence[Example], counts: Sequence[int], seed: Sequence[int]) -> list[Episode]:
    episodes = []
    repeats = Counter[int]()
    for group, (row, count) in enumerate(zip(rows, counts, strict=True)):
        # A row that a step has twice, because of its file's weight, gets further samples and not the same ones.
        numbers = range(repeats[row.row], repeats[row.row] + count)
        episodes += [Episode(row, (*seed, row.row, number), group=group) for number in numbers]
        repeats[row.row] += count
    return episodes
