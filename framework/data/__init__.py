"""Files to rows, rows to dialogues, dialogues to tokens, tokens to batches."""

from framework.data.batch import Batch, cut_batch
from framework.data.dataset import Dropped, Example, TokenizedSet, tokenize_rows
from framework.data.dialogue import Dialogue, Document, RowError
from framework.data.encoder import Encoder, TokenSequence
from framework.data.layouts import LAYOUTS
from framework.data.parser import Layout, RowParser
from framework.data.reader import Row, find_files, read_rows
from framework.data.sampler import Sampler

__all__ = [
    "LAYOUTS",
    "Batch",
    "Dialogue",
    "Document",
    "Dropped",
    "Encoder",
    "Example",
    "Layout",
    "Row",
    "RowError",
    "RowParser",
    "Sampler",
    "TokenSequence",
    "TokenizedSet",
    "cut_batch",
    "find_files",
    "read_rows",
    "tokenize_rows",
]
