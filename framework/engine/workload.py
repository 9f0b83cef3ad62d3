"""What an objective tells the engine about the passes that it will ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from framework.core import Model
from framework.data import Example
from framework.engine.model_setup import ModelSetup
from framework.models import Fingerprint, PackedModel


class Companion:
    """Something that a run needs beside the trained model, such as a teacher, a reward model or a server."""

    @property
    def fingerprint(self) -> Fingerprint | None:
        """The hash of its model, if the config names that as `ref_model` or `teacher` and it has been loaded."""
        return None

    def resident_bytes(self, setup: ModelSetup) -> int:
        """Return the device memory that it will take on each rank."""
        return 0

    def load(self, setup: ModelSetup) -> None:
        """Get ready. This is called once on every rank, after the memory is planned and before the model loads."""


@dataclass(frozen=True)
class Workload:
    """All that the engine needs to load a model for an objective, and to plan its memory.

    Attributes:
        pack: Takes a model in fp32 on its device, checks how its batches can be packed, and gives it a head.
        longest_sequence: A length that no sequence given to the model exceeds.
        largest_unit: The number of tokens in the largest unit, which no micro-batch can split.
        ideal_tokens: The size of a micro-batch beyond which a larger one gains no speed.
        stop_tokens: The tokens that end a generated answer.
        uses_dropout: Whether the model's dropout is on in training.
        samples_rows: Whether a step makes its own rows, which then cannot be packed ahead.
        units: Returns the pieces of rows of which micro-batches are made. Only a loss that couples rows may split them.
        companions: What is loaded beside the model.
        largest_image: The most placeholders of one image.
    """

    pack: Callable[[Model], PackedModel]
    longest_sequence: int
    largest_unit: int
    ideal_tokens: int
    stop_tokens: list[int]
    uses_dropout: bool
    samples_rows: bool
    units: Callable[[Sequence[Example]], list[Example]] = list
    companions: tuple[Companion, ...] = ()
    largest_image: int = 0
