"""Compiling is slow, so only some layers are compiled. These tests show that they stand for all the others."""

import pytest
import torch

from framework.core.runtime.device import DTYPES
from framework.ops.attention import candidates
from framework.ops.attention_flex_tiles import fitting_tiles
from tests.devices.kernels_fit import CASES
from tests.ops.test_kernels import pretend_to_have
from tests.simulator.cards import CARDS
from tests.support import families, real_layers, sentences, tiny

LAYERS = real_layers.distinct_layers()


def test_every_family_that_we_test_has_its_published_layers():
    tested = {*tiny.FAMILIES, *families.TEXT_ONLY, *families.MULTIMODAL, *sentences.FAMILIES}
    assert tested == real_layers.LAYERS.keys() | real_layers.WITHOUT_TREE


def takes_flex(layer, dtype):
    choices = candidates("cuda", dtype, layer.features())
    return bool(choices) and choices[0].name == "flex"


def bytes_of_a_head(layer, dtype):
    """The kernels round a head's size up to a power of two."""
    return dtype.itemsize << (layer.width - 1).bit_length()


def compiled_layers(card, precision):
    cases = [name.split(":") for name in CASES[card] if name.startswith("flex:")]
    return [LAYERS[name] for _, name, its_precision in cases if its_precision == precision]


@pytest.mark.parametrize("card", CASES)
def test_the_widest_layer_that_gets_each_of_a_cards_tiles_is_compiled(card, monkeypatch):
    pretend_to_have(card, monkeypatch)

    def demand(layer, dtype):
        tiles = fitting_tiles(dtype, layer.width)[0]
        # torch's own tiles differ for each size.
        return tiles, layer.width if tiles.forward is None else None

    half = CARDS[card].half_precision
    dtype = DTYPES[half]
    for layer in LAYERS.values():
        if takes_flex(layer, dtype):
            alike = [other for other in compiled_layers(card, half) if demand(other, dtype) == demand(layer, dtype)]
            assert any(bytes_of_a_head(other, dtype) >= bytes_of_a_head(layer, dtype) for other in alike), layer


@pytest.mark.parametrize("card", ["4090", "t4"])
def test_the_widest_layer_in_fp32_is_compiled_where_shared_memory_is_scarce(card, monkeypatch):
    pretend_to_have(card, monkeypatch)
    widest = max(layer.width for layer in LAYERS.values() if takes_flex(layer, torch.float32))
    assert widest in [layer.width for layer in compiled_layers(card, "fp32")]
