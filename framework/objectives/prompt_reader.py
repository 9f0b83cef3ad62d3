"""`PromptReader`: how the rows of online RL become prompts."""

from framework.config import Rollout
from framework.core import ConfigError, Tokenizer
from framework.data import PromptEncoder, PromptParser, RowParser
from framework.models import ModelSource
from framework.objectives.row_reader import RowReader
from framework.rl.rewards import required_columns
from framework.rl.tools import Toolbox


class PromptReader(RowReader):
    """Reads prompts, with the columns that the reward functions need, and offers the tools in each."""

    def parser(self, columns: dict[str, str | int]) -> RowParser:
        needed = required_columns(self.cfg.train.rewards or ())
        return PromptParser(self.layouts, columns, (*self.extra_fields, *needed))

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> PromptEncoder:
        settings = self.cfg.train.rollout or Rollout()
        tools = Toolbox(settings.tools, settings.timeout).descriptions
        if tools and self.overflow == "truncate_prompt":
            raise ConfigError(
                "preprocessor.overflow: after a tool's result the whole prompt is written again. Use drop."
            )
        return PromptEncoder(tokenizer, self.cfg.preprocessor.chat_template_kwargs, tools)
