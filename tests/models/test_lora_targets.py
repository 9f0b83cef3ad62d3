"""Which layers get an adapter, on every family."""

import pytest
import torch

from framework.config.lora import Lora
from framework.core.errors import ConfigError
from framework.memory.size import ModelSize
from framework.models.lora import add_lora, check_targets
from tests.support import families


@pytest.mark.slow_except("mamba", "nemotron_h")
@pytest.mark.parametrize("family", families.FAMILIES | families.OTHER_RECURRENT)
def test_every_default_adapter_of_the_language_model_gets_a_gradient(family):
    model = families.model(family)
    assert ModelSize.of(model, None).parameters == model.num_parameters()
    model = add_lora(model, Lora())
    ids = torch.arange(3, 23)[None]
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    adapters = {name: p for name, p in model.named_parameters() if "lora_B" in name}
    if family in families.MULTIMODAL:
        adapters = {name: p for name, p in adapters.items() if "language_model" in name}
    assert adapters
    assert [name for name, p in adapters.items() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize("target", ["dt_proj", "out_proj"])
def test_a_layer_that_the_model_does_not_call_is_refused(target):
    with pytest.raises(ConfigError, match=f"'{target}' names backbone.layers.0.mixer.{target}, where an adapter"):
        check_targets(families.model("mamba"), ["in_proj", target])
