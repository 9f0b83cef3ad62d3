"""A run's tokenizer and tokenized data sets, checked against the model's config without loading its weights."""

import copy
import datetime
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from framework.config import RunConfig
from framework.config.data_entries import is_entry
from framework.config.sections import NO_TRAINING_SET
from framework.core import ConfigError, DataError, ModelConfig, Tokenizer, say, warn
from framework.data.audit import data_warnings, refuse_many_long_rows, refuse_unreadable
from framework.data.counts import DataCounts, LeftOut
from framework.data.dataset import TokenizedSet, tokenize_sources
from framework.data.example import Example, RowFlag
from framework.data.images.processor import ImageProcessor
from framework.data.layouts.image_fields import IMAGE_FIELDS
from framework.data.layouts.parser import RowParser
from framework.data.layouts.templates import FieldTemplates
from framework.data.readers.sources import Source, sources_of
from framework.data.rows import Rows
from framework.data.tokens.dates import on_day, template_on_day
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.template import read_template
from framework.data.tokens.template_checks import check_template
from framework.data.tokens.tokenizing import RowEncoder

EncoderT = TypeVar("EncoderT", bound=RowEncoder[Any, Any], covariant=True)
_TRAIN = "dataset.train"
EARLIER_MAX_LENGTH = 4096
"""The most that `preprocessor.max_length: auto` gives under `dataset.rules: 1`."""


class ModelLimits(Protocol):
    """What the data must know about a model. `ModelSource` provides it."""

    key: str

    @property
    def config(self) -> ModelConfig: ...

    @property
    def positions(self) -> int | None: ...

    def default_max_length(self, tokenizer: Tokenizer, ceiling: int | None = None) -> int: ...

    def image_processor(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> ImageProcessor | None: ...

    def earlier_image_options(self) -> Mapping[str, Any]: ...


class RunData(Generic[EncoderT]):
    """Tokenizes the training set and the validation sets, and raises one DataError for all their problems.

    Args:
        cfg: The run's config.
        model: The limits of the model that will be trained.
        tokenizer: The model's tokenizer. A copy of it is given the config's chat template, if there is one.
        parser: Reads each row by its layout.
        build_encoder: Takes the tokenizer, and returns what turns parsed rows into tokens.
        train_rows: Rows or paths that replace `dataset.train`.
        val_rows: Rows or paths, or a mapping from names to these, that replace `dataset.val`.
        overflow: What replaces `preprocessor.overflow`.
        metric_fields: The columns that evaluation names. Unless it is None, rows keep all their columns.

    Attributes:
        encoder: What `build_encoder` returned. Its class is the type parameter, as in `RunData[PromptEncoder]`.
        rows: The `TokenizedSet` of all of `dataset.train`, up to `dataset.max_rows`.
        train: The set that is trained, which lacks the rows that `dataset.val_ratio` holds out.
        val: The validation sets by name. A single one has the name "".
        is_strict: Whether the run follows the present `dataset.rules`, which refuse what earlier ones only reported.
        counts: What has become of the rows of each set.
        longest: The length of the longest sequence in any set.
        longest_allowed: The greatest length that both the config and the model allow.
    """

    def __init__(
        self,
        cfg: RunConfig,
        model: ModelLimits,
        tokenizer: Tokenizer,
        parser: RowParser,
        build_encoder: Callable[[Tokenizer], EncoderT],
        train_rows: object = None,
        val_rows: object = None,
        overflow: str | None = None,
        metric_fields: Sequence[str] | None = None,
    ) -> None:
        if cfg.preprocessor.chat_template is not None:
            tokenizer = copy.copy(tokenizer)  # Another trainer may have been given it too.
            tokenizer.chat_template = read_template(cfg.preprocessor.chat_template)
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.is_strict = cfg.dataset.rules > 1
        self.overflow = overflow or cfg.preprocessor.overflow
        date = cfg.preprocessor.date
        day = datetime.date.today() if date == "auto" else datetime.date.fromisoformat(date)
        self.encoder = build_encoder(on_day(tokenizer, day))
        self._image_processor = None
        self._model = model
        if isinstance(self.encoder, Encoder):
            self.encoder.follow(cfg.preprocessor, self.is_strict)
            self._image_processor = processor = model.image_processor(tokenizer, cfg.preprocessor.image)
            if processor is not None:
                own = processor.chat_template if cfg.preprocessor.chat_template is None else None
                self.encoder.see_images(processor, own and template_on_day(own, day), cfg.dataset.rules < 4)
        parser = parser.under(self.is_strict, cfg.dataset.ignore_fields, cfg.dataset.rules)
        parser = parser.with_fields(FieldTemplates(cfg.dataset.templates), metric_fields or ())
        self._keeps_columns = metric_fields is not None
        max_length = cfg.preprocessor.max_length
        ceiling = None if self.is_strict else EARLIER_MAX_LENGTH
        self.max_length = model.default_max_length(tokenizer, ceiling) if max_length == "auto" else max_length
        self._positions = model.positions
        self.longest_allowed = min(self.max_length, model.positions or self.max_length)

        if train_rows is None:
            train_rows = cfg.dataset.train or None
        if val_rows is None:
            val_rows = cfg.dataset.val or {}
        val_by_name = _by_name(val_rows)
        self.has_training_set = train_rows is not None
        given = {_TRAIN: train_rows if self.has_training_set else []}
        given |= {f"dataset.val.{name}".removesuffix("."): rows for name, rows in val_by_name.items()}
        sets = self._tokenize_all(given, parser)
        if cfg.dataset.drop_duplicates:
            sets = [data.without(data.repeats(), LeftOut.DUPLICATE) for data in sets]
        self.rows, *val_sets = sets
        self.rows = self._without_leaks(self.rows, val_sets)
        if cfg.dataset.max_rows is not None:
            self.rows = self.rows.limited(cfg.dataset.max_rows, self._sample_seed(_TRAIN))
        self.train = self.rows
        self.val = dict(zip(val_by_name, val_sets, strict=True))
        if cfg.dataset.val_ratio and self.rows.examples:
            self.train, self.val[""] = self.rows.hold_out(
                cfg.dataset.val_ratio, cfg.train.seed, "dataset.val", cfg.dataset.val_split
            )
            self.train = self._without_leaks(self.train, self.val.values())
        self.counts = self._count()
        self.longest = max(data.examples.largest("length") for data in self.sets)
        self.check_model(model)
        self._refuse_lone_image_marks()

    @property
    def image_processor(self) -> ImageProcessor | None:
        """What prepares the images, if any row has one."""
        has_images = any(data.examples.having(RowFlag.IMAGES).any() for data in self.sets)
        return self._image_processor if has_images else None

    @property
    def image_options(self) -> dict[str, Any]:
        """The config's `preprocessor.image`, over the options that the model has from the runs that made it."""
        return {**self._model.earlier_image_options(), **self.cfg.preprocessor.image}

    def _refuse_lone_image_marks(self) -> None:
        """Refuse rows that have lost their images. In a run without any, a few such marks are text about images."""
        dataset = self.cfg.dataset
        is_on_purpose = dataset.rules < 4 or not set(IMAGE_FIELDS).isdisjoint(dataset.ignore_fields)
        for data in self.sets:
            is_lone = data.examples.having(RowFlag.LONE_IMAGE_MARK)
            if is_lone.any() and (self.image_processor or (is_lone.mean() > 0.5 and not is_on_purpose)):
                raise DataError(
                    f"{data.examples.first(is_lone).place}: the row marks the place of an image, and has none. That "
                    f"holds for {is_lone.sum():,} of the {len(is_lone):,} rows of {data.name}. List their images in "
                    "the field 'images', name the column that has them in dataset.columns.images, or remove the marks."
                )

    @property
    def sets(self) -> list[TokenizedSet]:
        """The training set, and then the validation sets."""
        return [self.train, *self.val.values()]

    @property
    def val_row_count(self) -> int:
        """The number of examples in all validation sets."""
        return sum(len(data.examples) for data in self.val.values())

    def hold_out(self, indices: np.ndarray) -> None:
        """Validate on these of `rows`, in place of those that `dataset.val_ratio` has drawn."""
        self.train, self.val[""] = self.rows.split_off(indices, "dataset.val")
        self.train = self._without_leaks(self.train, self.val.values())
        self.counts = self._count()

    def mapped(self, function: Callable[[Rows], Sequence[Example]]) -> Self:
        """Return a copy in which each set has the examples that `function` makes of its own."""
        result = copy.copy(self)
        result.train = replace(self.train, examples=Rows.of(function(self.train.examples)))
        result.val = {name: replace(data, examples=Rows.of(function(data.examples))) for name, data in self.val.items()}
        return result

    def check_model(self, model: ModelLimits) -> None:
        """Refuse rows that are too long for `model`, or have a token for which it has no embedding."""
        positions = model.positions
        if positions is not None and self.longest > positions:
            raise ConfigError(
                f"preprocessor.max_length: a row has {self.longest:,} tokens, but {model.key} has only {positions:,} "
                f"positions. Set it to {positions} or less."
            )
        vocabulary_size = getattr(model.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        for data in self.sets:
            highest_ids = data.examples.column("highest_id")
            is_beyond = highest_ids >= vocabulary_size
            if is_beyond.any():
                token_id = int(highest_ids[is_beyond][0])
                token = self.tokenizer.convert_ids_to_tokens(token_id)
                named = "a token" if token is None else f"the token {token!r}"
                raise DataError(
                    f"{data.examples.first(is_beyond).place}: {named} has id {token_id}, but {model.key} has only "
                    f"{vocabulary_size} embeddings. Use its own tokenizer."
                )

    def report(self) -> None:
        """Print a summary of each set and what looks wrong with it, and refuse a set that has no rows left."""
        if not self.has_training_set:
            raise ConfigError(f"{_TRAIN}: {NO_TRAINING_SET}")
        if self.is_strict and isinstance(self.encoder, Encoder):
            is_own = self.cfg.preprocessor.chat_template is None
            check_template(self.encoder.template, is_own, self.cfg.model.get("new_tokens") or [])
        for data in self.sets:
            data.require_rows()
            if self.is_strict:
                refuse_unreadable(data)
            say(data.summary(), style="yellow" if data.dropped else None)
            for warning in data_warnings(data, None if data is self.train else self.train):
                warn(warning)

    def account_after(self, steps: int) -> list[str]:
        """Return a sentence on each set, and another if this many `steps` are too few to have trained every row."""
        lines = self.counts.lines()
        share = steps * self.cfg.train.dataloader.global_batch_size / max(1, len(self.train.examples))
        if share < 1 and self.cfg.train.resume_from is None:  # Another run's steps may have been larger.
            lines.append(f"up to step {steps:,}, at most {math.ceil(100 * share)}% of the used rows have been trained")
        return lines

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of an answer, without its special tokens."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def _without_leaks(self, train: TokenizedSet, val_sets: Iterable[TokenizedSet]) -> TokenizedSet:
        for data in val_sets if self.cfg.dataset.drop_leaks else ():
            train = train.without(train.shared_with(data), LeftOut.IN_VALIDATION)
        return train

    def _count(self) -> DataCounts:
        return DataCounts(self.train.counts(), {name: data.counts() for name, data in self.val.items()})

    def _limit_dropping(self, data: TokenizedSet) -> None:
        """Refuse a set that loses many rows to the length limit, unless the config says that it may."""
        can_raise = self._positions is None or self.max_length < self._positions
        fixes = ["raise preprocessor.max_length"] if can_raise else ["use a model with a longer context"]
        if self.overflow == "auto":
            fixes.append("set preprocessor.overflow to truncate_prompt, truncate or, for running text, split")
            consent = "preprocessor.overflow=drop"
        elif self.overflow != "drop" and self.is_strict and self.cfg.dataset.on_bad_row == "error":
            consent = "dataset.on_bad_row=skip"
        else:
            return
        refuse_many_long_rows(data, f"To keep them, {', or '.join(fixes)}.", f"To train without them, set {consent}.")

    def _sample_seed(self, key: str) -> int | None:
        """Return the seed of `max_rows` in the set at `key`. Runs with different seeds share their validation rows."""
        if self.cfg.dataset.sample == "first":
            return None
        return self.cfg.train.seed if key == _TRAIN else 0

    def _sources(self, rows: object, key: str, parser: RowParser) -> list[Source]:
        dataset = self.cfg.dataset
        folder = dataset.image_folder and os.path.abspath(os.path.expanduser(dataset.image_folder))
        return [
            replace(source, image_folder=folder or source.image_folder, fetches_images=dataset.fetch_images)
            for source in sources_of(rows, key, dataset.encoding, dataset.rules, parser.field_names)
        ]

    def _tokenize_all(self, given: Mapping[str, object], parser: RowParser) -> list[TokenizedSet]:
        sets = []
        errors = []
        for key, rows in given.items():
            try:
                tokenized = tokenize_sources(
                    key,
                    self._sources(rows, key, parser),
                    parser,
                    self.encoder,
                    self.max_length,
                    self.overflow,
                    self.cfg.dataset.on_bad_row,
                    # A validation set may come from elsewhere, and need no renaming of its columns.
                    needs_columns=key == _TRAIN,
                    seed=self._sample_seed(key),
                    keeps_columns=self._keeps_columns,
                )
                self._limit_dropping(tokenized)
            except DataError as error:
                errors.append(str(error))
            else:
                sets.append(tokenized)
        if errors:
            raise DataError("\n".join(errors))
        return sets


def _by_name(val_sets: object) -> dict[str, object]:
    if not isinstance(val_sets, Mapping) or is_entry(val_sets):
        return {"": val_sets}
    for name in val_sets:
        if not re.fullmatch(r"\w[\w.-]{0,99}", str(name)):  # It becomes part of a file name.
            raise ConfigError(f"dataset.val: {name!r} cannot name a set. Use letters, digits, '_', '-' and '.'.")
    return {str(name): rows for name, rows in val_sets.items()}
