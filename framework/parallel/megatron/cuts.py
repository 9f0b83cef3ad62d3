"""Decides whether and where a model's layers can be cut into pipeline stages. It needs no weights."""

import math

from torch import nn

from framework.core import Model
from framework.models import base_model_of
from framework.models.layers import layer_list

# transformers has no pipeline plan for these, but their layers pass one another nothing besides the hidden states.
_CUTTABLE_WITHOUT_PLAN = {"gpt2", "granitemoehybrid", "lfm2", "nemotron_h", "qwen3_vl_text"}


def has_per_layer_embeddings(model: Model) -> bool:
    """Return whether each layer also gets an input of its own from the embeddings, as in Gemma 4."""
    return bool(getattr(base_model_of(model).config.get_text_config(), "hidden_size_per_layer_input", 0))


def why_not_cut(model: Model, stages: int) -> str | None:
    """Return why `model` cannot be cut into this many stages, or None if it can."""
    if stages == 1:
        return None
    config = base_model_of(model).config.get_text_config()
    layers = list(layer_list(model) or [])
    if not config.base_model_pp_plan and config.model_type not in _CUTTABLE_WITHOUT_PLAN:
        return "transformers does not say that this model can be cut into stages."
    if getattr(config, "altup_num_inputs", 0):
        return "this model's layers pass on several hidden states for each token, and a stage can send only one."
    if stages > len(layers):
        return f"{stages} stages need as many layers, and the model has {len(layers)}."
    most = len(_stage_ends(layers))
    if stages > most:
        group = _sharing_keys(layers)
        return (
            f"layers {group[0]} to {group[-1]} share their keys and values, so they must be on one stage. "
            f"That leaves at most {most} stages, and this layout has {stages}."
        )
    return None


def stage_spans(layers: list[nn.Module], stages: int) -> list[range]:
    """Return the layer indices of each stage, as evenly as the layers that share keys allow."""
    spans = []
    start = 0
    for later_stages in reversed(range(stages)):
        ends = [end for end in _stage_ends(layers) if end > start]
        # The head costs about as much as a layer, so earlier stages get the layers that are left over.
        even_end = start + math.ceil((len(layers) - start) / (later_stages + 1))
        _, end = min((abs(end - even_end), end) for end in ends[: len(ends) - later_stages])
        spans.append(range(start, end))
        start = end
    return spans


def _stage_ends(layers: list[nn.Module]) -> list[int]:
    """Return the indices before which a stage may end."""
    inside_group = _sharing_keys(layers)[1:]
    return [end for end in range(1, len(layers) + 1) if end not in inside_group]


def _sharing_keys(layers: list[nn.Module]) -> range:
    """Return the indices from the first layer that keeps its keys for later layers to the last that uses such keys."""

    def marked(flag: str) -> list[int]:
        return [i for i, layer in enumerate(layers) if any(getattr(part, flag, False) for part in layer.modules())]

    users = marked("is_kv_shared_layer")
    return range(min(marked("store_full_length_kv"), default=0), users[-1] + 1) if users else range(0)
