"""Runs a pipeline over a file's rows, and writes each row again with its result."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from framework.core.errors import DataError, bullets
from framework.core.files import writing
from framework.core.progress import ProgressBar
from framework.data import Row, RowError, read_rows
from framework.data.layouts.dialogue import Message, read_text
from framework.data.layouts.dialogue_layouts import PROMPT_FIELDS, read_prompt
from framework.data.readers.row import FieldNames
from framework.pipelines import ChatPipeline, Pipeline, SentenceEmbeddingPipeline

_TO_EMBED = "source_sentence", "text", "query", "anchor", "sentence", "sentence1"
_OTHERS = "system", "history", "input", "tools", "chat_template_kwargs", "sentences_to_compare"


def run_over_file(
    pipe: Pipeline, opening: list[Message], file: Path, column: str | None, output: Path | None, size: int
) -> None:
    """Every row is checked before the first is run. Results are written as they come, so a stop loses none."""
    wanted = _TO_EMBED if isinstance(pipe, SentenceEmbeddingPipeline) else PROMPT_FIELDS
    first = "text" if isinstance(pipe, SentenceEmbeddingPipeline) else "prompt"
    names = FieldNames((*wanted, *_OTHERS), {first: column} if column else {})

    def prepared() -> Iterator[tuple[Row, Any]]:
        for row in read_rows(file, "", names):
            try:
                if row.problem:
                    raise RowError(row.problem)
                fields = names.renamed(row.fields) if isinstance(row.fields, Mapping) else {"text": row.fields}
                name = next((name for name in ([first] if column else wanted) if fields.get(name) is not None), None)
                if name is None:
                    raise RowError(f"it has no field {column or ' or '.join(wanted)}. Name the right one in --column.")
                yield row, pipe.preprocess(_input(pipe, opening, fields, name), pipe.defaults)
            except RowError as error:
                yield row, error

    problems, total = [], 0
    for row, one in prepared():
        total += 1
        problems += [f"{row.place}: {one}"] * isinstance(one, RowError)
    if problems:
        raise DataError(f"{len(problems):,} of {total:,} rows cannot be run:\n{bullets(problems)}")
    if not total:
        raise DataError(f"{file} has no rows. Add some.")
    remaining = prepared()
    with ExitStack() as stack, ProgressBar("infer", total) as bar:
        out = None if output else sys.stdout
        while batch := list(islice(remaining, size)):
            results = pipe.forward([one for _, one in batch], pipe.defaults)
            lines = ({"input": row.fields, **result} for (row, _), result in zip(batch, results, strict=True))
            with writing(output, "Name another file.") if output else nullcontext():
                if output and out is None:  # Only now, so that a wrong option leaves no empty file.
                    out = stack.enter_context(output.open("x", encoding="utf-8", errors="backslashreplace"))
                print(
                    *(json.dumps(line, ensure_ascii=False, default=_plain) for line in lines),
                    sep="\n",
                    file=out,
                    flush=True,
                )
            bar.advance(len(batch))


def _input(pipe: Pipeline, opening: list[Message], fields: Mapping[str, Any], name: str) -> Any:
    if isinstance(pipe, SentenceEmbeddingPipeline):
        if name in ("source_sentence", "query", "anchor"):
            return {"source_sentence": fields[name], "sentences_to_compare": fields.get("sentences_to_compare")}
        return read_text(fields[name], name)
    dialogue = read_prompt(fields, name)
    if not any(message["content"].strip() for message in dialogue.messages if message["role"] != "system"):
        raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
    if not isinstance(pipe, ChatPipeline):
        if len(dialogue.messages) > 1 and not dialogue.from_text:
            raise RowError("it holds a chat, and the task is text-generation. Use a chat model, with --task chat.")
        return "\n".join(message["content"] for message in dialogue.messages)
    messages = dialogue.messages if dialogue.messages[0]["role"] == "system" else opening + dialogue.messages
    return {"messages": messages, "tools": dialogue.tools, "chat_template_kwargs": dialogue.template_options}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
