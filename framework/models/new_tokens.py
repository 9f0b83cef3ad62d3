"""Adds special tokens to a tokenizer, and gives them embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from framework.core import BaseModel, Tokenizer
from framework.models.lora import HAS_RESIZED_EMBEDDINGS

_ROWS_AT_ONCE = 4096


class NewTokens(NamedTuple):
    """The `ids` of the tokens of `model.new_tokens`. Those below `first_added` were in the vocabulary already."""

    ids: tuple[int, ...]
    first_added: int


def add_to_tokenizer(tokenizer: Tokenizer, tokens: Sequence[str]) -> NewTokens:
    """Make each of `tokens` one token. One that the tokenizer has among its added tokens stays as it is."""
    from transformers import AddedToken

    first_added = max(tokenizer.get_vocab().values()) + 1
    known = tokenizer.get_added_vocab()
    added = [AddedToken(token, special=True, normalized=False) for token in tokens if token not in known]
    tokenizer.add_tokens(added, special_tokens=True)
    return NewTokens(tuple(dict.fromkeys(tokenizer.convert_tokens_to_ids(list(tokens)))), first_added)


@torch.no_grad()
def add_to_model(model: BaseModel, tokens: NewTokens) -> None:
    """Start each added token at the mean of the other rows, which changes the model's predictions least.

    The matrices grow only if they have no spare rows. Nothing is drawn at random, so all ranks and runs agree.
    """
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in layer.parameters(recurse=False):  # The others may stay mapped in their files' dtype.
            parameter.data = parameter.data.to(torch.float32, copy=True)
    added = [token for token in tokens.ids if token >= tokens.first_added]
    if not added:
        return
    rows = model.get_input_embeddings().num_embeddings
    if max(added) >= rows:
        with torch.random.fork_rng([]):
            model.resize_token_embeddings(max(added) + 1, mean_resizing=False)
        HAS_RESIZED_EMBEDDINGS.set(model, True)
    known = min(rows, tokens.first_added)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in layer.parameters(recurse=False):
            # In fp64, the order of the sum does not show in fp32.
            sums = torch.stack([part.double().sum(0) for part in parameter[:known].split(_ROWS_AT_ONCE)])
            parameter[added] = parameter[rows:] = (sums.sum(0) / known).float()
