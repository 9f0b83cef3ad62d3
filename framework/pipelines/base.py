"""The base class of pipelines, which load a model once and run it on inputs."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch

from framework.config.checker import Checker, Name
from framework.config.schema import Auto
from framework.core.errors import UserError
from framework.core.hub import Hub
from framework.core.precision import Precision
from framework.core.registry import Registry
from framework.core.runtime.device import DTYPES, Runtime, pick_runtime
from framework.data import RowError
from framework.engine.loading import LoadPlan, load_model
from framework.models import ModelSource, PackedModel, model_source
from framework.models.manifest import read_manifest

PIPELINES = Registry("PIPELINES")
"""The pipelines, in a group for each task."""


class Pipeline:
    """Call it with one input to get one result, or with a list of inputs to get a list of results.

    Args:
        model: A model's folder, or its id on a hub.
        model_revision: The hub's branch, tag or commit.
        hub: Which hub to ask.
        trust_remote_code: Whether the model's own code may run.
        device: `auto`, `cpu`, `cuda`, `npu`, or one device such as `cuda:1`.
        precision: `auto` is bf16 on an accelerator that has it, fp16 on another, and fp32 on a CPU.
        defaults: Options for every call, which the call's own options replace.
    """

    model_type: ClassVar[str]
    """The entry of MODELS that loads its models."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        model_revision: Name | None = None,
        hub: Hub = "auto",
        trust_remote_code: bool = False,
        device: str = "auto",
        precision: Literal[Auto, Precision] = "auto",
        **defaults: Any,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UserError(f"model: expected a folder or a hub id, got a {type(model).__name__}.")
        checker = Checker()
        given = {"model_revision": model_revision, "hub": hub, "device": device, "precision": precision}
        checker.section(Pipeline, {"model": os.fspath(model), **given})
        checker.finish()
        self.runtime = _runtime(device, precision)
        section = {"name_or_path": os.fspath(model), "revision": model_revision, "hub": hub}
        self.source: ModelSource = model_source(
            {"type": self.model_type, **section, "trust_remote_code": trust_remote_code}
        )
        self.source.check()
        with self.source.files.loading():
            self.manifest = read_manifest(self.source.files.find_file)
        self.tokenizer, self.defaults = self.source.load_tokenizer(), defaults
        self.packed = self._load()
        self.model = self.packed.model

    def __call__(self, inputs: Any, **options: Any) -> Any:
        is_single = not isinstance(inputs, list | tuple) or self.is_one_input(inputs)
        options = self.defaults | options
        prepared = []
        for number, one in enumerate([inputs] if is_single else inputs, 1):
            try:
                prepared.append(self.preprocess(one, options))
            except RowError as error:
                raise UserError(str(error) if is_single else f"input {number}: {error}") from None
        results = self.forward(prepared, options) if prepared else []
        return results[0] if is_single else results

    def is_one_input(self, inputs: Sequence[Any]) -> bool:
        """Return whether this list is a single input, as a list of chat messages is."""
        return False

    def pack(self, model: Any) -> PackedModel:
        """Give `model`, which is in fp32 on its device, a head, and check how its batches can be packed."""
        raise NotImplementedError

    def preprocess(self, one: Any, options: dict[str, Any]) -> Any:
        """Return one input in the form that `forward` takes, or raise a RowError that says what is wrong with it."""
        raise NotImplementedError

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a result for each of the inputs that `preprocess` has prepared."""
        raise NotImplementedError

    def _load(self) -> PackedModel:
        is_half = self.runtime.precision != "fp32"
        plan = LoadPlan(self.runtime, self.pack, mark_half_precision=self._mark_half_precision if is_half else None)
        return load_model(self.source, plan).packed.eval()

    def _mark_half_precision(self, model: Any) -> None:
        for name, parameter in model.named_parameters():
            # DoRA's magnitudes are divided by norms in fp32, from which they differ by less than their rounding.
            if not self.keeps_fp32(name) and ".lora_magnitude_vector." not in name:
                vars(parameter)["storage_dtype"] = DTYPES[self.runtime.precision]

    def keeps_fp32(self, name: str) -> bool:
        """Return whether the parameter `name` is used outside autocast, and so must stay in fp32."""
        return False


def _runtime(device: str, precision: str) -> Runtime:
    if not (named := re.fullmatch(r"(auto|cpu)|(gpu|cuda|npu)(?::(\d+))?", device)):
        raise UserError(f"device: expected auto, cpu, cuda, npu or one such as cuda:1, got {device!r}.")
    # gpu is ModelScope's default, and falls back to the CPU there too.
    runtime = pick_runtime((named[1] or named[2]).replace("gpu", "auto"), precision)
    if runtime.device.type == "cpu":
        return pick_runtime("cpu", precision.replace("auto", "fp32"))
    if named[3]:
        if int(named[3]) >= (count := torch.get_device_module(runtime.device).device_count()):
            raise UserError(f"device: this machine has {count} such devices, counted from 0. Choose one of them.")
        runtime = replace(runtime, device=torch.device(runtime.device.type, int(named[3])))
    return runtime


def count_option(options: Mapping[str, Any], name: str) -> int | None:
    """Return the option `name`, which must be a positive whole number if it is given."""
    value = options.get(name)
    if value is not None and (type(value) is not int or value < 1):
        raise UserError(f"{name}: expected a whole number of 1 or more, got {value!r}.")
    return value
