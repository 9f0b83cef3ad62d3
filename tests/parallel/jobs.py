"""Training jobs of three steps, the last on one row, and the layouts that spread them over processes.

A case is named `recipe-layout`, such as `dpo-fsdp`, after an entry of `RECIPES` and one of `LAYOUTS`.
"""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framework.core.log import read_json_lines
from tests.support import families, online, oracle, ranks, seeing, sentences, served, sparse, tiny
from tests.support.gpt3 import write_gpt3
from tests.support.runs import ROWS, read_log, without_timings
from tests.support.vllm_mock import VllmServer


def megatron(tensor=1, pipeline=1, context=1, virtual=None, sequence=False):
    names = "tensor_model", "pipeline_model", "context", "virtual_pipeline_model"
    sizes = {
        f"{name}_parallel_size": size for name, size in zip(names, (tensor, pipeline, context, virtual), strict=True)
    }
    return {"megatron": {**sizes, "sequence_parallel": sequence}}


_NOTHING_KEPT = {
    "stage": 3,
    **{f"stage3_{name}": 0 for name in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")},
}
LAYOUTS = {
    "ddp": {},
    "fsdp": {"parallel.type": "FullyShardedDataParallel"},
    # For 4 processes, as two machines of two.
    "hybrid": {"parallel.type": "FullyShardedDataParallel"},
    "hybrid_by_hand": {"parallel": {"type": "FullyShardedDataParallel", "shard_size": 2}},
    "hybrid_of_three": {"parallel": {"type": "FullyShardedDataParallel", "shard_size": 3}},
    **{
        f"ep{size}": {"parallel": {"type": "FullyShardedDataParallel", "expert_parallel_size": size}}
        for size in (2, 3, 4)
    },
    "hybrid_ep2": {"parallel": {"type": "FullyShardedDataParallel", "shard_size": 2, "expert_parallel_size": 2}},
    **{f"zero{stage}": {"parallel": {"type": "DeepSpeed", "stage": stage}} for stage in (1, 2, 3)},
    # By default ZeRO-3 keeps small or soon reused weights gathered, which in a tiny model is all of them.
    "zero3_bare": {"parallel": {"type": "DeepSpeed", "config": {"zero_optimization": _NOTHING_KEPT}}},
    "tp": megatron(tensor=2),
    "sp": megatron(tensor=2, sequence=True),
    "pp": megatron(pipeline=2),
    "vpp": megatron(pipeline=2, virtual=2),
    "cp": megatron(context=2),
    "mdp": megatron(),
    # For 8 processes.
    "tp_pp_cp": megatron(2, 2, 2, sequence=True),
    "pp4_dp": megatron(pipeline=4),
    "cp4_dp": megatron(context=4),
}
_LORA = {"model.lora": {"r": 4}, "train.activation_checkpointing": True}
_GENERATE = {"evaluation": {"metrics": ["ppl", "text-gen-metric"], "generation": {"max_new_tokens": 3}}}
_SEVERAL_PASSES = {"train.dataloader": {"global_batch_size": 9, "max_tokens": 30}, "train.max_iters": 3}
_ONLINE = {"train.rewards": online.REWARD, "train.rollout": online.ROLLOUT | {"temperature": 0.9}}
_IN_PROCESS = {**_ONLINE, "train.rollout.engine": {"type": "vllm"}}
_MERGED_NF4 = {"model.quantization": "nf4", "train.export.merge_into": "quantized"}
_IDLE = {"train.rewards": {"type": "regex", "pattern": "never this"}, "train.rollout.patience": None}
_DICE = {
    "plugins": [str(ranks.ROOT / "tests/support/dice.py")],
    "train.rewards": "thrown",
    "train.rollout": online.ROLLOUT | {"environment": "dice"},
}
_NEW_TOKENS = {"model.new_tokens": ["assistant", "north"]}
_GROUPS = {"train.optimizer.options.groups": [{"pattern": "norm", "weight_decay": 0.5}, {"pattern": "mlp", "lr": 1e-4}]}
_MATRYOSHKA = {"train.loss.mrl_dims": [32, 8], "evaluation.metrics": ["infonce", "retrieval"]}
# The trainer, the model, and the options. The vocabulary of 269 is a prime.
RECIPES = {
    "sft": ("sft", "llama", _GENERATE),
    "dpo": ("dpo", "qwen3", {}),  # Tied embeddings, and a norm on each head.
    "kto": ("kto", "llama", {"train.activation_checkpointing": True}),
    "grpo": ("grpo", "llama", {**_ONLINE, "train.loss": {"beta": 0.1, "num_iterations": 2}}),
    "grpo_lora": ("grpo", "qwen3", {**_ONLINE, **_LORA, "train.loss.type": "rloo"}),
    "grpo_environment": ("grpo", "llama", _DICE),
    "grpo_lag": ("grpo", "llama", {**_ONLINE, "train.rollout.lag": 1, "train.loss.beta": 0.1}),
    "grpo_vllm": ("grpo", "llama", {**_IN_PROCESS, **_LORA, **_MERGED_NF4}),
    "grpo_hybrid": ("grpo", "qwen3_5.published", _ONLINE),
    "grpo_idle": ("grpo", "llama", {**_ONLINE, **_IDLE}),
    "distill": ("distill", "llama", {"teacher": "wider", "train.on_policy": 0.5, "train.rollout.max_new_tokens": 4}),
    "distill_top_k": ("distill", "qwen3", {**_LORA, "teacher": "wider", "train.teacher_top_k": 6}),
    "reward": ("reward", "llama", {"train.loss.center_rewards_coefficient": 0.1, "train.max_epochs": 1}),
    "reward_lora": ("reward", "gemma2_bf16", {**_LORA, "train.max_epochs": 1}),
    "cross_encoder": ("reranker", "bert.pairs", {"train.loss.type": "listwise"}),
    "classes": ("classification", "bert.pairs", {"train.max_epochs": 1}),
    "classes_lora": ("classification", "llama", {**_LORA, "train.max_epochs": 1}),
    "yes_no": ("reranker", "qwen3.pairs", {}),
    "new_tokens": ("sft", "qwen3", {**_LORA, **_NEW_TOKENS}),
    "new_tokens_bf16_files": ("dpo", "gemma2_bf16", {**_LORA, **_NEW_TOKENS}),
    "new_tokens_full": ("sft", "llama", _NEW_TOKENS),
    "dora": ("sft", "llama", {"model.lora": {"r": 4, "use_dora": True, "modules_to_save": ["lm_head"]}}),
    "saved_head": ("sft", "llama", {"model.lora": {"r": 4, "modules_to_save": ["lm_head"]}}),
    "ranks": ("sft", "llama", {"model.lora": {"use_rslora": True, "rank_pattern": {"q_proj": 2}}}),
    "frozen": ("sft", "llama", {"model.freeze": ["embed", r"layers\.[01]\."], **_GROUPS}),
    "groups": ("sft", "qwen3", _GROUPS),
    "muon": ("sft", "llama", {"train.optimizer.type": "Muon", **_GROUPS}),
    "weighted": ("sft", "llama", {}),
    "weighted_kto": ("kto", "llama", {}),
    "embedding": ("embedding", "qwen3", _MATRYOSHKA),
    "lora": ("dpo", "gemma2_bf16", _LORA),
    "unmerged": ("dpo", "gemma2_bf16", {**_LORA, "train.export.merge_lora": False}),
    "ref_model": ("dpo", "llama", {"ref_model.name_or_path": "other", "train.loss.type": "aot"}),
    "gpt2": ("sft", "gpt2", _GENERATE),
    "gpt2_lora": ("sft", "gpt2", _LORA),
    "gpt3": ("nlp-gpt3", "gpt3", {"evaluation.generation.max_new_tokens": 3}),
    "one_pass": ("embedding", "qwen3", {"train.dataloader.max_tokens": 4096, "model.pooling": "mean"}),
    "encoder": ("embedding", "bert", _MATRYOSHKA),
    "padded": ("sft", "bloom", {}),
    **{family: ("sft", family, {}) for family in ("phi", "phi3", "olmo2", "mixtral", "gpt_oss")},
    "router_loss": ("dpo", "mixtral", {"train.router_loss_coefficient": 0.5, "train.activation_checkpointing": True}),
    "plain_wrapper": ("plain-wrapper", "llama", {}),
    "torch_ddp": ("torch-ddp", "llama", {}),
    "own_optimizer": ("sft", "llama", {}),
    "half_lora": ("sft", "qwen3_bf16", {**_LORA, "train.precision": "bf16"}),
    "compiled": ("sft", "phi", {"train.compile": True, "train.dataloader.max_tokens": 1024}),
    "dropout": ("dropout-checking", "gpt2_dropout", {}),
    "accumulated": ("sft", "llama", {**_GENERATE, **_SEVERAL_PASSES, "evaluation.period.interval": 3}),
    "buckets": ("bucket-checking", "llama", {"train.dataloader.max_tokens": 30}),
    "fp16": ("sft", "llama", {"train.precision": "fp16"}),
    "bf16": ("sft", "llama", {"train.precision": "bf16"}),
    "nf4": ("dpo", "gpt_oss", {**_LORA, **_GENERATE, "model.quantization": "nf4"}),
    "int8_bf16": ("sft", "qwen3_bf16", {**_LORA, "model.quantization": "int8", "train.precision": "bf16"}),
    "adamw8bit": ("sft", "qwen3", {"train.optimizer.type": "AdamW8bit"}),
}
# Each of today's families has four recipes, such as `gemma4.dpo_lora`.
_FAMILY_RECIPES = {
    "sft": ("sft", _GENERATE),
    "sft_lora": ("sft", {**_GENERATE, "model.lora": {"r": 4}}),
    "dpo": ("dpo", {"train.activation_checkpointing": True}),
    "dpo_lora": ("dpo", _LORA),
}
RECIPES |= {
    f"{family}.{name}": (kind, f"{family}.published", options)
    for family in families.FAMILIES
    for name, (kind, options) in _FAMILY_RECIPES.items()
}
_EXPERTS = {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
RECIPES |= {
    f"{family}.experts": ("sft", f"{family}.published", {**_GENERATE, **_LORA, "model.lora": _EXPERTS})
    for family in ("gpt_oss", "qwen3_5_moe")
}
RECIPES |= {f"{family}.bf16_files": ("sft", f"{family}.published_bf16", _GENERATE) for family in ("gemma4", "qwen3_5")}
# With one row a step, no layout changes the order of a sum.
_ONE_ROW = {"train.precision": "bf16", "train.dataloader.global_batch_size": 1, "train.max_iters": 3}
RECIPES |= {
    f"{family}.bf16": ("gather-checking", f"{family}.published", {**_GENERATE, **_ONE_ROW})
    for family in families.FAMILIES
}
RECIPES["bf16_files"] = "gather-checking", "qwen3_next.published_bf16", _ONE_ROW
_ALL_TOWERS = {"model.train_towers": "all", "train.dataloader.global_batch_size": 2}
_PROJECTOR = {"model.train_towers": "projector", "train.dataloader.global_batch_size": 2}
# Of their six rows, one has no image, so one rank has none in that step.
RECIPES |= {
    "images": ("dpo", "qwen3_vl.seeing", {"train.dataloader.global_batch_size": 2}),
    "towers": ("sft", "qwen3_vl.seeing", {**_ALL_TOWERS, **_GENERATE}),
    "towers_lora": ("dpo", "gemma3.seeing", {**_ALL_TOWERS, **_LORA}),
    "projector": ("grpo", "idefics3.seeing", {**_PROJECTOR, **_ONLINE}),
}
RECIPES |= {f"{family}.towers": ("sft", f"{family}.seeing", _ALL_TOWERS) for family in seeing.FAMILIES}
_MOE_LORA = {"model.lora": _EXPERTS, "train.activation_checkpointing": True}
RECIPES |= {
    "moe": ("sft", "mixtral", {**_GENERATE, "train.dataloader.max_tokens": 60}),
    "moe_lora": ("dpo", "mixtral", _MOE_LORA),
    "moe_grpo": ("grpo", "qwen3_5_moe.published", {**_ONLINE, **_MOE_LORA}),
    "moe_student": ("distill", "mixtral", {"teacher": "wider"}),  # The teacher has no experts.
    "moe_bf16": ("sft", "gpt_oss_bf16", _ONE_ROW),  # Its experts have biases, which stay in fp32.
    "idle_experts": ("kto", "deepseek_v3.one_sided", {}),
    "sparse": ("dpo", "qwen4_text.sparse", {}),  # It has no experts, and its indexers get no gradient.
    "sparse_lora": ("grpo", "deepseek_v32.sparse", {**_ONLINE, **_LORA}),
    "chunked": ("dpo", "llama4_text.sparse", {"train.activation_checkpointing": True}),
}
DROPOUTS = "hidden_dropout_prob", "attention_probs_dropout_prob", "hidden_dropout", "attention_dropout"
LAUNCH_TIMEOUT = 1200


def on_request(*values):
    """For time, these cases run only with ESPALIER_ALL_LAYOUTS=1. Others have the same recipe, or the same layout."""
    return values if os.environ.get("ESPALIER_ALL_LAYOUTS") else ()


def cases(recipes, layouts, further=()):
    layouts = [*layouts, *on_request(*further)]
    return [f"{recipe}-{layout}" for recipe in recipes for layout in layouts]


def model_folder(root, name):
    folder = root / name
    if folder.exists():
        return str(folder)
    family = {"other": "llama"}.get(name, name.removesuffix("_bf16").removesuffix("_dropout"))
    dtype = torch.bfloat16 if name.endswith("bf16") else torch.float32
    if family.endswith(".published"):
        model = families.with_varied_answers(families.model(family.removesuffix(".published")))
        model.to(dtype).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    elif name.endswith(".seeing"):
        seeing.save(folder, name.removesuffix(".seeing"))
    elif name.endswith(".one_sided"):
        model = families.model(name.removesuffix(".one_sided"))
        for buffer_name, bias in model.named_buffers():
            if buffer_name.endswith("e_score_correction_bias"):
                bias[:2] = 10  # Every token goes to the first two experts.
        model.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    elif name.endswith(".sparse"):
        sparse.save(folder, name.removesuffix(".sparse"))
    elif name == "gpt3":
        write_gpt3(folder)
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | dict.fromkeys(DROPOUTS, 0)))
    elif name.endswith(".pairs"):
        sentences.save_for_pairs(folder, name.removesuffix(".pairs"))
    elif name == "wider":
        tiny.save(folder, seed=1, hidden_size=48, vocab_size=tiny.VOCABULARY + 19)
    elif name == "bert":
        sentences.save(folder)
    else:
        depth = {"llama": {"num_hidden_layers": 5}, "qwen3": {"num_hidden_layers": 4}, "gpt2": {"n_layer": 4}}
        depth["gemma2"] = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        if name.endswith("_dropout"):
            depth["gpt2"] |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.2)
        model = tiny.model(family, nudge=0.02 if name == "other" else 0.0, **depth.get(family, {}))
        model.to(dtype).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def _weighted(row, number):
    key = "messages" if "messages" in row else "completion"
    return row | {"weight": 0.5 + number % 3, key: [*row[key][:-1], row[key][-1] | {"weight": 1 + number % 2}]}


@functools.cache
def _server(folder):
    """The stand-in for vLLM that the lagged jobs use, one after another."""
    return VllmServer(folder, dtype="float32", **served.PATCHED)


def job(root, recipe, layout=None):
    kind, model, options = RECIPES[recipe]
    if kind in ("embedding", "dropout-checking", "reranker"):
        rows = sentences.triples(14, 2 if kind == "reranker" else None)
    elif kind == "classification":
        rows = sentences.labelled(14)
    elif kind == "nlp-gpt3":
        rows = [{"src_txt": "the an " * (1 + i % 4), "tgt_txt": "is the " * (1 + i % 3)} for i in range(14)]
    else:
        rows = ROWS.get(kind.replace("reward", "dpo"), ROWS["sft"])(14)
    if recipe.startswith("weighted"):
        rows = [_weighted(row, number) for number, row in enumerate(rows)]
    training, validation = rows[:9], rows[9:12]
    if model.endswith(".seeing"):
        training = seeing.in_files(seeing.ROWS[kind](), root)
        validation = training[3:]
        options = options | {"dataset.image_folder": str(root)}
    shared = {
        "device": "cpu",
        "model.name_or_path": model_folder(root, model),
        "train": {
            "type": f"{kind}-trainer",
            "precision": "fp32",
            "dataloader": {"global_batch_size": 4, "max_tokens": 120},
        },
        # With the usual epsilon, Adam would blow rounding up wherever a gradient is zero in theory.
        "train.optimizer": {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1, "options": {"grad_clip": {"max_norm": 0.5}}},
        "evaluation.dataloader.global_batch_size": 2,
        "train.export.dtype": "fp32",  # In a base's bf16, the last bit of a sum could move a weight by a whole step.
        # For time, one recipe stands for all in these.
        **({} if recipe == "dpo" else {"evaluation.at_start": False, "train.logging.tensorboard": False}),
    }
    if model.startswith("gemma4"):  # Its attention is so sharp that longer steps would blow rounding up.
        shared["train.optimizer"] |= {"lr": 1e-3}
    if "ref_model.name_or_path" in options:
        options = options | {"ref_model.name_or_path": model_folder(root, "other")}
    if "teacher" in options:
        options = options | {"teacher": model_folder(root, options["teacher"])}
    if "train.rollout.lag" in options:
        options = options | {"train.rollout.engine": {"type": "vllm", "url": _server(model_folder(root, model)).url}}
    extras = {"own_optimizer": recipe == "own_optimizer", "own_caches": recipe == "kto"}
    extras["machine_size"] = 2 if layout == "hybrid" else None
    if recipe == "buckets" and layout:
        options = options | {"parallel": {"type": "DistributedDataParallel", "find_unused_parameters": True}}
    return {"options": shared | options | LAYOUTS.get(layout, {}), "rows": training, "val": validation, **extras}


def selected(request, parameter):
    """Return the values of a parameter among the selected tests of the requesting module, each once."""
    items = (item for item in request.session.items if item.path == request.path and hasattr(item, "callspec"))
    return list(dict.fromkeys(item.callspec.params[parameter] for item in items if parameter in item.callspec.params))


def launch_jobs(processes, jobs, folder):
    """Run each job in `folder / name`, and return the error output of those that failed, by name.

    The jobs share a launch, whose imports take longer than a job. A failure ends all ranks, so the jobs after it get
    another launch.
    """
    failures, waiting = {}, list(jobs)
    while waiting:
        (folder / "jobs.json").write_text(json.dumps({name: jobs[name] for name in waiting}))
        succeeded, output = _run_ranks(processes, folder)
        if succeeded:
            break
        started = [name for name in waiting if ranks.job_heading(name) in output]
        if not started:
            return failures | dict.fromkeys(waiting, output[-6000:])
        failed = started[-1]
        # All of the job's output is kept, since the cause of a crash comes before the stacks of many threads.
        failures[failed] = output[output.index(ranks.job_heading(failed)) :]
        waiting = waiting[waiting.index(failed) + 1 :]
    return failures


def _run_ranks(processes, folder):
    command = [sys.executable, "-m", ranks.__name__, str(processes), str(folder)]
    environment = {**os.environ, "PYTHONPATH": str(ranks.ROOT), "ESPALIER_CACHE": str(folder / "cache")}
    with (folder / "ranks.log").open("w+", errors="replace") as log:
        launcher = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            launcher.wait(LAUNCH_TIMEOUT)
        except subprocess.TimeoutExpired:
            log.write(f"the launch was ended after {LAUNCH_TIMEOUT} s")
        finally:
            with contextlib.suppress(ProcessLookupError):  # Leave no rank waiting for another.
                os.killpg(launcher.pid, signal.SIGKILL)
        log.seek(0)
        return launcher.wait() == 0, log.read()


def assert_same_run(actual, expected, tolerance=1e-4):
    """Compare two work folders by their logs, generated answers and exported weights."""
    if (refusal := Path(f"{actual}.refused")).exists():
        pytest.fail(refusal.read_text())
    for mode, count in (("train", 3), ("eval", 1)):
        lines = [
            [without_timings(line) | {"mode": 0} for line in read_log(folder, mode)] for folder in (actual, expected)
        ]
        assert len(lines[0]) == len(lines[1]) == count
        for line, expected_line in zip(*lines, strict=True):
            # A reward is a difference of log-probabilities near 100, and has their rounding.
            assert line == pytest.approx(expected_line, rel=tolerance, abs=tolerance / 10)
    (weights,) = (path.relative_to(expected) for path in expected.glob("output/*.safetensors"))
    tensors, expected_tensors = (load_file(folder / weights) for folder in (actual, expected))
    for name in [name for name, tensor in expected_tensors.items() if tensor.isinf().any()]:  # Gemma 4's clip limits.
        assert tensors.pop(name).equal(expected_tensors.pop(name)), name
    oracle.assert_tensors_match(tensors, expected_tensors, tolerance)
    for step in range(1, 4) if (expected / "rollouts").exists() else ():
        samples = ([line["completion_ids"] for line in online.rollouts(run, step)] for run in (actual, expected))
        assert next(samples) == next(samples)
    for path in expected.glob("predictions/*") if tolerance <= 1e-4 else []:
        lines, wanted = (list(read_json_lines(run / "predictions" / path.name)) for run in (actual, expected))
        scores, wanted_scores = ([line.pop("score", 0) for line in part] for part in (lines, wanted))
        assert (lines, scores) == (wanted, pytest.approx(wanted_scores, rel=tolerance))


def assert_exports_again(work_dir, espalier):
    """One process exports a run's last checkpoint to just the weights that the run exported itself."""
    assert espalier("export", work_dir, "model", "--dtype", "fp32")[0] == 0
    exports = (load_file(Path(folder, "model.safetensors")) for folder in ("model", work_dir / "output"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)
