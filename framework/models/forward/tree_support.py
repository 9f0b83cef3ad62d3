"""What a model's config says about token trees. These are the cases that a check on short sequences would miss."""

from framework.core import ModelConfig
from framework.models.patches.sparse import SparsePart

# Attention over all earlier tokens or over a window, recurrent mixers, and layers that treat each token alone.
_TREE_LAYER_TYPES = {
    *("attention", "full_attention", "sliding_attention"),
    *("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"),
    *("mlp", "moe"),
}
_INDEXED = "indexed_attention"
# What these attend to depends on a token's place in its sequence, in ways that a short sequence does not show.
_SPARSE_LAYER_TYPES = {_INDEXED, "chunked_attention", "compressed_sparse_attention", "heavily_compressed_attention"}


def why_no_tree(config: ModelConfig) -> str | None:
    """Return why a model with this text config cannot take a tree, or None."""
    # An unknown kind of attention may equal full attention on a short probe, so it is ruled out by name.
    if kinds := _layer_types(config) - _TREE_LAYER_TYPES - _SPARSE_LAYER_TYPES:
        return f"it has {' and '.join(sorted(kinds))} layers"
    return None


def sparse_parts(config: ModelConfig) -> list[SparsePart | None]:
    """Return the parts of the model's attention that may be unfolded for a tree, the fastest first, or only None."""
    kinds = _layer_types(config) & _SPARSE_LAYER_TYPES
    counts_places = getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False)
    if counts_places or kinds - {_INDEXED}:
        return ["attention"]
    return ["indexer", "attention"] if kinds else [None]


def _layer_types(config: ModelConfig) -> set[str]:
    return set(getattr(config, "layer_types", None) or [])


def why_no_batch(config: ModelConfig, longest: int) -> str | None:
    """Return why sequences of up to `longest` tokens would change one another even in a padded batch, or None."""
    switch = rope_switch(config)
    if switch is not None and longest > switch:
        return f"one of over {switch:,} tokens changes the positions of its whole batch"
    # Doge's repeated tokens have equal scores, and how its top-k breaks such ties depends on the batch's width.
    budget = getattr(config, "keep_window_size", None)
    if budget and longest > budget:
        return f"past its budget of {budget:,} keys, padding changes which ones its attention keeps"
    return None


def groups_keys_by_column(config: ModelConfig) -> bool:
    """Return whether an indexer selects blocks of a batch's columns, which left padding shifts against the tokens."""
    return _INDEXED in _layer_types(config) and bool(getattr(config, "index_block_size", None))


def rope_switch(config: ModelConfig) -> int | None:
    """Return the length past which LongRoPE rotates every token of a batch differently, if the model uses it."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None
