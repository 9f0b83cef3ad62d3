"""Takes a row from its file to a micro-batch.

1. `readers/` read a file into `Row`s, which are records of named fields.
2. `layouts/` recognise a row's fields, and read them into `Dialogue`s, `Document`s or `Texts`.
3. `tokens/` turn those into an `Example`, which is a tokenized row, and cache the result. `dataset.py` joins the
   examples into a `TokenizedSet`, which holds them as `Rows`: a lazy sequence of `Example`, and never of `Row`.
4. `global_batches.py` draws each step's global batch, and `batch.py` splits it across ranks and into micro-batches.
"""

from framework.data.batch import Batch, TokenBudget, cut_batch, deal_rows
from framework.data.counts import DataCounts, LeftOut, SetCounts
from framework.data.dataset import TokenizedSet, tokenize_sources
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.global_batches import GlobalBatches
from framework.data.layouts import (
    class_layouts,  # noqa: F401  (They register themselves.)
    dialogue_layouts,  # noqa: F401  (They register themselves.)
    text_layouts,  # noqa: F401  (They register themselves.)
)
from framework.data.layouts.dialogue import Dialogue, Document, Texts, Verbatim
from framework.data.layouts.messages import read_messages
from framework.data.layouts.parser import LAYOUTS, Layout, RowParser
from framework.data.layouts.values import RowError, read_number, read_text
from framework.data.prompts import ColumnUse, PromptParser
from framework.data.readers.files import read_rows
from framework.data.readers.row import Row
from framework.data.rows import Rows
from framework.data.run_data import RunData
from framework.data.targets import Feedback, Targets, TextRelations
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.prompt_encoder import PromptEncoder
from framework.data.tokens.text_encoder import TextEncoder, TextFormat
from framework.data.tokens.tokenizing import RowEncoder

__all__ = [
    "LAYOUTS",
    "Batch",
    "ColumnUse",
    "DataCounts",
    "Dialogue",
    "Document",
    "Encoder",
    "Example",
    "Feedback",
    "GlobalBatches",
    "Layout",
    "LeftOut",
    "PromptEncoder",
    "PromptParser",
    "Row",
    "RowEncoder",
    "RowError",
    "RowFlag",
    "RowParser",
    "Rows",
    "RunData",
    "SetCounts",
    "Targets",
    "TextEncoder",
    "TextFormat",
    "TextRelations",
    "Texts",
    "TokenBudget",
    "TokenSequence",
    "TokenizedSet",
    "Verbatim",
    "cut_batch",
    "deal_rows",
    "read_messages",
    "read_number",
    "read_rows",
    "read_text",
    "tokenize_sources",
]
