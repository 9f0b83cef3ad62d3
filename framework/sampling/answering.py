"""Has batches of rows answered by the model or from `--replies`, through training's own source of rollouts."""

from collections.abc import Callable, Sequence
from pathlib import Path

from transformers import GenerationConfig, TrainerState

from framework.checkpoint import Checkpoint
from framework.core.files import read_json_file
from framework.data import Example
from framework.models import ModelSource
from framework.models.end_token import all_stop_tokens
from framework.objectives.grpo import GrpoObjective
from framework.rl.episodes import EVALUATION_STEP, Episode
from framework.rl.rewards import Reward
from framework.rl.rewards.form import LengthPenalty
from framework.rl.rewards.reward_model import RewardModel
from framework.rl.rewards.solution_reward import SolutionReward
from framework.rl.source import LocalPolicy, Policy
from framework.run.identity import vocabulary_hash
from framework.sampling.attempt import Attempt, attempts_of
from framework.sampling.chosen_rows import ChosenRows
from framework.sampling.given_replies import GivenReplies, ScriptedPolicy, Turns
from framework.sampling.passing import PassRule
from framework.trainers import EpochBasedTrainer

REMARKS = {
    "too_long": "are longer than train.rollout.max_new_tokens. They are scored whole, and training would cut them off.",
    "turns_left": "have turns that were not used, since their episodes had ended.",
    "no_stop": "have a turn without a stop token, and count as truncated.",
    "turns_missing": "have too few turns for their episodes, and count as truncated.",
}
"""What may be said of a given reply, as the end of the sentence "12 replies ..."."""


class Answerer:
    """Runs and scores the episodes of the chosen rows. All ranks make the same calls.

    Attributes:
        rows: The rows to answer.
        samples: The number of completions for each, unless there are `replies`.
    """

    def __init__(self, trainer: EpochBasedTrainer, chosen: ChosenRows, samples: int | None, file: Path | None) -> None:
        objective = trainer.objective
        assert isinstance(objective, GrpoObjective)
        self.trainer = trainer
        self.chosen = chosen
        self.source = objective.rollout_source
        self.samples = samples or objective.settings.num_generations
        self.rows = chosen.data.examples
        self.replies = None
        self._step = 0
        if file is not None:
            self._stop_tokens = _stop_tokens(trainer.source, trainer.engine.workload.stop_tokens)
            self.replies = GivenReplies(file, trainer.data.encoder, self._stop_tokens, chosen.problem_of)
            self.rows = chosen.numbered(self.replies.counts)

    def pass_rule(self, names: Sequence[str], threshold: float | None) -> PassRule:
        """Return the rule for the run's rewards under `--pass-on` and `--pass-at`."""
        scorer = self.source.scorer
        own = [one.name for one in self.source.environments.by_name.values() if one.gives_reward]
        weights = scorer.weights | {f"environment/{name}" if name in scorer.functions else name: 1.0 for name in own}
        unmarked = [name for name, one in scorer.functions.items() if isinstance(one, LengthPenalty | RewardModel)]
        alternatives = [name for name, one in scorer.functions.items() if isinstance(one, SolutionReward)]
        return PassRule.choose(weights, unmarked, names, threshold, alternatives)

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Load the weights that are needed, and add what is sampled from to the trainer's identity."""
        trainer = self.trainer
        trainer.identity.details["tokenizer"] = vocabulary_hash(trainer.tokenizer)
        self._step = checkpoint.state["step"] if checkpoint else 0
        if self.replies is not None:
            for function in self.source.scorer.functions.values():
                if isinstance(function, Reward):
                    function.load(trainer.engine.setup)
            trainer.identity.add_rewards()
            return
        trainer.engine.load()
        if checkpoint is not None:
            trainer.checkpointer.load_weights(checkpoint)
        trainer.engine.dither.repair()
        trainer.identity.add_models(None)

    def __call__(self, rows: Sequence[Example], rule: PassRule, remark: Callable[[str], None]) -> list[list[Attempt]]:
        """Return each row's completions. `remark` is given the key in `REMARKS` for each given reply that earns one."""
        trainer = self.trainer
        policy: Policy
        if self.replies is None:
            given = {}
            policy = LocalPolicy(trainer.engine, self.source.settings)
        else:
            given = {row.row: self.replies.of_row(row.row) for row in rows}
            policy = ScriptedPolicy(given, self._stop_tokens)
        counts = [len(given[row.row]) if given else self.samples for row in rows]
        seed = trainer.cfg.train.seed, EVALUATION_STEP if self.chosen.is_validation else 0
        epoch = self._step / max(1, trainer.iters_per_epoch)
        state = TrainerState(epoch=epoch, global_step=self._step, max_steps=max(1, trainer.max_iters))
        rollouts = self.source.rollouts(rows, counts, seed, policy, state)
        for episode in rollouts.episodes if given else ():
            if key := self._remark_on(episode, given[episode.row.row][episode.seed[-1]]):
                remark(key)
        groups: list[list[Attempt]] = [[] for _ in rows]
        attempts = attempts_of(rollouts, rule, trainer.data.encoder, trainer.cfg.preprocessor, self.source.has_tools)
        for episode, attempt in zip(rollouts.episodes, attempts, strict=True):
            groups[episode.group].append(attempt)
        return groups

    def close(self) -> None:
        if self.replies is not None:
            self.replies.close()

    def _remark_on(self, episode: Episode, turns: Turns) -> str | None:
        if episode.fault is not None:
            return None
        if not episode.turns or episode.tokens[-1] not in self._stop_tokens:
            return "no_stop"
        if len(episode.turns) < len(turns):
            return "turns_left"
        if episode.lacks_turn:
            return "turns_missing"
        return "too_long" if len(episode.tokens) > self.source.settings.max_new_tokens else None


def _stop_tokens(source: ModelSource, of_template: Sequence[int]) -> list[int]:
    """Return the tokens at which the sampler of the loaded model would stop, from its files."""
    file = source.files.find_file("generation_config.json")
    if file is None:
        return all_stop_tokens(GenerationConfig.from_model_config(source.config), *of_template)
    return all_stop_tokens(GenerationConfig(eos_token_id=read_json_file(file).get("eos_token_id")), *of_template)
