"""`PromptReader`: how the rows of online RL become prompts."""

from collections.abc import Sequence

from framework.config import Rollout, RunConfig
from framework.core import ConfigError, Tokenizer
from framework.data import ColumnUse, PromptEncoder, PromptParser, RowParser
from framework.data.prompts import EarlierPromptParser
from framework.models import ModelSource
from framework.objectives.column_use import column_use
from framework.objectives.row_reader import RowReader
from framework.rl.rewards import SolutionCheck, required_columns
from framework.rl.rewards.base import build_reward
from framework.rl.tools import Toolbox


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
    """Reads prompts, with the columns that the reward functions need, and offers the tools in each."""

    def parser(self, columns: dict[str, str | int]) -> RowParser:
        rewards = self.cfg.train.rewards or ()
        required = *self.extra_fields, *required_columns(rewards)
        return prompt_parser(self.cfg, self.layouts, columns, required, column_use(map(build_reward, rewards), {}))

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> PromptEncoder:
        settings = self.cfg.train.rollout or Rollout()
        tools = Toolbox(settings.tools, settings.timeout).descriptions
        if tools and self.overflow == "truncate_prompt":
            raise ConfigError(
                "preprocessor.overflow: after a tool's result the whole prompt is written again. Use drop."
            )
        return PromptEncoder(tokenizer, self.cfg.preprocessor.chat_template_kwargs, tools)
