"""`RowReader`: how an objective's files become tokenized data sets."""

from dataclasses import dataclass

from framework.config import RunConfig
from framework.core import ConfigError, Tokenizer
from framework.data import Encoder, RowEncoder, RowParser, RunData
from framework.data.layouts.dialogue_layouts import REASONING
from framework.models import ModelSource
from framework.objectives.images import settle_images
from framework.objectives.metric_inputs import metric_fields


@dataclass(frozen=True)
class RowReader:
    """Chooses the parser and the encoder of an objective's rows. As it stands, it reads dialogues and documents.

    Attributes:
        cfg: The run's config.
        layouts: The group of `LAYOUTS` that reads the rows.
        extra_fields: Further fields that every row must have.
    """

    cfg: RunConfig
    layouts: str
    extra_fields: tuple[str, ...]

    @property
    def overflow(self) -> str:
        """What happens to a row past the length limit."""
        return self.cfg.preprocessor.overflow

    def parser(self, columns: dict[str, str | int]) -> RowParser:
        """Return what reads a row's fields, after renaming them by `columns`."""
        return RowParser(self.layouts, columns, self.extra_fields)

    def field_names(self) -> set[str]:
        """Return the fields to which `dataset.columns` may give a column."""
        only_if_mapped = {REASONING} if self.layouts in ("sft", "kto") else set()
        return self.parser({}).field_names.union(only_if_mapped, metric_fields(self.cfg) or ())

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> RowEncoder:
        """Return what turns a parsed row into tokens for the model of `source`."""
        section = self.cfg.preprocessor
        return Encoder(tokenizer, section.chat_template_kwargs, section.train_turns, section.overflow == "split")

    def read(self, source: ModelSource, tokenizer: Tokenizer | None, train_rows: object, val_rows: object) -> RunData:
        """Tokenize the data sets. Each argument after `source` replaces the config's, unless it is None."""
        if tokenizer is None:
            tokenizer = source.load_tokenizer()
        elif source.new_tokens:
            raise ConfigError("model.new_tokens: they are added to the model's own tokenizer. Do not pass another.")
        if self.cfg.preprocessor.train_turns == "whole" and self.layouts != "sft":
            raise ConfigError("preprocessor.train_turns: 'whole' is for the rows of SFT. Remove it.")
        parser = self.parser(self.cfg.dataset.columns)
        data = RunData(
            self.cfg,
            source,
            tokenizer,
            parser,
            lambda own: self.encoder(own, source),
            train_rows,
            val_rows,
            self.overflow,
            metric_fields(self.cfg),
        )
        settle_images(self.cfg, source, data)
        return data


class TextsReader(RowReader):
    """The base of the readers of texts to embed or to rank, which are truncated as they are at inference."""

    @property
    def overflow(self) -> str:
        overflow = self.cfg.preprocessor.overflow
        return "truncate" if overflow == "auto" else overflow

    def refuse_dialogue_settings(self) -> None:
        """Raise `ConfigError` for a setting that only rows for language models follow."""
        section = self.cfg.preprocessor
        if section.overflow.startswith("truncate_"):
            raise ConfigError(f"preprocessor.overflow: '{section.overflow}' is for language models. Remove it.")
        if section.system_prompt is not None:
            raise ConfigError("preprocessor.system_prompt: it is for dialogues, and these rows are texts. Remove it.")
