"""Changes to accelerate and peft that last only while a model is being saved."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from framework.core import BaseModel, Model
from framework.models.patches.replace import replacing


@contextmanager
def without_importing_deepspeed() -> Iterator[None]:
    """Keep accelerate from importing an installed DeepSpeed as it unwraps a model. That is slow, and may fail."""
    from accelerate.utils import other

    is_imported = "deepspeed" in sys.modules
    with replacing(other, "is_deepspeed_available", lambda: is_imported):
        yield


def merge_through(model: Model, merge_layer: Callable[..., None]) -> BaseModel:
    """Merge a peft model's adapter in place, and return the transformers model.

    For each adapted layer, peft calls `merge_layer(name, layer, merge, ...)` in place of the layer's own `merge(...)`.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    with ExitStack() as replacements:
        for name, layer in model.named_modules():
            if isinstance(layer, BaseTunerLayer):
                replacements.enter_context(replacing(layer, "merge", partial(merge_layer, name, layer, layer.merge)))
        return model.merge_and_unload()
