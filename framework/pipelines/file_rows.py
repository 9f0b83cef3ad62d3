"""Turns the rows of a file into the inputs of a pipeline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.core import warn
from framework.data import Dialogue, Row, RowError, RowParser, read_rows
from framework.data.images.finder import ImageFinder, finding_with
from framework.data.layouts import class_layouts
from framework.data.layouts.dialogue_layouts import CONTEXT_FIELDS, PROMPT_FIELDS, read_prompt
from framework.data.layouts.documents import TITLE, document_in, read_document
from framework.data.layouts.image_fields import REJECTED_IMAGE_FIELDS, has_marks, with_own_images
from framework.data.layouts.messages import Message
from framework.data.layouts.templates import FieldTemplates
from framework.data.layouts.unread import material_left_out
from framework.data.layouts.unread_images import taken_by_templates
from framework.data.layouts.values import MEDIA_KEYS, first_filled
from framework.data.readers.row import FLAG_COLUMNS, DataFile, FieldNames, find_column, normalize_name
from framework.pipelines.base import Pipeline
from framework.pipelines.classification import TextClassificationPipeline
from framework.pipelines.embedding import SentenceEmbeddingPipeline
from framework.pipelines.scoring import RewardPipeline, TextRankingPipeline
from framework.pipelines.text import ChatPipeline

Fields = Mapping[str, Any]
_EMBEDDING_FIELDS = "source_sentence", "text", "query", "anchor", "sentence", "sentence1"
_QUERY_FIELDS = "source_sentence", "query", "anchor"
_DOCUMENT_FIELDS = "sentences_to_compare", "documents", "docs", "document", "passage"
_CLASS_FIELDS = *(name for names in class_layouts.INPUT_FIELDS for name in names), *class_layouts.OPTIONAL_FIELDS
_VAGUE_FIELDS = *CONTEXT_FIELDS, *class_layouts.LABEL_FIELDS, TITLE, "conversation", "contents"
_ANSWER_FIELDS = "completion", "answer", "response", "output"  # An answer may be the name of a file.
_FETCH_ADVICE = "To have such images downloaded, add --fetch-images."
_WITHOUT_IMAGES = "To run the text alone, add --ignore-images."


@dataclass(frozen=True)
class FileImages:
    """How to find the images of a file's rows.

    Attributes:
        folder: Where their paths start, if not at the file's own folder.
        may_fetch: Whether URLs are downloaded.
        are_ignored: Whether the columns of media are left out, so that their marks are text.
    """

    folder: Path | None = None
    may_fetch: bool = False
    are_ignored: bool = False


@dataclass(frozen=True)
class InputFile:
    """A file of rows, and how to read it.

    Attributes:
        column: The column that holds the prompt or the text, if it has none of the usual names.
        columns: The file's name or position for each of our fields, as in `dataset.columns`.
        system: The system message of the chats that have none.
    """

    file: DataFile
    column: str | None = None
    columns: Mapping[str, str | int] | None = None
    system: str | None = None
    images: FileImages = FileImages()


class FileRows:
    """Reads a file as the task of `pipe` needs it. Fields are written by the templates of the model's run, as there."""

    def __init__(self, pipe: Pipeline, source: InputFile) -> None:
        self.pipe = pipe
        self.source = source
        self._columns = dict(source.columns or {})
        self._reward_parser = RowParser("sft")
        self._text_field = "prompt" if hasattr(pipe, "dialogue") else "text"
        if source.column:
            self._columns[self._text_field] = source.column
        wanted = self._input_fields()
        self._templates = {
            field: FieldTemplates({field: text})
            for field, text in pipe.manifest.get("templates", {}).items()
            if field in wanted and not (source.column and field == self._text_field)
        }
        expected = {*wanted, *(name for one in self._templates.values() for name in one.columns)}
        if isinstance(pipe, TextClassificationPipeline):
            expected.update(class_layouts.LABEL_FIELDS)  # They only help to find a header.
        vague = self._reward_parser.names.vague if isinstance(pipe, RewardPipeline) else _VAGUE_FIELDS
        self._names = FieldNames(expected, self._columns, vague, setting=FLAG_COLUMNS)
        self._unused_templates: set[str] = set()

    def __iter__(self) -> Iterator[Row]:
        return read_rows(self.source.file, "", self._names)

    def prepared(self, row: Row) -> object:
        """Return the row as `Pipeline.forward` takes it, or raise the `RowError` that says why it cannot be run."""
        if row.problem:
            raise RowError(row.problem)
        is_object = isinstance(row.fields, Mapping)
        if not is_object and isinstance(self.pipe, RewardPipeline | TextRankingPipeline):
            raise RowError("it should be an object with named fields.")
        fields = self._fields(row.fields) if isinstance(row.fields, Mapping) else {"text": row.fields}
        images = self.source.images
        if images.are_ignored:
            fields = {name: value for name, value in fields.items() if normalize_name(name) not in MEDIA_KEYS}
        elif name := self.pipe.unseen_field(fields):
            raise RowError(f"field '{name}' holds media, and this task takes only text. {_WITHOUT_IMAGES}")
        elif name := self.pipe.misnamed_image_field(fields, (*self._input_fields(), *_ANSWER_FIELDS)):
            raise RowError(
                f"field '{name}' holds an image that the model would not see. Map 'images' to it with --columns. "
                + _WITHOUT_IMAGES
            )
        # A finder keeps all that it has found, so each row has its own.
        folder = str(images.folder or self.source.file.path.parent)
        with finding_with(ImageFinder(folder, images.may_fetch, _FETCH_ADVICE, "--image-folder")):
            return self.pipe.preprocess(self._input(fields), self.pipe.defaults)

    def _input_fields(self) -> tuple[str, ...]:
        if isinstance(self.pipe, RewardPipeline):
            return tuple(self._reward_parser.field_names)
        if isinstance(self.pipe, TextRankingPipeline):
            return *_QUERY_FIELDS, *_DOCUMENT_FIELDS, TITLE, "system"
        if isinstance(self.pipe, TextClassificationPipeline):
            return _CLASS_FIELDS
        if isinstance(self.pipe, SentenceEmbeddingPipeline):
            return *_EMBEDDING_FIELDS, *CONTEXT_FIELDS, TITLE, "sentences_to_compare"
        return *PROMPT_FIELDS, *CONTEXT_FIELDS

    def _fields(self, row: Fields) -> dict[str, Any]:
        """Return the row under our names, with what its templates write in place of the columns that they read."""
        for field, column in (self.source.columns or {}).items():
            if not self._names.is_in_row(field, row):
                raise RowError(f"it has no field {column!r}. Correct --columns.")
        fields = self._names.renamed(row)
        columns = {**row, **fields}
        written: dict[str, str] = {}
        for field, template in self._templates.items():
            found = {name for name in template.columns if find_column(columns, name)}
            if found or not template.columns:
                written |= template.written(columns)
                taken = taken_by_templates(fields, found, self._templates)
                fields = {name: value for name, value in fields.items() if name not in taken}
            elif field not in self._unused_templates:
                self._unused_templates.add(field)
                warn(
                    f"in training, '{field}' was written as {template.sources[field]!r:.200}. These rows have none of "
                    "its columns, and so are run as they stand."
                )
        return fields | written

    def _input(self, fields: Fields) -> object:
        if isinstance(self.pipe, RewardPipeline):
            return self._answer_to_score(fields)
        if isinstance(self.pipe, TextRankingPipeline):
            return _documents_to_rank(fields)
        if isinstance(self.pipe, TextClassificationPipeline):
            self._first_field(fields, [names[0] for names in class_layouts.INPUT_FIELDS])
            return fields
        if isinstance(self.pipe, SentenceEmbeddingPipeline):
            return _text_to_embed(fields, self._first_field(fields, list(_EMBEDDING_FIELDS)))
        name = self._first_field(fields, list(PROMPT_FIELDS))
        dialogue = read_prompt(fields, name)
        if self.source.column is None and (left_out := material_left_out(fields, dialogue)):
            raise RowError(
                f"the model would not see its field '{left_out[0]}'. Put that text into '{name}' or 'context'. To "
                f"answer without it, add --column {name}."
            )
        of_prompt = {key: value for key, value in fields.items() if key not in REJECTED_IMAGE_FIELDS}
        return self._prompt(with_own_images(of_prompt, dialogue), name)

    def _images_field(self, dialogue: object) -> dict[str, object]:
        """Return the field that gives the pipeline a dialogue's images, or refuse a row that would lose them."""
        if not isinstance(dialogue, Dialogue):
            return {}
        sees = self.pipe.image_processor is not None
        if dialogue.images and not sees:
            raise RowError(f"it has an image, and this model sees none. {_WITHOUT_IMAGES}")
        if dialogue.images:
            return {"images": list(dialogue.images)}
        if sees and has_marks(dialogue) and not self.source.images.are_ignored:
            raise RowError(
                "it marks the place of an image, and has none. List it in 'images', or map that field to its column "
                f"with --columns. {_WITHOUT_IMAGES}"
            )
        return {}

    def _first_field(self, fields: Fields, usual: list[str]) -> str:
        column = self.source.column
        name = next((name for name in ([self._text_field] if column else usual) if fields.get(name) is not None), None)
        if name is None:
            raise RowError(f"it has no field {column or ' or '.join(usual)}. Name the right one in --column.")
        return name

    def _answer_to_score(self, fields: Fields) -> object:
        if {"chosen", "rejected"} <= fields.keys():
            raise RowError("it is a pair. Give each answer a row of its own, with 'prompt' and 'completion'.")
        answers: Any = self._reward_parser(fields)
        # A row of plain text has neither, and the pipeline then says what it needs.
        return {name: getattr(answers[0], name, None) for name in ("messages", "tools")} | self._images_field(
            answers[0]
        )

    def _prompt(self, dialogue: Dialogue, name: str) -> object:
        messages: list[Message] = dialogue.messages
        if not any(message["content"].strip() for message in messages if message["role"] != "system"):
            raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
        images = self._images_field(dialogue)
        if not isinstance(self.pipe, ChatPipeline):
            if len(messages) > 1 and not dialogue.from_text:
                raise RowError("it holds a chat, and the task is text-generation. Use a chat model, with --task chat.")
            text = "\n".join(message["content"] for message in messages)
            return {"text": text, **images} if images else text
        if self.source.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.source.system}, *messages]
        options = dialogue.template_options
        return {"messages": messages, "tools": dialogue.tools, "chat_template_kwargs": options, **images}


def _documents_to_rank(fields: Fields) -> object:
    query = fields.get(first_filled(fields, _QUERY_FIELDS) or "")
    name = first_filled(fields, _DOCUMENT_FIELDS)
    if not (query and name):
        raise RowError("it needs a 'query', and the list of 'documents' to score. Add or rename them.")
    documents = document_in(fields, name, str(query))
    return {"source_sentence": query, "sentences_to_compare": documents, "system": fields.get("system")}


def _text_to_embed(fields: Fields, name: str) -> object:
    if name in _QUERY_FIELDS:
        return {"source_sentence": fields[name], "sentences_to_compare": fields.get("sentences_to_compare")}
    if TITLE in fields:
        return {TITLE: fields[TITLE], "text": fields[name]}
    return read_document(fields[name], name)
