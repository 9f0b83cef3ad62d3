"""Checks before training that an export can be written, and will hold every parameter that is trained."""

import torch

from framework.core import ConfigError, Model, warn
from framework.models import base_model_of, has_adapter

_UNMERGED = "To train it, set this key to false. To use it, load the adapter's own folder, without exporting."


def check_export_coverage(model: Model, merge_lora: bool) -> None:
    """Refuse a trained parameter that no folder of the export would hold, and warn of one that the adapter lacks."""
    if not has_adapter(model):
        return
    from peft import get_peft_model_state_dict

    if merge_lora:
        _require_mergeable(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # peft would gather sharded weights or warn of their shapes, so it picks from placeholders.
    placeholders = {id(parameter): torch.zeros(1, 1) for parameter in parameters.values()}
    state = {name: placeholders[id(parameter)] for name, parameter in parameters.items()}
    in_adapters = {
        id(tensor)
        for name in model.peft_config
        for tensor in get_peft_model_state_dict(model, state, name, save_embedding_layers=False).values()
    }
    left_out = [name for name in parameters if parameters[name].requires_grad and id(state[name]) not in in_adapters]
    in_base_model = {id(parameter) for parameter in base_model_of(model).parameters()}
    for name in left_out:
        if id(parameters[name]) not in in_base_model:
            raise ConfigError(
                f"model.lora: {name} would be trained but never exported, since it was added to the peft model. Add "
                "it to framework.models.base_model_of(model) instead."
            )
    if left_out and not merge_lora:
        raise ConfigError(
            f"train.export.merge_lora: {left_out[0]} would be trained but never exported, since it is no part of "
            "the adapter. Set this key to true, or freeze that parameter."
        )
    if left_out:
        warn(
            f"{left_out[0]} is trained but is no part of the adapter. The merged model will hold it, and adapter/ "
            "will not."
        )


def _require_mergeable(model: Model) -> None:
    if getattr(base_model_of(model).config, "quantization_config", None):
        raise ConfigError(
            "model: an adapter cannot be merged into a model that you have quantized yourself. Pass its folder or hub "
            "id with model.lora and model.quantization, or set train.export.merge_lora=false."
        )
    for option, advice in (("alora_invocation_tokens", "Run it with peft itself."), ("layer_replication", _UNMERGED)):
        if getattr(model.active_peft_config, option, None):
            raise ConfigError(f"train.export.merge_lora: an adapter with {option} cannot be merged. {advice}")
    for name, layer in base_model_of(model).named_modules():
        if hasattr(layer, "lora_bias"):
            base = layer.get_base_layer()
            lacks_bias = any(layer.lora_bias.values()) and getattr(base, "bias", None) is None
            if lacks_bias or getattr(base, "groups", 1) > 1:
                reason = "has no bias for the adapter's" if lacks_bias else "is a grouped convolution"
                raise ConfigError(
                    f"train.export.merge_lora: peft cannot merge the adapter on {name}, which {reason}. {_UNMERGED}"
                )
