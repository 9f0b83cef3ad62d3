"""The config's section `model.lora`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from framework.config.checker import Count, Fraction, Name, Positive

ALL_LINEAR = "all-linear"
# The keys that are passed to peft as they are.
PEFT_OPTIONS = "use_dora", "use_rslora", "modules_to_save", "rank_pattern", "alpha_pattern"


def split_commas(given: str | Sequence[str] | None) -> list[str]:
    """Return a list as it is, and the items of a text such as `a, b`."""
    return [item.strip() for item in given.split(",") if item.strip()] if isinstance(given, str) else list(given or [])


@dataclass(frozen=True)
class Lora:
    """The LoRA adapter that is trained in place of the model's weights."""

    r: Count = 16
    """The rank of the adapter's matrices."""
    alpha: Positive = 32
    """The adapter's output is scaled by `alpha / r`."""
    dropout: Fraction = 0.0
    """The dropout probability on the adapter's input."""
    target_modules: Name | list[Name] = ALL_LINEAR
    """`all-linear` (every linear layer but the head), layer names, or a regular expression for the whole name."""
    target_parameters: list[Name] = field(default_factory=list)
    """The names of matrices that are not linear layers and get an adapter too, such as `experts.gate_up_proj`."""
    use_dora: bool = False
    """Whether the length of each row of a matrix is trained apart from its direction, as in DoRA."""
    use_rslora: bool = False
    """Whether the adapter's output is scaled by `alpha / sqrt(r)`."""
    modules_to_save: list[Name] | Name = field(default_factory=list)
    """The names of modules that are trained in full, and saved with the adapter."""
    rank_pattern: dict[str, Count] = field(default_factory=dict)
    """Other ranks, by a regular expression for the end of a layer's name."""
    alpha_pattern: dict[str, Positive] = field(default_factory=dict)
    """Other values of `alpha`, given in the same way."""

    def __post_init__(self) -> None:
        """Bring the spellings that other tools take, such as `all` and `q_proj,v_proj`, into peft's."""
        targets = self.target_modules
        if isinstance(targets, str) and re.fullmatch(r"[\w-]+|[\w.-]+(\s*,\s*[\w.-]*)+", targets):
            targets = split_commas(targets)
        if targets in (["all"], [ALL_LINEAR]):
            targets = ALL_LINEAR
        object.__setattr__(self, "target_modules", targets)
        object.__setattr__(self, "modules_to_save", split_commas(self.modules_to_save))
