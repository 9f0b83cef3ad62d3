"""`RunIdentity`: all that a run was made from, taken once at its start."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any, get_args

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from framework.config.lora import split_commas
from framework.config.recipe import Difference, differences, recipe_changes
from framework.config.schema import MODEL_ROLES, Change
from framework.core import ConfigError, Model, Tokenizer, UserError, bullets
from framework.core.runtime import distributed
from framework.core.secret import hidden
from framework.core.used_code import describe_used_code
from framework.core.user_code import SCHEME, describe_code
from framework.engine import Engine
from framework.losses import LOSSES
from framework.models import Fingerprint, has_adapter, model_source
from framework.objectives import Objective
from framework.optim import LR_SCHEDULERS, OPTIMIZERS
from framework.rl.rewards import Reward
from framework.rl.rewards.reward_model import RewardModel

# These say how an optimizer computes, or where an adapter came from, and not what either does.
_IGNORED_OF_OPTIMIZERS = {"params", "param_names", "fused", "foreach", "capturable", "initial_lr"}
_IGNORED_OF_ADAPTERS = {"base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"}
_JSON_TYPES = bool, int, float, str, tuple, list, type(None)
_CHANGED_PARTS = {
    "reward_files": Difference("train.rewards", "the content of a file that a reward reads differs"),
    "tokenizer": Difference("tokenizer", "its vocabulary differs"),
    "left_out_weights": Difference("model.name_or_path", "its towers or other untrained layers differ"),
    "image_towers": Difference("model.name_or_path", "its image towers differ"),
    "image_processor": Difference("model.name_or_path", "the settings of its image processor differ"),
}


class RunIdentity:
    """The recipe, the content of the data and the models, and the user's code. Resuming and exports check it.

    Files are compared by what they hold, so they may move. A part that a saved identity lacks is not compared.

    Args:
        objective: The run's objective.
        engine: The run's engine.
        optimizers: The optimizer and the scheduler that the caller has built, or None for each.
        components: Further classes or functions that shape the result, such as the trainer's class.

    Attributes:
        contents: The hashes of data and weights, by the config key that names them.
        details: The other parts, as JSON values.
    """

    def __init__(
        self,
        objective: Objective,
        engine: Engine,
        optimizers: tuple[Optimizer | None, LRScheduler | None],
        *components: object,
    ) -> None:
        self.objective = objective
        self.engine = engine
        self.cfg = objective.cfg
        train = self.cfg.train
        code = describe_code(
            *components,
            objective,
            objective.source,
            *objective.users_components(),
            *(LOSSES.get(str(part.get("type"))) for part in nested_values(train.loss) if isinstance(part, Mapping)),
        )
        self.contents: dict[str, str] = {}
        self.details: dict[str, Any] = {"code": code, "code_scheme": SCHEME}
        if used := describe_used_code(*objective.users_components()):
            self.details["used_code"] = {name: found for name, found in used.items() if name not in code}
        self.add_optimizers(*optimizers, objective.source.loaded)

    def add_optimizers(self, optimizer: Optimizer | None, scheduler: LRScheduler | None, model: Model | None) -> None:
        """Add the optimizer and the scheduler that the user's code has built for `model`, or else the config's."""
        train = self.cfg.train
        self.details["optimizers"] = hidden(_describe_optimizers(optimizer, scheduler, model))
        self.details["code"] |= describe_code(
            optimizer or OPTIMIZERS.get(train.optimizer.type),
            scheduler or LR_SCHEDULERS.get(train.lr_scheduler.type),
            *getattr(scheduler, "lr_lambdas", ()),
        )

    def add_data(self) -> None:
        """Add the training rows and the tokenizer. All ranks call it together."""
        self.contents["dataset.train"] = self.objective.data.train.fingerprint()
        if len(set(distributed.gather(self.contents["dataset.train"]))) > 1:
            raise ConfigError("dataset.train: the ranks have read different rows. Give every machine the same files.")
        self.details["tokenizer"] = vocabulary_hash(self.objective.data.tokenizer)

    def add_models(self, reference: Fingerprint | None) -> None:
        """Add the loaded model, and any separate `reference` or teacher."""
        own = self.engine.fingerprint
        for key in reversed(self.cfg.models):
            if fingerprint := own if key == "model" else reference:
                self.contents[f"{key}.name_or_path"] = fingerprint.weights
                self.details[f"{key}.config"] = fingerprint.settings
                self.details["code"] |= fingerprint.code
        adapter = self.engine.setup.model.active_peft_config.to_dict() if has_adapter(self.engine.setup.model) else None
        self.add_rewards()
        if vision := self.engine.loaded.packed.vision:
            self.details |= {"image_towers": vision.weights_hash, "image_processor": vision.processor.settings}
        self.details |= {
            "base_weights": own.base,
            "left_out_weights": own.left_out,
            "peft_config": json.loads(json.dumps(adapter, default=_as_json)),
            "is_as_configured": self.engine.setup.is_as_configured,
            "has_model_code": self.engine.has_users_model_code,
            "transformers": version("transformers"),
        }

    def add_rewards(self) -> None:
        """Add the files and the weights that the reward functions have loaded."""
        judges = [one for one in self.engine.workload.companions if isinstance(one, RewardModel)]
        rewards = [one for one in self.engine.workload.companions if isinstance(one, Reward)]
        self.details |= {
            "reward_files": [_hash_of_json(one.file_content) for one in rewards if one.file_content is not None],
            "reward_models": [{"name": hidden(one.source.name), "weights": one.weights} for one in judges],
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the entries that a checkpoint's `state.json` and the work folder's `identity.json` keep."""
        return {"config": self.cfg.to_dict(), "contents": self.contents, "identity": self.details}

    def changes(self, saved: Mapping[str, Any]) -> list[Difference]:
        """Return how the parts that are known so far differ from the `saved` ones. All ranks call it together."""
        return distributed.gather(list(self._differences(saved)))[0]

    def require_meant(self, changes: Sequence[Difference], problem: str, advice: str, last: str = "") -> None:
        """Raise a UserError of the `problem`, `advice` and `last` line, unless `resume_despite` names each change."""
        meant = split_commas(self.cfg.train.resume_despite)
        if refused := [change for change in changes if _kind_of(change) not in meant]:
            if all(map(_kind_of, refused)):
                kinds = json.dumps(sorted({*meant, *(kind for change in refused if (kind := _kind_of(change)))}))
                advice += f" If they are meant, go on with train.resume_despite='{kinds}'."
            raise UserError(f"{problem}:\n{bullets(refused)}\n{advice}\n{last}".rstrip())

    def has_content(self, key: str, saved_hash: str, present_hash: str) -> bool:
        """Return whether the content that the config's `key` names is what a checkpoint has `saved_hash` for."""
        if saved_hash == present_hash:
            return True
        if key == "ref_model.name_or_path":
            return model_source(self.cfg.models["ref_model"], "ref_model").had_weights_hash(saved_hash)
        return key == "model.name_or_path" and self.engine.setup.source.had_weights_hash(saved_hash)

    def model_changes(self, saved: Mapping[str, Any]) -> list[Difference]:
        """Return how the loaded model's config and adapter differ from those of the `saved` identity."""
        before = saved["identity"]
        now = self.details
        changes = []
        for key in (f"{role}.config" for role in MODEL_ROLES):
            if key in before and key in now:
                found = differences(before[key], now[key])
                changes += [Difference(f"{key}.{one.key}", one.description) for one in found]
        # An adapter of the config's is compared there, where peft's own names for its layers do not matter.
        if "peft_config" in before.keys() & now.keys() and not (before["is_as_configured"] and now["is_as_configured"]):
            was, is_now = (_without(side["peft_config"], _IGNORED_OF_ADAPTERS) for side in (before, now))
            changes += differences(was, is_now, "peft_config")
        return changes

    def _differences(self, saved: Mapping[str, Any]) -> Iterator[Difference]:
        before = saved["identity"]
        now = self.details
        yield from recipe_changes(saved["config"], self.cfg)
        for key, content_hash in self.contents.items():
            if not self.has_content(key, saved["contents"].get(key, content_hash), content_hash):
                is_built = key == "model.name_or_path" and not self.engine.setup.is_as_configured
                advice = ". If your code draws weights, seed it" if is_built else ""
                if key.startswith("dataset") and self.engine.setup.source.seeing:
                    advice = ", in its rows or in their images"
                yield Difference(key, f"its content differs{advice}")
        yield from self.model_changes(saved)
        for part, change in _CHANGED_PARTS.items():
            if part in before and part in now and before[part] != now[part]:
                yield change
        for was, is_now in zip(before.get("reward_models", ()), now.get("reward_models", ()), strict=False):
            if was["weights"] != is_now["weights"]:
                yield Difference("train.rewards", f"the weights of the reward model '{is_now['name']}' differ")
        if "optimizers" in before:
            yield from differences(before["optimizers"], now["optimizers"], "optimizers")
        if "code" in before:
            # The code inside the model is known only once that is loaded.
            names = now["code"].keys() | (before["code"].keys() if "base_weights" in now else set())
            for name in sorted(names):
                if name not in before["code"]:
                    yield Difference("code", f"{name} is new")
                elif name not in now["code"]:
                    yield Difference("code", f"{name} is gone")
                elif before["code"][name] != now["code"][name]:
                    yield Difference("code", f"{name} has been edited")
            # What is new or gone here has a caller that has been edited.
            for name, found in sorted(now.get("used_code", {}).items()):
                if before.get("used_code", {}).get(name, found) != found:
                    yield Difference("code", f"{name} has been edited")


def vocabulary_hash(tokenizer: Tokenizer) -> str:
    """Return a hash of a tokenizer's tokens and their ids."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()


def _kind_of(change: Difference) -> str | None:
    """Return the value of `train.resume_despite` that allows this change, if any does."""
    return next((kind for kind in get_args(Change) if f"{change.key}.".startswith(f"{kind}.")), None)


def nested_values(value: object) -> Iterator[object]:
    """Yield a JSON value, and every value inside it."""
    yield value
    if isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from nested_values(part)


def _describe_optimizers(
    optimizer: Optimizer | None, scheduler: LRScheduler | None, model: Model | None
) -> dict[str, Any]:
    """Return the settings of the caller's own optimizer and scheduler, before a step changes them."""
    described: dict[str, Any] = {"optimizer": None, "scheduler": None}
    if optimizer is not None:
        groups = {
            f"group {number}": _without(group, _IGNORED_OF_OPTIMIZERS) | {"lr": group.get("initial_lr", group["lr"])}
            for number, group in enumerate(optimizer.param_groups)
        }
        names = {} if model is None else {parameter: name for name, parameter in model.named_parameters()}
        for described_group, group in zip(groups.values(), optimizer.param_groups, strict=True):
            members = sorted(names.get(parameter, "") for parameter in group["params"])
            described_group["parameters"] = hashlib.sha256(repr(members).encode()).hexdigest()[:8]
        described["optimizer"] = {"type": type(optimizer).__name__, "groups": len(groups), **groups}
    if scheduler is not None:
        settings = {name: value for name, value in vars(scheduler).items() if isinstance(value, _JSON_TYPES)}
        progress = {name for name in settings if name.startswith("_") or name in ("last_epoch", "optimizer")}
        described["scheduler"] = {"type": type(scheduler).__name__, **_without(settings, progress)}
    return json.loads(json.dumps(described, default=_as_json))


def _without(mapping: Mapping[str, Any] | None, keys: set[str]) -> Any:
    return None if mapping is None else {key: value for key, value in mapping.items() if key not in keys}


def _as_json(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    # transformers gives its schedules their lengths as the keywords of a partial function.
    return getattr(value, "keywords", type(value).__name__)


def _hash_of_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
