"""Finds the routers of a mixture of experts, which choose each token's experts."""

import sys
from dataclasses import dataclass

from torch import Tensor, nn

from framework.core import ConfigError, Model
from framework.core.private.transformers_names import recordable_outputs
from framework.models.layers import decoder_layers
from framework.models.lora import base_model_of, fused_experts

_BALANCING_BIASES = "e_score_correction_bias", "expert_bias"


@dataclass(frozen=True)
class Router:
    """The router of one layer.

    Attributes:
        module: The stock transformers module.
        index: Where the logits are among its outputs.
        top_k: How many experts each token is sent to.
    """

    module: nn.Module
    index: int
    top_k: int

    def logits(self, output: object) -> Tensor:
        """Return the logits in the module's `output`, as (tokens, experts)."""
        logits = output[self.index] if isinstance(output, tuple) else output
        assert isinstance(logits, Tensor)
        return logits.flatten(0, -2)


def find_routers(model: Model) -> list[Router]:
    """Return the routers whose logits transformers gives to its load-balancing loss. It needs no weights.

    Raises:
        ConfigError: If the model has no routers that this loss suits.
    """
    base = base_model_of(model)
    modules = [module for layer in decoder_layers(model) for module in layer.modules()]
    names = [*dict(base.named_parameters()), *dict(base.named_buffers())]
    if any(name.endswith(_BALANCING_BIASES) for name in names):
        raise _refusal("this model's routers are balanced by a bias on their scores, and not by this loss")
    # A model declares which modules' outputs are its `router_logits`.
    recorders = [recordable_outputs(part).get("router_logits") for part in base.modules()]
    indices = {
        recorder.target_class: recorder.index
        for recorder in recorders
        if recorder and hasattr(recorder, "target_class")
    }
    default_top_k = getattr(base.config.get_text_config(), "num_experts_per_tok", 0)
    routers = [
        Router(module, indices[type(module)], getattr(module, "top_k", default_top_k))
        for module in modules
        if type(module) in indices and _has_usual_loss(module)
    ]
    if routers and all(router.top_k for router in routers):
        return routers
    if fused_experts(base) or any(type(module) in indices for module in modules):
        raise _refusal(f"transformers defines no such loss for the routers of {base.config.model_type} models")
    raise _refusal("this model is not a mixture of experts")


def _has_usual_loss(module: nn.Module) -> bool:
    """Doge's file has a function of the same name, for a router that picks from a product of two sets of keys."""
    return hasattr(sys.modules[type(module).__module__], "load_balancing_loss_func") and not hasattr(module, "num_keys")


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"train.router_loss_coefficient: {reason}. Remove this key.")
