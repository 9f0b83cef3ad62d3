from dataclasses import dataclass, field

import pytest

from framework.config.frozen import frozen_section
from framework.config.recipe import keys_that_may_change, recipe_changes
from framework.config.schema import RunConfig, with_extra_keys

RELEASED = {
    *("framework", "task", "pipeline", "plugins", "device", "parallel", "megatron", "evaluation"),
    *(f"{model}.{key}" for model in ("model", "ref_model") for key in ("name_or_path", "hub", "trust_remote_code")),
    *(f"dataset.{key}" for key in ("train", "val", "on_bad_row", "encoding")),
    *(f"train.{key}" for key in ("work_dir", "max_epochs", "max_iters", "logging", "checkpoint", "hooks", "export")),
    *(f"train.dataloader.{key}" for key in ("max_tokens", "batch_size_per_gpu")),
    *(f"train.optimizer.{key}" for key in ("fused", "foreach", "options.cumulative_iters")),
    "train.activation_checkpointing",
    "train.compile",
}


def test_the_keys_that_may_change_are_the_released_ones_and_those_since():
    assert keys_that_may_change() == RELEASED | {
        *(f"dataset.{key}" for key in ("val_split", "ignore_fields", "image_folder", "fetch_images")),
        *(f"preprocessor.{key}" for key in ("date", "max_turns", "unrendered", "image_cache_gb")),
        "train.activation_offload",
        "train.resume_despite",
        "train.resume_from",
        "unconverted",
        *(f"{role}.{key}" for role in ("model", "ref_model", "teacher") for key in ("ignore_tensors", "despite")),
        *(f"teacher.{key}" for key in ("name_or_path", "hub", "trust_remote_code")),
        *(f"train.rollout.{key}" for key in ("num_generations_eval", "timeout", "patience", "max_reset_tokens")),
        *(
            f"train.rollout.environment.{name}{key}"
            for name in ("", "*.")
            for key in ("url", "headers", "max_sessions", "max_wait")
        ),
        *(f"train.rollout.engine.{key}" for key in ("url", "timeout", "retries", "concurrency")),
        *(f"train.rollout.engine.{key}" for key in ("importance_sampling", "importance_sampling_cap")),
        *(f"train.rollout.engine.{key}" for key in ("max_logp_difference", "dtype", "enforce_eager", "max_num_seqs")),
        *(f"train.rollout.engine.{key}" for key in ("kv_cache_memory_bytes", "max_num_batched_tokens")),
        *(f"train.rollout.engine.{part}_config" for part in ("attention", "compilation", "kernel")),
    }


def test_only_changes_of_the_recipe_are_listed():
    before = {
        "model": {"name_or_path": "here", "lora": None},
        "train": {"seed": 42, "max_epochs": 1, "optimizer": {"lr": 0.1, "fused": None}, "removed": 1},
        "preprocessor": {"chat_template": "a"},
        "evaluation": {"period": {"interval": 1}},
    }
    now = {
        "model": {"name_or_path": "there", "lora": {"r": 4}},
        "train": {"seed": 42, "max_epochs": 2, "optimizer": {"lr": 0.2, "fused": True, "added": 1}},
        "preprocessor": {"chat_template": "b" * 100},
        "evaluation": {"period": {"interval": 2}},
    }
    assert recipe_changes(before, frozen_section(RunConfig, before)) == []
    assert list(map(str, recipe_changes(before, frozen_section(RunConfig, now)))) == [
        'model.lora: was null, now {"r": 4}',
        f'preprocessor.chat_template: was "a", now "{"b" * 79}',
        "train.optimizer.lr: was 0.1, now 0.2",
    ]


@dataclass(frozen=True)
class Nested:
    weights: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Keys:
    weights: dict[str, float | None] = field(default_factory=dict)
    tables: dict[str, dict[str, float]] = field(default_factory=dict)
    nested: Nested = field(default_factory=Nested)


@pytest.mark.parametrize(
    ("before", "now", "key"),
    [
        ({"weights": {"y": 1}}, {"weights": {"y": 1, "x": 100}}, "train.weights"),
        ({"weights": {"x": 100}}, {"weights": {}}, "train.weights"),
        ({"weights": {}}, {"weights": {"x": None}}, "train.weights"),
        ({"tables": {"a": {}}}, {"tables": {"a": {"x": 1}}}, "train.tables.a"),
        ({"nested": {"weights": {}}}, {"nested": {"weights": {"x": 1}}}, "train.nested.weights"),
    ],
)
def test_an_entry_that_joins_or_leaves_a_users_dict_is_a_change(before, now, key):
    config_class = with_extra_keys([Keys])
    saved, present = (
        frozen_section(config_class, {"model": {"name_or_path": "here"}, "train": train}) for train in (before, now)
    )
    assert recipe_changes(saved.to_dict(), saved) == []
    assert [change.key for change in recipe_changes(saved.to_dict(), present)] == [key]
