"""Reads a saved adapter's tensors, and puts them into a peft model, where each must fit and none may be missing."""

from collections.abc import Collection, Mapping

from torch import Tensor

from framework.core import BaseModel, Model, UserError
from framework.core.hub import Location
from framework.models.loading.tensor_account import TensorAccount, tensors_in
from framework.models.towers import PEFT_PREFIX, is_within, kept_tower_names, renamed, text_class_renames, tower_names

_WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
_SAVE_AGAIN = "Save the adapter again with peft's save_pretrained, or correct its adapter_config.json."


def read_adapter_tensors(location: Location) -> dict[str, Tensor]:
    """Return an adapter's tensors under their saved names.

    Raises:
        UserError: It has none, or one is empty or not finite.
    """
    path = next(filter(None, map(location.file, _WEIGHT_FILES)), None)
    tensors = dict(tensors_in(path)) if path else {}
    if not tensors:
        raise UserError(f"it has no tensors in {' or '.join(_WEIGHT_FILES)}. Save the adapter again.")
    for name, tensor in tensors.items():
        if not tensor.numel():
            raise UserError(
                f"its tensor {name} is empty, as when ZeRO-3 or FSDP saves an adapter without gathering it. Save the "
                "adapter again from that run's checkpoint, with its weights gathered."
            )
        if not tensor.float().isfinite().all():
            raise UserError(f"its tensor {name} is not finite. Use an earlier checkpoint of the run that made it.")
    return tensors


def for_language_model(model: BaseModel, tensors: Mapping[str, Tensor], account: TensorAccount) -> dict[str, Tensor]:
    """Return an adapter's tensors under the model's own names, without those for towers that it does not keep."""
    renames = text_class_renames(model)
    if not renames:
        return dict(tensors)
    account.require_none(
        changing_parts(tensors, tower_names(model)),
        "They change a tower, which is not loaded. To keep them, merge the adapter into its base with peft first.",
    )
    own = {}
    for name, tensor in tensors.items():
        if _name_within(name, tower_names(model)) is None:
            inner = _name_within(name, kept_tower_names(model)) or renamed(name.removeprefix(PEFT_PREFIX), renames)
            own[PEFT_PREFIX + inner] = tensor
    return own


def changing_parts(tensors: Mapping[str, Tensor], parts: Collection[str]) -> list[str]:
    """Return the names of an adapter's tensors that change these parts of its model."""
    # An adapter whose second matrix is still zero changes nothing.
    return [name for name, one in tensors.items() if _name_within(name, parts) and ".lora_A." not in name and one.any()]


def _name_within(saved_name: str, parts: Collection[str]) -> str | None:
    """Return the model's name for a saved tensor if it is in one of `parts`. Once, towers lay outside `model`."""
    names = (prefix + saved_name.removeprefix(PEFT_PREFIX) for prefix in ("", "model."))
    return next((name for name in names if is_within(name, parts)), None)


def fill_adapter(adapted: Model, tensors: dict[str, Tensor], account: TensorAccount) -> None:
    """Give every weight of a peft model's adapter its saved value.

    Raises:
        UserError: A weight has no tensor, or one of another shape.
        ConfigError: A tensor fits no weight.
    """
    from peft import set_peft_model_state_dict

    try:
        report = set_peft_model_state_dict(adapted, tensors)
    except KeyError as error:  # peft looks up the modules that are saved whole.
        raise UserError(f"it lacks the tensor {error}. {_SAVE_AGAIN}") from None
    except RuntimeError as error:
        detail = " ".join(" ".join(str(error).splitlines()[:2]).split()).rstrip(".")
        raise UserError(
            f"its tensors do not fit ({detail}). Check r and base_model_name_or_path in its adapter_config.json."
        ) from None
    unexpected = (name.replace(".default", "") for name in report.unexpected_keys)
    unused = [name for name in unexpected if not _is_second_copy(adapted, name, tensors.get(name))]
    trained = {name for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    if missing := sorted(name.replace(".default", "") for name in trained.intersection(report.missing_keys)):
        instead = f" It has {min(unused)}, which fits no layer of its base model." if unused else ""
        raise UserError(
            f"it lacks {len(missing)} of the tensors that its adapter_config.json calls for, such as {missing[0]}."
            f"{instead} {_SAVE_AGAIN}"
        )
    account.require_none(unused, "Check target_modules and base_model_name_or_path in its adapter_config.json.")


def _is_second_copy(adapted: Model, name: str, tensor: Tensor | None) -> bool:
    """Return whether the model holds this tensor already. peft saves some weights of its wrappers under two names."""
    if tensor is None or not any(part in name for part in (".modules_to_save.", ".token_adapter.")):
        return False
    trained = (weight for weight in adapted.parameters() if weight.requires_grad and weight.shape == tensor.shape)
    return any(weight.equal(tensor.to(weight.dtype)) for weight in trained)
