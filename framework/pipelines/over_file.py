"""Runs a pipeline over a file's rows, and writes each row again with its result, as JSON Lines."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from framework.core import DataError, bullets
from framework.core.files import writing
from framework.core.progress import ProgressBar
from framework.data import Dialogue, Row, RowError, RowParser, read_rows
from framework.data.layouts.dialogue_layouts import CONTEXT_FIELDS, PROMPT_FIELDS, read_prompt
from framework.data.layouts.messages import Message
from framework.data.layouts.unread import material_left_out
from framework.data.layouts.values import first_filled, read_text
from framework.data.readers.row import FieldNames
from framework.pipelines import ChatPipeline, Pipeline, RewardPipeline, SentenceEmbeddingPipeline, TextRankingPipeline

ROWS_AT_ONCE = 512
_EMBEDDING_FIELDS = "source_sentence", "text", "query", "anchor", "sentence", "sentence1"
_QUERY_FIELDS = "source_sentence", "query", "anchor"
_DOCUMENT_FIELDS = "sentences_to_compare", "documents", "docs", "document", "passage"
_VAGUE_FIELDS = *CONTEXT_FIELDS, "conversation", "contents"
_CONTEXT_FIELDS = *CONTEXT_FIELDS, "sentences_to_compare"


def run_over_file(
    pipe: Pipeline, system_messages: list[Message], file: Path, column: str | None, output: Path | None, batch_size: int
) -> None:
    """Run `pipe` on every row of `file`, and write the results to the new file `output`, or else to stdout.

    Every row is checked before the first is run. Results are written as they come, so an interruption loses none.
    """
    row_count = _check_rows(file, _preprocess_rows(pipe, system_messages, file, column))
    remaining = _preprocess_rows(pipe, system_messages, file, column)
    with ExitStack() as stack, ProgressBar("infer", row_count) as bar:
        stream = None
        while batch := list(islice(remaining, batch_size)):
            results = pipe.forward([prepared for _, prepared in batch], pipe.defaults)
            text = "\n".join(_json_line(row, result) for (row, _), result in zip(batch, results, strict=True))
            if output is None:
                print(text, flush=True)
            else:
                with writing(output, "Name another file."):
                    if stream is None:  # The file is opened late, so that a wrong option leaves no empty file.
                        stream = stack.enter_context(output.open("x", encoding="utf-8", errors="backslashreplace"))
                    print(text, file=stream, flush=True)
            bar.advance(len(batch))


def _check_rows(file: Path, rows: Iterator[tuple[Row, object]]) -> int:
    """Return the number of rows, or raise one error that names all the bad ones."""
    problems = []
    row_count = 0
    for row, prepared in rows:
        row_count += 1
        if isinstance(prepared, RowError):
            problems.append(f"{row.place}: {prepared}")
    if problems:
        raise DataError(f"{len(problems):,} of {row_count:,} rows cannot be run:\n{bullets(problems)}")
    if not row_count:
        raise DataError(f"{file} has no rows. Add some.")
    return row_count


def _preprocess_rows(
    pipe: Pipeline, system_messages: list[Message], file: Path, column: str | None
) -> Iterator[tuple[Row, object]]:
    """Yield each row with its preprocessed input, or with the `RowError` that says why it cannot be run."""
    if isinstance(pipe, RewardPipeline | TextRankingPipeline):
        yield from _rows_to_score(pipe, file)
        return
    embeds = isinstance(pipe, SentenceEmbeddingPipeline)
    input_fields = _EMBEDDING_FIELDS if embeds else PROMPT_FIELDS
    column_field = "text" if embeds else "prompt"  # The field that --column is read as.
    names = FieldNames((*input_fields, *_CONTEXT_FIELDS), {column_field: column} if column else {}, _VAGUE_FIELDS)
    candidates = [column_field] if column else input_fields
    for row in read_rows(file, "", names):
        try:
            if row.problem:
                raise RowError(row.problem)
            fields = names.renamed(row.fields) if isinstance(row.fields, Mapping) else {"text": row.fields}
            name = next((name for name in candidates if fields.get(name) is not None), None)
            if name is None:
                raise RowError(
                    f"it has no field {column or ' or '.join(input_fields)}. Name the right one in --column."
                )
            if embeds:
                pipeline_input = _embedding_input(fields, name)
            else:
                dialogue = read_prompt(fields, name)
                if column is None:
                    _require_whole_prompt(fields, dialogue, name)
                pipeline_input = _generation_input(pipe, system_messages, dialogue, name)
            yield row, pipe.preprocess(pipeline_input, pipe.defaults)
        except RowError as error:
            yield row, error


def _rows_to_score(pipe: Pipeline, file: Path) -> Iterator[tuple[Row, object]]:
    """Do the same for a reward model, which takes SFT's rows, or a reranker, which takes a query and documents."""
    parser = RowParser("sft")
    names = parser.names if isinstance(pipe, RewardPipeline) else FieldNames((*_QUERY_FIELDS, *_DOCUMENT_FIELDS), {})
    for row in read_rows(file, "", names):
        try:
            if row.problem or not isinstance(row.fields, Mapping):
                raise RowError(row.problem or "it should be an object with named fields.")
            if isinstance(pipe, RewardPipeline):
                if {"chosen", "rejected"} <= row.fields.keys():
                    raise RowError("it is a pair. Give each answer a row of its own, with 'prompt' and 'completion'.")
                answers: Any = parser(row.fields)
                # A row of plain text has neither, and the pipeline then says what it needs.
                one = {name: getattr(answers[0], name, None) for name in ("messages", "tools")}
            else:
                fields = names.renamed(row.fields)
                query = fields.get(first_filled(fields, _QUERY_FIELDS) or "")
                documents = fields.get(first_filled(fields, _DOCUMENT_FIELDS) or "")
                if not (query and documents):
                    raise RowError("it needs a 'query', and the list of 'documents' to score. Add or rename them.")
                one = {"source_sentence": query, "sentences_to_compare": documents}
            yield row, pipe.preprocess(one, pipe.defaults)
        except RowError as error:
            yield row, error


def _embedding_input(fields: Mapping[str, Any], name: str) -> object:
    if name in _QUERY_FIELDS:
        return {"source_sentence": fields[name], "sentences_to_compare": fields.get("sentences_to_compare")}
    return read_text(fields[name], name)


def _require_whole_prompt(fields: Mapping[str, Any], dialogue: Dialogue, name: str) -> None:
    if left_out := material_left_out(fields, dialogue):
        raise RowError(
            f"the model would not see its field '{left_out[0]}'. Put that text into '{name}' or 'context'. To answer "
            f"without it, add --column {name}."
        )


def _generation_input(pipe: Pipeline, system_messages: list[Message], dialogue: Dialogue, name: str) -> object:
    messages = dialogue.messages
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
    if not isinstance(pipe, ChatPipeline):
        if len(messages) > 1 and not dialogue.from_text:
            raise RowError("it holds a chat, and the task is text-generation. Use a chat model, with --task chat.")
        return "\n".join(message["content"] for message in messages)
    if messages[0]["role"] != "system":  # A row's system message wins over --system.
        messages = system_messages + messages
    return {"messages": messages, "tools": dialogue.tools, "chat_template_kwargs": dialogue.template_options}


def _json_line(row: Row, result: dict[str, Any]) -> str:
    return json.dumps({"input": row.fields, **result}, ensure_ascii=False, default=_to_serializable)


def _to_serializable(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
