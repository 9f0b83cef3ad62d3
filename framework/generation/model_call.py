"""Calls a language model for the logits of a few of its tokens."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from framework.core import BaseModel
from framework.generation.routes import RouteRecorder
from framework.models.patches.replace import replacing
from framework.ops.thin_products import thin_linear


def call_model(model: BaseModel, routes: RouteRecorder, wanted: slice | Tensor = slice(-1, None), **inputs: Any) -> Any:
    """Return the model's output, which has logits only for the `wanted` columns, by default the last.

    `routes` records the experts of those columns.
    """

    def narrow(layer: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return arguments[0][:, wanted], *arguments[1:]

    is_plain_cpu = inputs["input_ids"].is_cpu and not torch.is_autocast_enabled("cpu")
    products = replacing(torch.nn.functional, "linear", thin_linear) if is_plain_cpu else nullcontext()
    recording = routes.recording(inputs["input_ids"], wanted)
    with model.get_output_embeddings().register_forward_pre_hook(narrow), products, recording:
        return model(**inputs)
