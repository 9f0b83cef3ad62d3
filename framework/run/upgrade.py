"""Rewrites what an earlier release stored about a run, so that all other code reads the present form alone.

Tensor files are not rewritten. `ModelSource.had_weights_hash` and `towers.present_name` need the model to read older
ones, and so stay with loading.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.checkpoint import Checkpoint
from framework.config import Config
from framework.core import user_code
from framework.core.files import read_json_file
from framework.core.log import read_log
from framework.core.runtime import distributed
from framework.core.secret import hidden
from framework.memory.budget import plan_settings
from framework.run.changed_defaults import with_new_keys

# What a run without an identity did in place of each of these keys. `CHANGED_DEFAULTS` has the later ones.
_VALUES_BEFORE_KEYS_EXISTED: dict[str, Any] = {
    "dataset.max_rows": None,
    "dataset.val_split": "row",
    "preprocessor.train_turns": "all",
    "model.quantization": None,
    "ref_model.quantization": None,
    "model.new_tokens": None,
    "model.freeze": None,
    "model.lora.use_dora": False,
    "model.lora.use_rslora": False,
    "model.lora.modules_to_save": [],
    "model.lora.rank_pattern": {},
    "model.lora.alpha_pattern": {},
    "train.activation_offload": "auto",
    "train.optimizer.options.groups": [],
    "train.router_loss_coefficient": 0.0,
}
# Before a run had an identity, the config could not ask for these options of peft's, so only the user's code could.
_OPTIONS_BEYOND_THE_CONFIG = "use_rslora", "use_dora", "alpha_pattern", "rank_pattern", "modules_to_save", "lora_bias"


def upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint with its state in the present form. All ranks call it together."""
    work_dir = checkpoint.path.parent.parent
    return Checkpoint(checkpoint.path, distributed.run_on_main(lambda: upgrade(checkpoint.state, work_dir)))


def upgrade(stored: Mapping[str, Any], work_dir: Path) -> dict[str, Any]:
    """Return the present form of a checkpoint's `state.json`, or of the `identity.json` that holds a part of that.

    Args:
        stored: The file's content, as this or any earlier release wrote it. It is not changed.
        work_dir: The run's work folder, whose log and exports hold what older states lack.

    Returns:
        The state with every entry that `Checkpointer.save` writes. `origin`, `probe` and `dither` are None, and
        `contents` and `identity` lack entries, where the run recorded none. Three entries are derived:
        `users_adapter`, the config of an adapter that the user's code made, and for a run that began with earlier
        defaults, `began_compiled` and `began_in`, which is a precision. They are None otherwise.
    """
    state = {
        "contents": {},
        "identity": {},
        "origin": None,
        "probe": None,
        "dither": None,
        **copy.deepcopy(dict(stored)),
    }
    state["config"] = hidden(state["config"])  # Earlier releases stored secrets.
    identity = state["identity"]
    if identity.get("code_scheme") != user_code.SCHEME:
        identity.pop("code", None)
    if identity:
        state["users_adapter"] = None if identity["is_as_configured"] else identity["peft_config"]
    else:
        state["config"] = _with_later_keys(state["config"])
        state["users_adapter"] = _exported_adapter(work_dir)
    state["config"] = with_new_keys(state["config"])
    state["budget"] = _upgrade_budget(state.get("budget", {}), state["config"])
    for settings in (state["config"], state["budget"].get("settings", {})):
        if (settings.get("parallel") or {}).get("type") == "FullyShardedDataParallel":
            settings["parallel"].setdefault("expert_parallel_size", 1)

    # A run that began before rounding kept small updates also seldom compiled, and took fp32 on a card without bf16.
    start: Mapping[str, Any] = {}
    if not state.setdefault("keeps_small_updates", False) and "step" in state:
        start = [start, *read_log(work_dir / "log.jsonl", mode="start")][-1]
    state["began_compiled"] = start.get("compile")
    state["began_in"] = start.get("precision")
    return state


def _with_later_keys(saved: Mapping[str, Any]) -> dict[str, Any]:
    config = Config(saved)
    for key, value in _VALUES_BEFORE_KEYS_EXISTED.items():
        parent, _, name = key.rpartition(".")
        if (section := config.safe_get(parent)) is not None and name not in section:
            section[name] = value
    return config.to_dict()


def _exported_adapter(work_dir: Path) -> dict[str, Any] | None:
    paths = (work_dir / export / "adapter" / "adapter_config.json" for export in ("output", "output_best"))
    adapter: dict[str, Any] = next((read_json_file(path) for path in paths if path.exists()), {})
    return adapter if any(map(adapter.get, _OPTIONS_BEYOND_THE_CONFIG)) else None


def _upgrade_budget(budget: Mapping[str, Any], config: Mapping[str, Any]) -> Mapping[str, Any]:
    """`setting` was the `repr` of a tuple, of which the config lacks only the device's type and the world size."""
    found = re.search(r"'(cpu|cuda|npu)', (\d+), ", budget.get("setting", ""))
    if found is None:
        return budget
    world_size = int(found[2])
    later_entries = {"offload": False, "tiles": False, "long_tokens": 0, "ceiling": 0, "shard_size": world_size}
    return {**later_entries, **budget, "settings": plan_settings(config, found[1], world_size)}
