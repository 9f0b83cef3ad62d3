"""Write the half-done runs in `tests/checkpoint/` with the release that is named: 587deb7 or 170c43a.

    PYTHONPATH=RELEASED_CHECKOUT python tests/released/write_checkpoints.py RELEASE

Never write them with the present code: they show that it continues what the release began. Each folder holds the
config and rows, the work folder of a run that was killed after step 2, and the log and weights of the same run left
unbroken. They train the model in `format_1/model`, unless they have one of their own.
"""

import contextlib
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import framework
from tests.support import families, online, sentences, tiny
from tests.support.runs import KillBefore, Killed, chats, judged, pairs, without_timings, write_jsonl

FIXTURES = Path(__file__).parents[1] / "checkpoint"
# A size that the planner would never choose here, so a resumed run can only have it from the checkpoint.
MAX_TOKENS = 160
SHARED = {
    "device": "cpu",
    "model.name_or_path": "model",
    "dataset.train": "rows.jsonl",
    "train.work_dir": "run",
    "train.precision": "fp32",
    "train.max_epochs": 2,
    "train.dataloader.global_batch_size": 4,
    # With the usual epsilon, Adam would blow rounding up wherever a gradient is zero in theory.
    "train.optimizer": {"lr": 0.01, "eps": 0.001},
    "train.checkpoint.period": {"by_epoch": False, "interval": 2},
    "train.logging.tensorboard": False,
    "evaluation.period.by_epoch": False,
    "dataset.val_ratio": 0.25,
}
RUNS_OF_587DEB7 = {
    "lora": (pairs(16), {"train.type": "dpo-trainer", "model.lora": {"r": 2}}),
    "kto": (
        judged(16),
        {
            "train.type": "kto-trainer",
            "train.checkpoint.best": {"metric_key": "loss"},
            # No evaluation beats the first by this much, so the run stops at step 5 if the hook keeps its count.
            "train.hooks": [{"type": "EarlyStopHook", "metric_key": "loss", "patience": 4, "min_delta": 10.0}],
        },
    ),
    "embedding": (sentences.triples(16), {"train.type": "embedding-trainer", "train.loss.mrl_dims": [8, 4]}),
    # The saved memory plan names the parallel layout, and only Megatron on several processes has one.
    "megatron": (pairs(16), {"train.type": "dpo-trainer", "model.lora": {"r": 2}, "megatron.context_parallel_size": 2}),
    "gemma3": (pairs(16), {"train.type": "dpo-trainer", "model.lora": {"r": 2}}),
    "qwen3_5": (pairs(16), {"train.type": "dpo-trainer"}),
}
_PLUG_IN = {
    "plugins": ["custom.py"],
    "train.type": "top-layer-dpo-trainer",
    "train.loss": {"type": "squared-hinge", "beta": 0.1},
    "train.hooks": [{"type": "SpikeHook", "limit": 0.0}],
    "evaluation.metrics": ["win-rate"],
}
RUNS_OF_170C43A = {
    "grpo": (
        online.prompts(16),
        {
            "train.type": "grpo-trainer",
            "train.rewards": online.REWARD,
            "train.rollout": online.ROLLOUT,
            "train.loss.beta": 0.1,
            "model.lora": {"r": 2},
        },
    ),
    "distill": (
        chats(16),
        {
            "train.type": "distill-trainer",
            "teacher": "teacher",
            "train.on_policy": 0.5,
            "train.rollout.max_new_tokens": 4,
        },
    ),
    "reward": (pairs(16), {"train.type": "reward-trainer"}),
    "plugin": (pairs(16), _PLUG_IN),
    "fsdp": (pairs(16), {"train.type": "dpo-trainer", "parallel.type": "FullyShardedDataParallel"}),
    # It continues an adapter, at what was then the default rate.
    "adapter": (
        pairs(16),
        {"train.type": "dpo-trainer", "model.name_or_path": "adapter", "train.optimizer": {"eps": 1e-3}},
    ),
    # These two have a base in bf16, and updates far below its resolution.
    "bf16": (pairs(16), {"train.type": "dpo-trainer", "train.precision": "bf16", "train.optimizer": {"lr": 1e-6}}),
    "bf16_base": (pairs(16), {"train.type": "dpo-trainer", "model.lora": {"r": 2}, "train.precision": "auto"}),
}
# The prefix of each release's folders, and its runs.
RELEASES = {"587deb7": ("format_1", RUNS_OF_587DEB7), "170c43a": ("identity", RUNS_OF_170C43A)}
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
# The release loaded Gemma 3 with its tower, and Qwen3.5 as the text-only class.
OWN_MODELS = {
    "gemma3": {**SMALL, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5": {**SMALL, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1},
}


def train(fixture, kill_before=0):
    """Train a fixture's config in the working directory, with a cache of its own."""
    shutil.copytree((fixture if (fixture / "model").exists() else FIXTURES / "format_1") / "model", "model")
    shutil.copytree(fixture, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("unbroken*"))
    os.environ["ESPALIER_CACHE"] = os.path.abspath("cache")
    from tests.support.ranks import free_port, rank_environment

    environments = [{}]
    if json.loads(Path("job.json").read_text()).keys() & {"megatron", "parallel"}:
        port = free_port()
        environments = [rank_environment(rank, 2, port) for rank in range(2)]
    context = multiprocessing.get_context("fork")  # Each run has processes of its own, where it registers its plug-ins.
    ranks = [
        context.Process(target=train_on_this_rank, args=(kill_before, environment)) for environment in environments
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0


def train_on_this_rank(kill_before, environment):
    os.environ.update(environment)
    trainer = framework.build_trainer(default_args={"cfg_file": "job.json", "callbacks": KillBefore(kill_before)})
    trainer.max_tokens = MAX_TOKENS
    with contextlib.suppress(Killed):
        trainer.train()


def write_inputs(fixture, name):
    """Write the models and the code that a run has of its own."""
    shared = FIXTURES / "format_1" / "model"
    if name in OWN_MODELS:
        families.save(fixture / "model", name, **OWN_MODELS[name])
    if name.startswith("bf16"):
        shutil.copytree(shared, fixture / "model")
        transformers.AutoModelForCausalLM.from_pretrained(shared, dtype=torch.bfloat16).save_pretrained(
            fixture / "model"
        )
    if name == "distill":
        tiny.save(fixture / "teacher", seed=1, **SMALL)
    if name == "adapter":
        base = transformers.AutoModelForCausalLM.from_pretrained(shared)
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
        adapted.active_peft_config.base_model_name_or_path = "model"
        adapted.save_pretrained(fixture / "adapter")
        (fixture / "adapter" / "README.md").unlink()
    if name == "plugin":
        shutil.copy(Path(framework.__file__).parents[1] / "configs" / "custom.py", fixture)


def write_fixture(prefix, name, rows, options):
    fixture = FIXTURES / f"{prefix}_{name}"
    if fixture.exists():
        return
    fixture.mkdir()
    write_inputs(fixture, name)
    cfg = framework.Config()
    cfg.merge_from_dict(SHARED | options)
    cfg.dump(fixture / "job.json")
    write_jsonl(fixture / "rows.jsonl", rows)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train(fixture)
        lines = [without_timings(json.loads(line)) for line in Path("run/log.jsonl").read_text().splitlines()]
        write_jsonl(fixture / "unbroken.jsonl", [line for line in lines if line["mode"] in ("train", "eval", "best")])
        shutil.copy("run/output/model.safetensors", fixture / "unbroken.safetensors")
        if Path("run/output_best").exists():
            shutil.copy("run/output_best/model.safetensors", fixture / "unbroken_best.safetensors")

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train(fixture, kill_before=3)
        for file in Path("run").rglob("*.json"):  # The base model's path is saved in full. Make it relative.
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        shutil.copytree("run", fixture / "run", ignore=shutil.ignore_patterns(".*"))
        if name == "lora":
            shutil.copytree("cache/reference", fixture / "reference")
            (fixture / "transformers_version.txt").write_text(transformers.__version__ + "\n")


if __name__ == "__main__":
    if Path(framework.__file__).parents[1] == Path(__file__).parents[2]:
        raise SystemExit("This would run the present code. Set PYTHONPATH to a checkout of the release.")
    prefix, runs = RELEASES[sys.argv[1]]
    for name, (rows, options) in runs.items():
        write_fixture(prefix, name, rows, options)
