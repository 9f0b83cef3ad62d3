"""Tiny models with sparse or chunked attention, whose budgets are shorter than the tests' rows."""

import functools
import inspect
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from tests.support import tiny

TOOLS = str(Path(__file__).resolve().parents[2] / "tools")
SMALL_BUDGETS = {"index_topk": 8, "indexer_budget": 8, "attention_chunk_size": 8, "floor_scale": 8}
SETTINGS = {**SMALL_BUDGETS, "max_position_embeddings": 512}


def model(model_type):
    """The model sweep's tiny model of this type."""
    with mock.patch.object(sys, "path", [TOOLS, *sys.path]):
        from model_sweep.shrink import tiny_config, tiny_model

    config = tiny_config(model_type)
    for name, value in SETTINGS.items():
        if hasattr(config, name):
            setattr(config, name, value)
    return tiny_model(model_type, config).eval()


def save(folder, model_type):
    model(model_type).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def stock_ties(plain):
    """Inside the block, the model's indexers run transformers' own selection, with its stable order."""
    file = sys.modules[type(plain).__module__]
    if not hasattr(file, "select_topk_indices"):
        return nullcontext()
    stable = functools.partial(inspect.unwrap(file.select_topk_indices), deterministic=True)
    return mock.patch.object(file, "select_topk_indices", stable)
