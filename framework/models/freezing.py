"""Finds parameters by regular expressions for their names, for `model.freeze` and the optimizer's groups."""

import re
from collections.abc import Collection, Sequence

from framework.core import ConfigError, Model
from framework.models.lora import base_model_of

_EXAMPLE_NAMES = 3


def matching(pattern: str, names: Collection[str], key: str, what: str = "parameter") -> list[str]:
    """Return the `names` in which `pattern` is found. If there are none, raise a ConfigError for the config's `key`."""
    try:
        found = [name for name in names if re.search(pattern, name)]
    except re.error as error:
        raise ConfigError(f"{key}: '{pattern}' is not a regular expression ({error}). Write .* for any text.") from None
    if not found:
        examples = list(names)[:: max(1, len(names) // _EXAMPLE_NAMES)][: _EXAMPLE_NAMES + 1]
        hint = f"Their names look like {', '.join(examples)}." if examples else "Remove it."
        raise ConfigError(f"{key}: '{pattern}' matches no {what}. {hint}")
    return found


def frozen_names(model: Model, patterns: Sequence[str]) -> set[str]:
    """Return the names of the parameters that `model.freeze` selects. A tied one has two, and either selects it."""
    names = [name for name, _ in base_model_of(model).named_parameters(remove_duplicate=False)]
    return {name for pattern in patterns for name in matching(pattern, names, "model.freeze")}


def freeze(model: Model, patterns: Sequence[str]) -> None:
    """Stop the gradients of the parameters that `patterns` select, in a model without an adapter."""
    for name in frozen_names(model, patterns):
        model.get_parameter(name).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("model.freeze: it matches every parameter, so nothing would be trained. Narrow it.")
