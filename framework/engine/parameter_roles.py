"""Assigns each trained parameter to a group of the optimizer, by its name in the unsharded model."""

from framework.config import OptimizerSection
from framework.core import Model
from framework.models import decoder_layers
from framework.models.freezing import matching
from framework.models.towers import PEFT_PREFIX
from framework.optim.optimizers import Role


def parameter_roles(model: Model, optimizer: OptimizerSection) -> dict[str, Role]:
    """Return the role of each trained parameter. Raise a ConfigError if a group of the config would be empty."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    aliases = {
        name.removeprefix(PEFT_PREFIX): parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.requires_grad
    }
    groups: dict[int, int] = {}
    for index, group in enumerate(optimizer.options.groups):
        free = [name for name, parameter in aliases.items() if id(parameter) not in groups]
        what = "trained parameter" + (" that the groups before it have left" if index else "")
        for name in matching(group.pattern, free, f"train.optimizer.options.groups[{index}].pattern", what):
            groups[id(aliases[name])] = index
    in_layers = {id(parameter) for layer in decoder_layers(model) for parameter in layer.parameters()}
    return {
        name: Role(groups.get(id(parameter)), parameter.ndim == 2 and (id(parameter) in in_layers or "lora_" in name))
        for name, parameter in trained.items()
    }
