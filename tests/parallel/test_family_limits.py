"""Which layouts today's families take, and where they are cut into stages. None of this needs weights."""

import numpy as np
import pytest
import torch

from framework import UserError
from framework.models.layers import layer_list
from framework.models.towers import detach_towers
from framework.parallel import ParallelLayout
from framework.parallel.megatron.cuts import stage_spans
from tests.support import families

CONTEXT, SEQUENCE = ParallelLayout(context_parallel_size=2), ParallelLayout(2, sequence_parallel=True)


def without_weights(family, **settings):
    with torch.device("meta"):
        model = families.model(family, **settings)
    if family in families.MULTIMODAL:
        detach_towers(model)
    return model


@pytest.mark.slow_except("lfm2")
@pytest.mark.parametrize("family", families.RECURRENT)
def test_the_tokens_of_a_recurrent_model_are_not_split(family):
    model = without_weights(family)
    # Some of these families have a tensor-parallel plan only in newer releases of transformers.
    has_plan = bool(model.config.get_text_config().base_model_tp_plan)
    sizes = "1 x 1 x 1, 2 x 1 x 1, 1 x 2 x 1" if has_plan else "1 x 1 x 1, 1 x 2 x 1"
    with pytest.raises(UserError, match=rf"context_parallel_size: .* recurrent layers.*{sizes}\."):
        CONTEXT.check(model, 2)
    with pytest.raises(UserError, match=r"sequence_parallel: .* recurrent layers"):
        SEQUENCE.check(model, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "layout", "message"),
    [
        ("gemma4", {}, SEQUENCE, "gives each layer embeddings of all tokens"),
        ("gemma4", {}, ParallelLayout(1, 2, 2), "layers 2 to 5 share their keys.*at most 3 stages"),
        ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, ParallelLayout(2), "1 key-value heads"),
        ("deepseek_v3", {}, ParallelLayout(2), "DeepseekV3Attention leaves weights out"),
        ("gpt_oss", {}, ParallelLayout(2), "no tensor-parallel plan for its attention"),
    ],
)
def test_a_layout_that_would_run_wrongly_is_refused(family, settings, layout, message):
    with pytest.raises(UserError, match=message):
        layout.check(without_weights(family, **settings), 2)


def test_layers_are_divided_evenly():
    for layers in range(1, 14):
        for stages in range(1, layers + 1):
            expected = [part.tolist() for part in np.array_split(np.arange(layers), stages)]
            assert list(map(list, stage_spans([torch.nn.Identity()] * layers, stages))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("stages", "sizes"), [(2, [6, 6]), (3, [4, 2, 6]), (7, [1] * 6 + [6])])
def test_layers_that_share_keys_stay_with_those_that_make_them(stages, sizes):
    types = ["sliding_attention", "full_attention"] * 6
    model = without_weights("gemma4", num_hidden_layers=12, layer_types=types, num_kv_shared_layers=4)
    assert list(map(len, stage_spans(list(layer_list(model)), stages))) == sizes
