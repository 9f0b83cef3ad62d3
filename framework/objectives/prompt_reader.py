"""`PromptReader`: how the rows of online RL become prompts."""

from collections.abc import Sequence

from framework.config import Rollout, RunConfig
from framework.core import ConfigError, Tokenizer
from framework.data import ColumnUse, PromptEncoder, PromptParser, RowParser, RunData
from framework.data.prompts import ENVIRONMENT, SEED, EarlierPromptParser
from framework.models import ModelSource
from framework.objectives.column_use import column_use
from framework.objectives.row_reader import RowReader
from framework.rl import environments
from framework.rl.rewards import SolutionCheck, required_columns
from framework.rl.rewards.base import build_reward

GENERATED_ROWS = 4096
"""The number of tasks that an environment makes in an epoch, if the config names no rows."""


def prompt_parser(
    cfg: RunConfig,
    layouts: str,
    columns: dict[str, str | int],
    required: Sequence[str] = (),
    use: ColumnUse | None = None,
) -> RowParser:
    """Return the parser of prompts under the run's `dataset.rules`. The other arguments are `PromptParser`'s."""
    has_environment = use is not None and use.has_environment
    if cfg.dataset.rules < 3 and not has_environment:
        return EarlierPromptParser(layouts, columns, required)
    return PromptParser(layouts, columns, required, use, SolutionCheck(cfg.train.rewards or (), has_environment))


class PromptReader(RowReader):
    """Reads prompts, with the columns that the rewards and the environments need, and offers the tools in each."""

    @property
    def _rollout(self) -> Rollout:
        return self.cfg.train.rollout or Rollout()

    def parser(self, columns: dict[str, str | int]) -> RowParser:
        rewards = self.cfg.train.rewards or ()
        required = *self.extra_fields, *required_columns(rewards), *environments.required_columns(self._rollout)
        use = column_use(map(build_reward, rewards), environments.resets(self._rollout))
        return prompt_parser(self.cfg, self.layouts, columns, required, use)

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> PromptEncoder:
        rollout = self._rollout
        if (rollout.tools or rollout.environment) and self.overflow.startswith("truncate_"):
            raise ConfigError(
                "preprocessor.overflow: with tools or an environment, the whole prompt is written again. Use drop."
            )
        names = filter(None, environments.resets(rollout))
        by_name = {name: environments.offered_tools(rollout, {ENVIRONMENT: name}) for name in names}
        tools = [] if by_name else environments.offered_tools(rollout, {})
        return PromptEncoder(tokenizer, self.cfg.preprocessor.chat_template_kwargs, tools, by_name)

    def read(self, source: ModelSource, tokenizer: Tokenizer | None, train_rows: object, val_rows: object) -> RunData:
        if train_rows is None and not self.cfg.dataset.train and None in environments.resets(self._rollout):
            train_rows = [{SEED: seed} for seed in range(GENERATED_ROWS)]
        return super().read(source, tokenizer, train_rows, val_rows)
