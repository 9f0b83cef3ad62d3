"""What tells one named trainer from another."""

from dataclasses import dataclass

from framework.losses import Loss


@dataclass(frozen=True)
class Objective:
    rows: str
    """The group of LAYOUTS that reads its rows."""
    loss_family: type[Loss]
    dropout: bool
    """Whether the model's dropout is on in training."""

    # Defaults
    loss: str
    metrics: tuple[str, ...]
    lr: float
    lora_lr: float
    global_batch_size: int = 8
    max_epochs: int = 1
    unit_size: str = "tokens"
    """The column that has the size of a row's largest unit."""
    model: str = "causal-lm"
    gives: str = "logps"
    """What its evaluation gives the metrics."""
