"""Runs a pipeline over a file's rows, and writes each row again with its result, as JSON Lines."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from framework.config.recipe import differences
from framework.core import DataError, UserError, bullets, say
from framework.core.files import checksum
from framework.core.partial_output import PartialOutput, json_line
from framework.core.progress import ProgressBar
from framework.core.runtime import distributed
from framework.data import Row, RowError
from framework.data.image_records import ImageRecorder, data_url, media_type
from framework.data.readers.row import WrittenFloat
from framework.models import fingerprint
from framework.pipelines.base import Pipeline
from framework.pipelines.file_rows import FileRows, InputFile
from framework.pipelines.text import TextGenerationPipeline, seed_parts

ROWS_AT_ONCE = 512
DEFAULT_SEED = 42
# Of the images that the rows of one batch hold, counted once for each line that repeats them.
MOST_IMAGE_BYTES = 2**27
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


@dataclass(frozen=True)
class FileJob:
    """What `espalier infer --input` is asked to do.

    Attributes:
        output: The file to write. Without one, the lines go to stdout.
        samples: The number of answers to each row, if each line is to say which of them it holds.
        batch_size: The results that each rank computes before any are written.
    """

    source: InputFile
    output: Path | None = None
    samples: int | None = None
    batch_size: int = ROWS_AT_ONCE
    may_overwrite: bool = False


def run_over_file(load_pipeline: Callable[[], Pipeline], job: FileJob) -> None:
    """Check every row, and then run them all. A partial output of the same job is continued. All ranks call it."""
    if job.output is None:
        _Run(load_pipeline(), job).finish(0, _print_lines)
        return
    output = PartialOutput(job.output, job.may_overwrite, "infer")
    with distributed.entered_on_main(output.claimed()) as saved:
        run = _Run(load_pipeline(), job)
        # Hashing the model takes time, and a job of one batch is never half done.
        settings = run.settings() if saved or run.row_count > run.rows_at_once else None
        done = saved["rows"] if saved and _is_same_job(saved, settings, output) else 0
        if done:
            say(f"going on after {done:,} rows of {output.lines}")
        else:
            output.start_anew()

        def append(lines: Sequence[str], rows: int) -> None:
            output.append(lines, {"rows": rows, "is_finished": rows == run.row_count, "settings": settings})

        run.finish(done, append)
        distributed.run_on_main(output.finish)


class _Run:
    """Divides the rows among the ranks. A row's draws follow from the seed, its number and the sample's alone."""

    def __init__(self, pipe: Pipeline, job: FileJob) -> None:
        self.pipe = pipe
        self.job = job
        self.samples = job.samples or 1
        self.options = dict(pipe.defaults)
        self.seed: tuple[int, ...] | None = None
        if isinstance(pipe, TextGenerationPipeline):
            self.seed = seed_parts(self.options.pop("seed", DEFAULT_SEED))
            if self.samples > 1 and not pipe.draws_samples(self.options):
                raise UserError("--samples: this decoding is greedy, so all would be equal. Add temperature=0.7.")
        elif job.samples:
            raise UserError("--samples: this model generates nothing, so a row has one result. Remove it.")
        self.rows = FileRows(pipe, job.source)
        self.rows_at_once = max(1, job.batch_size // self.samples) * distributed.world_size()
        self._first_batch: dict[int, object] = {}
        # The sum of a hash of each row's images, which no division among ranks changes.
        self._images_hash = 0
        self.row_count = self._check_rows()

    def settings(self) -> dict[str, Any]:
        """Return all that decides the results, as JSON values."""
        source = self.job.source
        generation = getattr(self.pipe.model, "generation_config", None)
        settings = {
            "the content of --input": checksum(source.file.path),
            "--encoding": source.file.encoding,
            "--sheet": source.file.sheet,
            **{f"--{name}": value for name, value in asdict(source).items() if name not in ("file", "images")},
            "--samples": self.job.samples,
            "--seed": self.seed,
            "--task": type(self.pipe).__name__,
            "--precision": self.pipe.runtime.precision,
            "the options": json.dumps(self.options, sort_keys=True, default=str),
            "the model": fingerprint(self.pipe.model).whole,
            "the model's chat template": self.pipe.tokenizer.chat_template,
            "the model's settings": str([self.pipe.manifest, generation and generation.to_diff_dict()]),
        }
        if self._images_hash and (vision := self.pipe.packed.vision):
            settings["the images of --input"] = f"{self._images_hash % 2**64:016x}"
            settings["the model's image towers"] = vision.weights_hash
            settings["--image-options, or the model's processor"] = vision.processor.settings
        return json.loads(json.dumps(settings))

    def finish(self, done: int, write: Callable[[Sequence[str], int], None]) -> None:
        """Run the rows after the first `done`. `write` gets each batch's lines, and the number of rows done by then."""
        remaining = islice(enumerate(self.rows), done, None)
        with ProgressBar("infer", self.row_count, done) as bar:
            while batch := list(islice(remaining, self.rows_at_once)):
                lines = [line for of_row in distributed.map_across_ranks(self._lines, batch) for line in of_row]
                done += len(batch)
                distributed.run_on_main(partial(write, lines, done))
                bar.advance(len(batch))

    def _check_rows(self) -> int:
        """Return the number of rows, or raise one error that names all the bad ones."""
        problems = []
        count = 0
        for index, row in enumerate(self.rows):
            count += 1
            if index % distributed.world_size() != distributed.rank():
                continue
            try:
                prepared = self.rows.prepared(row)
            except RowError as error:
                problems.append((index, f"{row.place}: {error}"))
                continue
            self._account_for_images(index, prepared)
            if index < self.rows_at_once:
                self._first_batch[index] = prepared
        hashes, batch_rows = zip(*distributed.gather((self._images_hash, self.rows_at_once)), strict=True)
        self._images_hash = sum(hashes)
        self.rows_at_once = min(batch_rows)
        texts = [text for _, text in sorted(one for of_rank in distributed.gather(problems) for one in of_rank)]
        if texts:
            raise DataError(f"{len(texts):,} of {count:,} rows cannot be run:\n{bullets(texts)}")
        if not count:
            raise DataError(f"{self.job.source.file} has no rows. Add some.")
        return count

    def _account_for_images(self, index: int, prepared: object) -> None:
        """Add a row's images to their hash, and make batches small enough to hold such rows."""
        pictures = [image.picture for image in self.pipe.images_of(prepared)]
        if pictures:
            digests = str([index, *(picture.digest for picture in pictures)])
            self._images_hash += int(hashlib.sha256(digests.encode()).hexdigest(), 16)
        if held := self.samples * sum(len(picture.data or b"") for picture in pictures):
            self.rows_at_once = min(self.rows_at_once, max(distributed.world_size(), MOST_IMAGE_BYTES // held))

    def _lines(self, rows: Sequence[tuple[int, Row]]) -> list[list[str]]:
        """Return the lines of each of these numbered rows."""
        inputs = [self._prepared(index, row) for index, row in rows]
        options = dict(self.options)
        if self.seed is not None:
            options["seed"] = [(*self.seed, index, sample) for index, _ in rows for sample in range(self.samples)]
        repeated = [one for one in inputs for _ in range(self.samples)]
        results = iter(self.pipe.forward(repeated, options) if rows else ())
        marks = [{"sample": sample} if self.job.samples else {} for sample in range(1, self.samples + 1)]
        recorder = ImageRecorder(most_thumbnails=0)
        starts = (
            {"input": _as_written(row.fields), **recorder.field(self.pipe.images_of(one))}
            for (_, row), one in zip(rows, inputs, strict=True)
        )
        return [[json_line({**start, **mark, **next(results)}) for mark in marks] for start in starts]

    def _prepared(self, index: int, row: Row) -> object:
        if index in self._first_batch:
            return self._first_batch.pop(index)
        try:
            return self.rows.prepared(row)
        except RowError as error:
            raise DataError(f"{row.place}: {error} The file has changed since it was checked.") from None


def _as_written(value: object) -> object:
    """Return a row's value as its file shows it. What is no number in JSON, such as 007 or Infinity, becomes text."""
    if isinstance(value, Mapping):
        return {name: _as_written(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_written, value))
    if isinstance(value, bytes) and media_type(value):
        return data_url(value)
    if not isinstance(value, float):
        return value
    text = value.text if isinstance(value, WrittenFloat) else json.dumps(value)
    return json.loads(text) if math.isfinite(value) and _JSON_NUMBER.fullmatch(text) else text


def _is_same_job(saved: Mapping[str, Any], settings: Mapping[str, Any] | None, output: PartialOutput) -> bool:
    """Return whether the saved rows are this job's. Those of another may only be replaced on request."""
    if saved["settings"] is None:  # A job of one batch was killed while its output got its name.
        changes = ["their settings, which are not known"]
    else:
        changes = [str(change) for change in differences(saved["settings"], settings)]
    if changes and not output.may_overwrite:
        raise UserError(
            f"'{output.lines}' holds {saved['rows']:,} rows of a job that differs in:\n{bullets(changes)}\n"
            "Change these back to go on, or start anew with --overwrite."
        )
    return not changes


def _print_lines(lines: Sequence[str], rows: int) -> None:
    print("".join(lines), end="", flush=True)
