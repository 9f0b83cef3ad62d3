"""Converts which parts of a multimodal model a peer trains on images, and at which rates."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from framework.convert.job import LLAMA_FACTORY, SWIFT, TRL, Job
from framework.convert.skeleton import Skeleton, inside, pattern_of


class _Flags(NamedTuple):
    """A peer's settings that freeze a part."""

    encoder: str
    projector: str
    language: str


class _Keys(NamedTuple):
    """The texts by which LLaMA-Factory knows a part: any name that has one of them belongs to it."""

    encoder: tuple[str, ...]
    projector: tuple[str, ...]
    never_adapted: tuple[str, ...] = ()


_FLAGS = {
    SWIFT: _Flags("freeze_vit", "freeze_aligner", "freeze_llm"),
    LLAMA_FACTORY: _Flags("freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model"),
}
_QWEN_ENCODER = "visual.pos_embed", "visual.patch_embed", "visual.blocks", "visual.deepstack_merger_list"
# In these types of model, ms-swift's aligner is our projector, and its ViT is the rest of the towers.
_KNOWN_TYPES = {
    **dict.fromkeys(("gemma3", "llava", "mistral3"), _Keys(("vision_tower",), ("multi_modal_projector",))),
    "gemma4": _Keys(("vision_tower",), ("embed_vision",)),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        _Keys(_QWEN_ENCODER, ("visual.merger",), ("patch_embed",)),
    ),
}
_SET_BY_HAND = "Set model.train_towers and model.freeze"


def convert_towers(job: Job) -> None:
    """Set `model.train_towers`, and add what it would train beyond the peer to `model.freeze` and the groups."""
    skeleton = job.from_model(lambda files: files.skeleton) if job.rows.images.count else None
    if skeleton is None:
        _check_text_job(job)
        return
    flags = _FLAGS.get(job.peer)
    is_adapter = job.from_model(lambda files: files.is_adapter)
    if is_adapter or job.items("adapter_name_or_path", "adapters"):
        job.take(*flags or ())  # The adapter keeps the layers that it has.
        return
    keys = _KNOWN_TYPES.get(job.model_type)
    if flags and keys is None:
        job.take(*flags)
        job.leave(flags.encoder, f"how {job.peer} divides this model's towers is not known here. {_SET_BY_HAND}")
        return
    if flags and job.take("finetuning_type") == "freeze":
        _check_frozen(job, flags, f"freeze tuning leaves the towers frozen here. {_SET_BY_HAND}")
        return
    lora = job.config.safe_get("model.lora")
    names = skeleton.parameters if lora is None else skeleton.linear
    if job.peer == LLAMA_FACTORY and keys is not None:
        trained = _trained_by_llama_factory(job, skeleton, keys)
    elif lora is not None and lora.target_modules != "all-linear":
        job.take(*flags or ())  # ms-swift then ignores them.
        trained = _matched_by_peft(skeleton.modules, _targets_in_peer(job))
    else:
        trained = set(names) if job.peer == TRL else _trained_by_swift(job, skeleton, names)
    if lora is not None:
        _check_adapter(job, skeleton, trained)
    _train(job, skeleton, names, trained & names)
    _convert_groups(job, skeleton, names, trained & names)


def _check_text_job(job: Job) -> None:
    for flags in _FLAGS.values():
        _check_frozen(job, flags, "only the language model is trained")


def _check_frozen(job: Job, flags: _Flags, reason: str) -> None:
    """Leave the flags that ask for more or less than the language model."""
    for setting in (flags.encoder, flags.projector):
        if job.take(setting) is False:
            job.leave(setting, reason)
    if job.take(flags.language):
        job.leave(flags.language, reason)


def _targets_in_peer(job: Job) -> str | Collection[str]:
    """Given none by TRL, peft has targets of its own for some multimodal types, which spare the towers."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as CHOICES

    ours = job.config.model.lora.target_modules
    if job.peer != TRL or job.items("lora_target_modules"):
        return ours
    return CHOICES.get(job.model_type, ours)


def _matched_by_peft(names: Collection[str], targets: str | Collection[str]) -> set[str]:
    if isinstance(targets, str):
        return {name for name in names if re.fullmatch(targets, name)}
    return {name for name in names if f".{name}".endswith(tuple(f".{target}" for target in targets))}


def _trained_by_swift(job: Job, skeleton: Skeleton, names: set[str]) -> set[str]:
    flags = _FLAGS[SWIFT]
    _freeze_language_model(job, skeleton, flags)
    projector = inside(names, skeleton.projector)
    trained = set() if job.take(flags.encoder) else names - projector
    if job.take(flags.projector):
        return trained
    if any(re.search(pattern, name) for pattern in job.config.safe_get("model.freeze") or () for name in projector):
        job.leave(flags.projector, "ms-swift trains the aligner even where another setting freezes it")
    return trained | projector


def _having(names: Collection[str], texts: Collection[str]) -> set[str]:
    return {name for name in names if any(text in name for text in texts)}


def _trained_by_llama_factory(job: Job, skeleton: Skeleton, keys: _Keys) -> set[str]:
    flags = _FLAGS[LLAMA_FACTORY]
    _freeze_language_model(job, skeleton, flags)
    frozen = [
        *(keys.encoder if job.take(flags.encoder) else ()),
        *(keys.projector if job.take(flags.projector) else ()),
    ]
    targets = job.config.safe_get("model.lora.target_modules")
    if targets is None:
        return skeleton.parameters - _having(skeleton.parameters, frozen)
    if targets == "all-linear":  # It lists the last parts of the names, and takes none from the projector.
        listed = skeleton.linear - _having(skeleton.linear, [*frozen, *keys.projector])
        targets = skeleton.language_linear | {name.rpartition(".")[2] for name in listed}
    return _having(skeleton.modules, targets) - _having(skeleton.modules, [*frozen, *keys.never_adapted])


def _freeze_language_model(job: Job, skeleton: Skeleton, flags: _Flags) -> None:
    if not job.take(flags.language):
        return
    if job.kind in ("rm", "seq_cls"):
        job.leave(flags.language, "list the language model's layers, without the head, in model.freeze")
    else:
        _freeze(job, rf"^(?!({'|'.join(map(re.escape, skeleton.towers))})(\.|$))")


def _freeze(job: Job, pattern: str) -> None:
    job.put("model.freeze", [*(job.config.safe_get("model.freeze") or ()), pattern])


def _targets_setting(job: Job) -> str:
    return {TRL: "lora_target_modules", SWIFT: "target_modules", LLAMA_FACTORY: "lora_target"}[job.peer]


def _check_adapter(job: Job, skeleton: Skeleton, adapted: set[str]) -> None:
    if others := adapted - skeleton.linear:
        job.leave(_targets_setting(job), f"it covers {min(others)}, and only a tower's linear layers are adapted here")
    if saved := _matched_by_peft(skeleton.modules, job.config.safe_get("model.lora.modules_to_save") or ()):
        setting = {TRL: "lora_modules_to_save", SWIFT: "modules_to_save", LLAMA_FACTORY: "additional_target"}[job.peer]
        job.leave(setting, f"it trains {min(saved)} whole, and a tower gets an adapter here. {_SET_BY_HAND}")


def _train(job: Job, skeleton: Skeleton, names: set[str], trained: set[str]) -> None:
    """Choose the least `train_towers` that covers the `trained` among the `names`, and freeze the rest of it."""
    if not trained:
        return
    is_projector = trained <= inside(names, skeleton.projector)
    parts = skeleton.projector if is_projector else skeleton.towers
    job.put("model.train_towers", "projector" if is_projector else "all")
    if spared := inside(names, parts) - trained:
        _freeze(job, pattern_of(spared, names, skeleton.towers))
    if job.config.safe_get("model.lora") is not None and (whole := skeleton.without_linear.intersection(parts)):
        _freeze(job, rf"^({'|'.join(map(re.escape, sorted(whole)))})\.")  # It would be trained whole.


def _convert_groups(job: Job, skeleton: Skeleton, names: set[str], trained: set[str]) -> None:
    """Put groups first for ms-swift's own rates, and for the norms in towers that transformers decays after all."""
    optimizer = job.config.train.optimizer
    later = job.config.safe_get("train.optimizer.options.groups") or []
    if job.peer != TRL and job.take(_FLAGS[job.peer].language):  # A group that matches nothing would be refused.
        later = [group for group in later if "weight_decay" not in group]
    rates: dict[str, float] = {}
    if job.peer == SWIFT and not any(map(job.given.get, ("optimizer", "use_muon", "lorap_lr_ratio"))):
        projector = inside(trained, skeleton.projector)
        for setting, part in (("vit_lr", trained - projector), ("aligner_lr", projector)):
            if (rate := job.number(setting)) is not None:
                rates |= dict.fromkeys(part, rate)
    undecayed = [group["pattern"] for group in later if group.get("weight_decay") == 0]
    members: dict[tuple[float, float], set[str]] = {}
    for name in trained:
        usual = 0.0 if any(re.search(pattern, name) for pattern in undecayed) else optimizer.weight_decay
        decay = optimizer.weight_decay if name in skeleton.decayed or name in skeleton.linear else 0.0
        if name in rates or decay != usual:
            members.setdefault((rates.get(name, optimizer.lr), decay), set()).add(name)
    groups: list[dict[str, Any]] = [
        {"pattern": pattern_of(chosen, names, skeleton.towers), "lr": rate, "weight_decay": decay}
        for (rate, decay), chosen in sorted(members.items())
    ]
    optimizer.get("options", {}).pop("groups", None)
    job.put("train.optimizer.options.groups", [*groups, *later] or None)
