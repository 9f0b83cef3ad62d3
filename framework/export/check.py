"""Loads an export again, and compares it with the trained model."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from framework.core import Model, Precision, first_line, warn
from framework.core.runtime.device import DTYPES, pick_runtime
from framework.core.runtime.host_memory import free_host_memory
from framework.data import Batch
from framework.engine.output_probe import probe_rows, probe_values
from framework.models import ModelSource, PackedModel, decoder_layers, load_exact, model_source
from framework.models.lora import fused_experts, has_adapter, plain_name
from framework.models.patches.recurrent import enable_tree_recurrence, plain_recurrent_kernels
from framework.models.quantization.marks import copy_sharing_weights, quantize_marked, round_as_marked
from framework.models.saving.weights import merge_layer
from framework.models.vision.encoding import Seeing
from framework.models.weight_sample import WeightSample, spread
from framework.ops.rounding import sample_of

_LEAST_KEPT = 0.9
_STANDARD_DEVIATIONS = 5
# The median difference that passes, as a share of the outputs' standard deviation, by the coarsest dtype involved.
_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 0.15}


@dataclass(frozen=True)
class Change:
    """The same entries of a model before and after training, by which an export shows that it holds the change.

    Outputs cannot show that for a short run, whose whole effect is smaller than their rounding in half precision.
    Adapted layers are in it as if they were merged, and `merged` names their weights.
    """

    before: WeightSample
    after: WeightSample
    merged: frozenset[str]

    @classmethod
    def of(cls, model: Model, initial: WeightSample, merges: bool) -> "Change":
        """Take it from an unsharded trained model, given what `sample_trained_weights` returned before training.

        Adapted layers are included only if the export `merges` them.
        """
        weights = _by_plain_name(model)
        before = {name: values for name, values in initial.items() if name in weights}
        after = {name: sample_of(weights[name]) for name in before}
        merged: set[str] = set()
        for prefix, layer in spread(_innermost_adapters(model) if merges else {}).items():
            layer = copy_sharing_weights(layer)
            for name, weight in layer.base_layer.named_parameters(prefix, recurse=False):
                round_as_marked(weight)
                before[name] = sample_of(weight)
                merged.add(name)
            merge_layer(layer, layer.merge)
            for name, weight in layer.base_layer.named_parameters(prefix, recurse=False):
                after[name] = sample_of(weight)
        return cls(before, after, frozenset(merged))

    def problem(self, exported: Model, dtype: torch.dtype) -> str | None:
        """Return why the model `exported`, which was rounded to `dtype`, lacks the change, or None if it has it."""
        weights = _by_plain_name(exported)
        names = self.after.keys() & weights.keys()
        if has_adapter(exported):
            names -= self.merged
        size = 0.0
        kept = 0.0
        variance = 0.0
        for name in sorted(names):
            before = self.before[name].double()
            after = self.after[name].double()
            change = after - before
            size += float(change.square().sum())
            kept += float((change * (sample_of(weights[name]) - before)).sum())
            # Rounding without bias has at most this variance: the distance to the grid times the width of a cell.
            widths = after.abs().clamp(min=torch.finfo(dtype).smallest_normal) * torch.finfo(dtype).eps
            variance += float((change.square() * (after - after.to(dtype)).abs() * widths).sum())
        if kept >= _LEAST_KEPT * size - _STANDARD_DEVIATIONS * math.sqrt(variance):
            return None
        return f"its weights hold {kept / size:.0%} of the change from the base model"


@dataclass(frozen=True)
class ExportCheck:
    """What an export must give when it is loaded again.

    Attributes:
        source: The run's model.
        probe: What `take_probe` returned for the trained model.
        change: How the trained model's weights differ from the base model's.
        precision: The dtype that the export is written in.
    """

    source: ModelSource
    probe: Mapping[str, Any]
    change: Change
    precision: Precision

    def problem(self, folder: Path) -> str | None:
        """Load `folder` on the CPU, and return why it is not the trained model, or None if it is."""
        try:
            with warnings.catch_warnings(), torch.random.fork_rng([]):
                warnings.simplefilter("ignore")  # The run has shown them when it loaded its own model.
                if (loaded := load_export(folder, self.source, "image_values" in self.probe)) is None:
                    warn("the export is not loaded again to be checked, since the host's memory is too short for that.")
                    return None
                source, model = loaded
                with plain_model(source, model) as packed:
                    actual = probe_outputs(packed, self.probe["input_ids"])
        except Exception as error:  # A folder can fail to load in any number of ways.
            return f"it cannot be loaded again: {first_line(error).replace(str(folder), 'the export').rstrip('.')}"
        if problem := outputs_problem(self.probe, actual["values"], self.precision):
            return problem
        if "image_values" in self.probe:
            on_image = {**self.probe, "values": self.probe["image_values"]}
            if problem := outputs_problem(on_image, actual["image_values"], self.precision):
                return f"on an image, {problem}"
        return self.change.problem(model, DTYPES[self.precision])


def outputs_problem(probe: Mapping[str, Any], actual: Sequence[float], precision: Precision) -> str | None:
    """Return how `actual` differs from the probe's values by more than rounding to `precision` explains, if it does."""
    expected = torch.tensor(probe["values"])
    distance = float((torch.tensor(actual) - expected).abs().median())
    tolerance = max(_TOLERANCES[probe["precision"]], _TOLERANCES[precision])
    # The outputs of an untrained model hardly vary, and then their own rounding sets the limit.
    limit = tolerance * max(float(expected.std(correction=0)), 0.1 * float(expected.abs().mean()))
    if distance <= limit:
        return None
    return f"its outputs differ from the trained model's by {distance:.3g}, and rounding explains {limit:.3g}"


def load_export(folder: Path, trained: ModelSource, sees: bool = False) -> tuple[ModelSource, Model] | None:
    """Return the source and the model of `folder`, of the kind of `trained`, or None if memory is too short.

    If it `sees`, it does so through the folder's own processor.
    """
    section: dict[str, object] = {"name_or_path": str(folder), "trust_remote_code": trained.trust_remote_code}
    section["ignore_tensors"] = trained.ignore_tensors
    is_adapter = (folder / "adapter_config.json").exists()
    base_location = trained.files.base_location if is_adapter and trained.files.is_located else None
    kind = "embedding" if trained.auto_class == "AutoModel" else trained.export_type
    source = model_source({"type": kind, **section}, base_location=base_location)
    if _unmapped_bytes(source.meta_model) > free_host_memory():
        return None
    if sees and (processor := source.image_processor(source.load_tokenizer(), {})):
        source.seeing = Seeing(processor)
    return source, load_exact(source.mapped_copy())


def plain_outputs(source: ModelSource, model: Model, input_ids: Sequence[int]) -> list[float]:
    """Return the outputs in fp32 of what `load_export` returned."""
    with plain_model(source, model) as packed:
        return probe_outputs(packed, input_ids)["values"]


def probe_outputs(packed: PackedModel, input_ids: Sequence[int]) -> dict[str, list[float]]:
    """Return the outputs of a `plain_model` for a probe's tokens, under the names that `take_probe` gives them."""
    if packed.vision is not None:
        packed.vision.move_to(packed.runtime.device)
    return {name: probe_values(packed(Batch([row]))) for name, row in probe_rows(input_ids, packed).items()}


@contextmanager
def plain_model(source: ModelSource, model: Model) -> Iterator[PackedModel]:
    """Run a model that lies in its files on the CPU, in fp32 and without gradients. It cannot be saved afterwards."""
    quantize_marked(model, torch.device("cpu"))
    _compute_in_fp32(model)
    enable_tree_recurrence(model)  # Only then can it be kept from an installed kernel, which needs a GPU.
    with torch.no_grad(), plain_recurrent_kernels():
        yield source.plain_packed(model, pick_runtime("cpu", "fp32"))


def _unmapped_bytes(model: Model) -> int:
    """Return the most that a mapped model takes. Fused experts are put together from several tensors as they load."""
    sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in decoder_layers(model)]
    outside = sum(parameter.numel() for parameter in model.parameters()) - sum(sizes)
    experts = sum(model.get_parameter(name).numel() for name in fused_experts(model))
    return 4 * (outside + experts + max(sizes, default=0))


def _compute_in_fp32(model: nn.Module) -> None:
    """Widen each layer's weights only while it runs, so that the others stay in their files."""
    stored: list[tuple[Tensor, Tensor]] = []

    def widen(layer: nn.Module, arguments: object) -> None:
        for parameter in layer.parameters():
            stored.append((parameter, parameter.data))
            if parameter.is_floating_point():
                parameter.data = parameter.data.float()

    def restore(layer: nn.Module, arguments: object, output: object) -> None:
        while stored:
            parameter, parameter_data = stored.pop()
            parameter.data = parameter_data

    for layer in decoder_layers(model):
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(restore)
    in_layers = set(nn.ModuleList(decoder_layers(model)).parameters())
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor not in in_layers:
            tensor.data = tensor.data.float()


def _by_plain_name(model: Model) -> dict[str, Tensor]:
    return {plain_name(name): weight for name, weight in model.named_parameters()}


def _innermost_adapters(model: Model) -> dict[str, Any]:
    """Return the adapted layers by name. Of adapters that are nested around fused experts, only the innermost."""
    return {
        plain_name(name): module
        for name, module in model.named_modules()
        if hasattr(module, "lora_A") and module.base_layer is module.get_base_layer()
    }
