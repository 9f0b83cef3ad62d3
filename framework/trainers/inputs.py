"""A run's tokenizer and data sets, prepared and checked against the model's config without its weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from framework.core.config import Config
from framework.core.config.data_entries import is_entry
from framework.core.config.sections import NO_TRAINING_SET
from framework.core.console import say, warn
from framework.core.errors import ConfigError, DataError
from framework.data import Encoder, Example, RowParser, Rows, TokenizedSet, tokenize_sources
from framework.data.audit import data_warnings
from framework.data.readers.sources import sources_of
from framework.data.tokens.template import read_template
from framework.models import ModelSource


class RunInputs:
    """`rows` is `dataset.train` whole; `train` is what is left of it once `val_ratio` has been held out.

    `val` has the validation sets by name. A single one has the name "". `build_encoder` takes the tokenizer.
    """

    def __init__(
        self,
        cfg: Config,
        layouts: str,
        source: ModelSource,
        tokenizer: Any,
        train_rows: Any,
        val_rows: Any,
        build_encoder: Callable[[Any], Any] = Encoder,
    ) -> None:
        self.cfg = cfg
        self.tokenizer = source.load_tokenizer() if tokenizer is None else tokenizer
        if cfg.preprocessor.chat_template is not None:
            self.tokenizer.chat_template = read_template(cfg.preprocessor.chat_template)
        self.encoder = build_encoder(self.tokenizer)
        self.positions = source.positions
        self.max_length = cfg.preprocessor.max_length
        if self.max_length == "auto":
            self.max_length = source.default_max_length(self.tokenizer)
        self.longest_allowed = min(self.max_length, self.positions or self.max_length)

        train_rows = (cfg.dataset.train or None) if train_rows is None else train_rows
        val_rows = _named((cfg.dataset.val or {}) if val_rows is None else val_rows)
        self.has_training_set = train_rows is not None
        given = {"dataset.train": [] if train_rows is None else train_rows}
        given |= {f"dataset.val.{name}".removesuffix("."): rows for name, rows in val_rows.items()}
        parser, sets, errors = RowParser(layouts, cfg.dataset.columns), [], []
        for name, rows in given.items():
            try:
                sets.append(self._tokenize(name, rows, parser))
            except DataError as error:
                errors.append(str(error))
        if errors:
            raise DataError("\n".join(errors))
        self.rows = self.train = sets[0]
        self.val = dict(zip(val_rows, sets[1:], strict=True))
        if cfg.dataset.val_ratio and self.rows.examples:
            self.train, self.val[""] = self.rows.hold_out(cfg.dataset.val_ratio, cfg.train.seed, "dataset.val")
        self.longest = max(data.examples.largest("length") for data in self.sets)
        self.unprepared = self.train.examples
        self.check_model(source)

    @property
    def sets(self) -> list[TokenizedSet]:
        return [self.train, *self.val.values()]

    def prepare(self, function: Callable[[Rows], Sequence[Example]]) -> None:
        """Replace the rows of each set that is trained or evaluated."""
        self.train = replace(self.train, examples=Rows.of(function(self.train.examples)))
        self.val = {name: replace(data, examples=Rows.of(function(data.examples))) for name, data in self.val.items()}

    def _tokenize(self, name: str, rows: Any, parser: RowParser) -> TokenizedSet:
        overflow, on_bad_row = self.cfg.preprocessor.overflow, self.cfg.dataset.on_bad_row
        # A validation set may come from elsewhere, and have our field names already.
        settings = self.max_length, overflow, on_bad_row, name == "dataset.train"
        return tokenize_sources(
            name, sources_of(rows, name, self.cfg.dataset.encoding), parser, self.encoder, *settings
        )

    def check_model(self, source: ModelSource) -> None:
        positions = source.positions
        if positions is not None and self.longest > positions:
            raise ConfigError(
                f"preprocessor.max_length: a row has {self.longest:,} tokens, but {source.key} has only {positions:,} "
                f"positions. Set it to {positions} or less."
            )
        vocabulary = getattr(source.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        for rows in (data.examples for data in self.sets):
            if (beyond := rows.column("highest_id") >= vocabulary).any():
                highest = int(rows.column("highest_id")[beyond][0])
                raise DataError(
                    f"{rows.first(beyond).place}: the token {self.tokenizer.convert_ids_to_tokens(highest)!r} has id "
                    f"{highest}, but {source.key} has only {vocabulary} embeddings. Use its own tokenizer."
                )

    def report(self) -> None:
        """Say what will be trained on, and refuse a data set that has nothing left."""
        if not self.has_training_set:
            raise ConfigError(f"dataset.train: {NO_TRAINING_SET}")
        for data in self.sets:
            data.require_rows()
            say(data.summary(), style="yellow" if data.dropped else None)
            for doubt in data_warnings(data, None if data is self.train else self.train):
                warn(doubt)


def _named(sets: Any) -> dict[str, Any]:
    if not isinstance(sets, Mapping) or is_entry(sets):
        return {"": sets}
    for name in sets:
        if not re.fullmatch(r"\w[\w.-]{0,99}", str(name)):  # It becomes part of a file's name.
            raise ConfigError(f"dataset.val: {name!r} cannot name a set. Use letters, digits, '_', '-' and '.'.")
    return {str(name): rows for name, rows in sets.items()}
