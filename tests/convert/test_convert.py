"""`espalier convert`, on jobs that are written as the peers' own examples are."""

import json
from pathlib import Path

import pytest
import yaml

from framework.config import Config
from framework.convert.shell import read_commands
from framework.core import ConfigError
from tests.support import runs

LLAMA_FACTORY = {
    "stage": "sft",
    "dataset": "chats, more",
    "template": "qwen",
    "output_dir": "run",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2.0,
    "warmup_ratio": 0.3,
    "learning_rate": 1e-3,
    "logging_steps": 1,
}


@pytest.fixture
def convert(espalier):
    def run(job, name="job.yaml", *arguments):
        Path(name).write_text(job if isinstance(job, str) else yaml.safe_dump(job))
        status, out, err = espalier("convert", name, *arguments)
        assert status == 0, err
        return Config(json.loads(out)), err

    return run


@pytest.fixture
def llama_factory(saved):
    Path("data").mkdir()
    runs.write_jsonl("data/chats.jsonl", runs.chats(6))
    runs.write_jsonl("data/more.jsonl", [{"ask": f"the {index}", "say": "north"} for index in range(9)])
    runs.write_jsonl("data/texts.jsonl", [{"body": "the plan is north " * 30}] * 2)
    described = {name: {"file_name": f"{name}.jsonl"} for name in ("chats", "more", "texts")}
    described["chats"] |= {"formatting": "sharegpt", "columns": {"messages": "messages"}}
    described["more"] |= {"columns": {"prompt": "ask", "response": "say"}, "num_samples": 4}
    described["texts"] |= {"columns": {"prompt": "body"}}
    described["hub"] = {"hf_hub_url": "a/b", "ms_hub_url": "c/d", "subset": "s"}
    Path("data/dataset_info.json").write_text(json.dumps(described))
    return {**LLAMA_FACTORY, "model_name_or_path": saved()}


@pytest.fixture
def swift(saved):
    """The flags of a job of which everything is carried."""
    return f"--model {saved()} --template chatml --dataset {runs.write_jsonl('chats.jsonl', runs.chats(4))}"


def train(espalier, cfg, *overrides):
    cfg.dump("ours.json")
    status, _, err = espalier("train", "ours.json", *overrides)
    assert status == 0, err
    return runs.read_log(cfg.train.work_dir)


def test_a_llama_factory_job_keeps_its_rows_steps_and_rates(convert, espalier, llama_factory):
    cfg, err = convert(llama_factory | {"max_samples": 5, "use_galore": True, "flash_attn": "fa2"})
    assert cfg.model.lora == {"r": 8, "alpha": 16, "target_modules": "all-linear"}
    assert [entry["max_rows"] for entry in cfg.dataset.train] == [5, 4]
    # The first rows of one set and a sample of another cannot be had together.
    assert sorted(cfg.unconverted) == ["max_samples", "use_galore"]
    assert "use_galore is true" in err
    assert "not needed here: flash_attn" in err
    cfg.dump("ours.json")
    status, _, err = espalier("train", "ours.json")
    assert (status, "unconverted.use_galore" in err) == (2, True)
    del cfg["unconverted"]
    # 9 rows in steps of 4 are 3 steps an epoch, and transformers warms up for ceil(0.3 * 6) of them.
    assert [line["lr"] for line in train(espalier, cfg)] == pytest.approx([0, 5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        ({"stage": "pt", "dataset": "texts", "cutoff_len": 32}, "preprocessor.overflow", "split"),
        ({"finetuning_type": "full", "use_muon": True, "weight_decay": 0.1}, "train.optimizer.type", "Muon"),
        ({"quantization_bit": 4, "lora_target": "q_proj,v_proj"}, "model.lora.target_modules", ["q_proj", "v_proj"]),
    ],
)
def test_what_no_peer_was_run_with_trains_too(convert, espalier, llama_factory, settings, key, value):
    cfg, _ = convert(llama_factory | settings | {"max_steps": 1})
    assert cfg.safe_get(key) == value
    cfg.pop("unconverted", None)
    assert len(train(espalier, cfg)) == 1


def test_freeze_tuning_trains_the_last_layers(convert, make, llama_factory):
    cfg, _ = convert(llama_factory | {"finetuning_type": "freeze", "freeze_trainable_layers": 1})
    model = make("sft", runs.chats(2), {"model.freeze": cfg.model.freeze}).model
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained == {name for name, _ in model.named_parameters() if f"layers.{len(model.model.layers) - 1}." in name}


def test_a_hub_data_set_follows_the_chosen_hub(convert, llama_factory):
    Path("job.yaml").write_text(yaml.safe_dump(llama_factory))
    cfg, _ = convert("USE_MODELSCOPE_HUB=1 llamafactory-cli train job.yaml dataset=hub seed=7", "run.sh")
    assert cfg.dataset.train == {"name_or_path": "c/d", "hub": "modelscope", "subset": "s", "split": "train"}
    assert cfg.train.seed == 7


SWIFT = """#!/bin/bash
# swift sft --model in/a-comment
n=2; export NNODES=2
touch marker
NPROC_PER_NODE=$n CUDA_VISIBLE_DEVICES=0,1 \\
swift rlhf --rlhf_type dpo \\
    --model "${MODEL:-some/model}" --dataset pairs.jsonl#3 'a/b:sub#5' \\
    --gradient_accumulation_steps $(expr 16 / $n) --max_length=$((n * 64)) \\
    --target_modules q_proj v_proj --system 'It costs $5.' --deepspeed zero3_offload \\
    --loss_type sigmoid sft --loss_weights 0.8 1.0 --warmup_ratio .05 2>&1 | tee log.txt
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_swift_command_is_read_and_never_run(convert, newline):
    cfg, _ = convert(SWIFT.replace("\n", newline), "train.sh")
    assert not Path("marker").exists()
    assert cfg.model == {
        "name_or_path": "some/model",
        "hub": "modelscope",
        "lora": {"r": 8, "alpha": 32, "target_modules": ["q_proj", "v_proj"]},
    }
    assert cfg.dataset.train == [
        {"name_or_path": "pairs.jsonl", "max_rows": 3},
        {"name_or_path": "a/b", "hub": "modelscope", "subset": "sub", "max_rows": 5},
    ]
    assert (cfg.train.dataloader.global_batch_size, cfg.preprocessor.max_length) == (32, 128)
    assert (cfg.train.loss.type, cfg.train.loss.loss_weights) == (["sigmoid", "sft"], [0.8, 1.0])
    assert cfg.train.lr_scheduler.options.warmup == {"warmup_iters": 0.05, "warmup_ratio": 0}
    assert cfg.parallel.stage == 3
    assert cfg.preprocessor.system_prompt == "It costs $5."
    assert "could not be read" in cfg.unconverted.dataset


def test_a_megatron_job_gets_transformers_names_for_its_layers(convert):
    job = "megatron sft --model a/b --tuner_type lora --target_modules linear_qkv --modules_to_save output_layer "
    cfg, _ = convert(job + "--save_total_limit -1 --freeze_vit true --freeze_aligner false", "job.sh")
    assert cfg.model.lora.target_modules == ["q_proj", "k_proj", "v_proj"]
    assert cfg.model.lora.modules_to_save == ["lm_head"]
    assert cfg.train.checkpoint.period.max_checkpoint_num is None
    assert {"freeze_aligner", "freeze_vit"} & cfg.unconverted.keys() == {"freeze_aligner"}


@pytest.mark.parametrize(
    ("job", "name"),
    [("megatron sft --model a/b --dataset c", "job.sh"), ("model: a/b\ndataset: c\nmicro_batch_size: 3", "job.yaml")],
)
def test_megatrons_defaults_are_full_weights_and_sixteen_rows(convert, job, name):
    cfg, _ = convert(job, name)
    assert "lora" not in cfg.model
    assert cfg.train.optimizer.lr == 1e-5
    assert cfg.train.dataloader.global_batch_size == 16


def test_a_megatron_jobs_experts_are_divided_under_fsdp(convert, swift):
    sizes = "--expert_model_parallel_size 8 --tensor_model_parallel_size 2"
    cfg, err = convert(f"megatron sft {swift} {sizes}", "job.sh")
    assert cfg.parallel == {"type": "FullyShardedDataParallel", "expert_parallel_size": 8}
    assert "megatron" not in cfg
    assert "replaces the job's other parallelism" in err


def test_megatrons_names_for_the_optimizers_settings(convert, swift):
    flags = "--lr_decay_style constant --lr_warmup_iters 7 --clip_grad 0.5 --adam_eps 1e-6"
    cfg, err = convert(f"megatron sft {swift} {flags}", "job.sh")
    assert (cfg.train.lr_scheduler.type, cfg.train.lr_scheduler.options.warmup.warmup_iters) == ("constant", 7)
    assert (cfg.train.optimizer.options.grad_clip.max_norm, cfg.train.optimizer.eps) == (0.5, 1e-6)
    assert "not carried" not in err


@pytest.mark.slow
@pytest.mark.parametrize(("targets", "dropout"), [("all-linear", None), ("q_proj v_proj", 0.05)])
def test_lora_on_experts_trains_without_the_peers_dropout(convert, espalier, saved, swift, targets, dropout):
    job = f"swift sft {swift} --model {saved('mixtral')} --output_dir run --max_steps 1"
    cfg, _ = convert(f"{job} --target_modules {targets}", "job.sh")
    assert cfg.safe_get("model.lora.dropout") == dropout
    assert list(cfg.pop("unconverted", {})) == ([] if dropout else ["lora_dropout"])
    assert train(espalier, cfg)[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("flags", "strategy"), [("--optimizer muon", None), ("--quant_bits 4", "FullyShardedDataParallel")]
)
def test_a_strategy_that_would_be_refused_is_replaced(convert, flags, strategy):
    cfg, err = convert(f"swift sft --model a/b --deepspeed zero2 {flags}", "job.sh")
    assert cfg.safe_get("parallel.type") == strategy
    assert "shard" in err


def test_words_keep_their_quoted_spaces_and_lines():
    assert list(read_commands("""a=1\nrun "x $a" '$a' b\\ c '{"k":\n 1}' # d""")) == [
        (["run", "x 1", "$a", "b c", '{"k":\n 1}'], {"a": "1"})
    ]


def test_a_step_of_online_rl_counts_prompts(convert):
    job = "accelerate launch --num_processes 4 trl/scripts/grpo.py --model_name_or_path a/b --dataset_name c/d "
    cfg, _ = convert(job + "--per_device_train_batch_size 16 --reward_funcs accuracy_reward --beta 0.02", "job.sh")
    assert cfg.train.dataloader.global_batch_size == 8
    assert (cfg.train.rewards, cfg.train.loss.type, cfg.train.loss.beta) == ([{"type": "math"}], "dapo", 0.02)


@pytest.mark.parametrize(
    ("text", "name", "complaint"),
    [
        ("swift infer --model a/b", "job.sh", "no training command"),
        ("swift sft --model $(cat name)", "job.sh", "--model is $(cat name)"),
        ("swift sft --model 'a/b", "job.sh", "line 1 has a ' that is not closed"),
        ("swift sft --dataset a/b", "job.sh", "names no model"),
        ("swift rlhf --rlhf_type ppo --model a/b", "job.sh", "no trainer for 'ppo'"),
        ("model_name_or_path: a/b\nlearning_rate: fast", "job.yaml", "learning_rate is 'fast'"),
        ("base_model: a/b\ndatasets: [{path: c, type: alpaca}]\nlora_r: 8", "job.yaml", "a job of axolotl's"),
        ("accelerate launch -m axolotl.cli.train job.yaml", "job.sh", "a job of axolotl's"),
        ("swift sft --model a/b --system $PROMPT", "job.sh", "--system is $PROMPT"),
        ("model: a/b\ntrain: {type: sft-trainer}", "job.yaml", "Espalier's already"),
    ],
)
def test_what_cannot_be_converted_is_named(espalier, text, name, complaint):
    Path(name).write_text(text)
    status, out, err = espalier("convert", name, "-o", "ours.json")
    assert (status, out) == (2, "")
    assert complaint in err
    assert not Path("ours.json").exists()


GRPO = "rlhf --rlhf_type grpo --reward_funcs format --lora_dropout 0 --per_device_train_batch_size 8"


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("sft --logging_steps 0.1 --use_galore false --lora_bias none --dataloader_num_workers 4 --run_name a", []),
        ("sft --resume_from_checkpoint output/checkpoint-5", ["resume_from_checkpoint"]),
        ("sft --max_epochs 3", []),
        ("sft --max_epochs 2", ["max_epochs"]),
        ("sft --lora_bias all --neftune_noise_alpha 5", ["lora_bias", "neftune_noise_alpha"]),
        ("sft --add_non_thinking_prefix false", ["add_non_thinking_prefix"]),
        ("sft --task_type reranker --loss_type pointwise_reranker", ["template"]),
        ("sft --task_type seq_cls --num_labels 1", ["problem_type"]),
        ("sft --packing true", ["packing"]),
        ("sft --template gemma", ["template"]),
        ("sft --lr_scheduler_kwargs '{\"num_cycles\": 2}'", ["lr_scheduler_kwargs"]),
        ("sft --a_setting_of_a_later_release false", ["a_setting_of_a_later_release"]),
        (f"{GRPO} --num_iterations 2 --steps_per_generation 4", ["num_iterations", "steps_per_generation"]),
        (f"{GRPO} --reward_funcs format mine", ["reward_funcs"]),
    ],
)
def test_only_what_would_change_the_result_is_unconverted(convert, swift, flags, left):
    command, _, flags = flags.partition(" ")
    cfg, _ = convert(f"swift {command} {swift} {flags}", "job.sh")
    assert sorted(cfg.get("unconverted", {})) == left


def test_an_early_stop_is_carried_under_a_constant_rate(convert, swift):
    cfg, _ = convert(f"swift sft {swift} --max_epochs 2 --lr_scheduler_type constant", "job.sh")
    assert (cfg.train.max_epochs, "unconverted" in cfg) == (2, False)


@pytest.mark.parametrize(("count", "rows"), [(3, {"max_rows": 3}), (10, {"weight": 2.5})])
def test_a_number_of_rows_is_drawn_at_random_or_repeats_them(convert, swift, count, rows):
    cfg, _ = convert(f"swift sft {swift}#{count}", "job.sh")
    assert cfg.dataset == {"train": {"name_or_path": "chats.jsonl", **rows}}


@pytest.mark.parametrize(("key", "left"), [("loss", []), ("loss_scale", ["dataset"]), ("weight", ["dataset"])])
def test_a_weight_on_a_message_that_the_peer_reads_otherwise_is_named(convert, swift, key, left):
    runs.write_jsonl("chats.jsonl", [{"messages": [runs.user("a"), runs.assistant("b") | {key: 1}]}])
    assert list(convert(f"swift sft {swift}", "job.sh")[0].get("unconverted", {})) == left


def test_num_samples_takes_no_first_rows(convert, llama_factory):
    cfg, _ = convert(llama_factory)
    assert (cfg.dataset.train[1]["max_rows"], "sample" in cfg.dataset, "unconverted" in cfg) == (4, False, False)


@pytest.mark.parametrize(
    ("flags", "engine"),
    [
        ("--vllm_mode colocate --vllm_gpu_memory_utilization 0.5", {"importance_sampling": "none"}),
        (
            "--vllm_mode server --vllm_server_host 127.0.0.1 --rollout_importance_sampling_mode token_mask",
            {"url": "http://127.0.0.1:8000", "importance_sampling": "token_mask", "importance_sampling_cap": 2},
        ),
    ],
)
def test_vllm_is_carried_with_the_peers_correction(convert, swift, flags, engine):
    cfg, _ = convert(f"swift {GRPO} {swift} --use_vllm true {flags}", "job.sh")
    assert (cfg.train.rollout.engine, "unconverted" in cfg) == ({"type": "vllm", **engine}, False)


def test_swifts_template_follows_the_models_name(convert, saved, swift):
    Path("Qwen2.5-7B-Instruct").symlink_to(saved())
    cfg, _ = convert("swift sft --model Qwen2.5-7B-Instruct --dataset chats.jsonl", "job.sh")
    assert (cfg.preprocessor.system_prompt.startswith("You are Qwen"), "unconverted" in cfg) == (True, False)
    assert list(convert(f"swift sft --model {saved()} --dataset chats.jsonl", "job.sh")[0].unconverted) == ["template"]


def test_dialogues_without_their_history_stop_at_a_long_row_or_name_the_cut(convert, llama_factory):
    cfg, _ = convert(llama_factory | {"mask_history": True})
    assert (cfg.preprocessor.overflow, "unconverted" in cfg) == ("error", False)
    cfg, _ = convert(llama_factory | {"mask_history": True, "cutoff_len": 16})
    assert (cfg.preprocessor.overflow, list(cfg.unconverted)) == ("truncate_prompt", ["cutoff_len"])


@pytest.mark.parametrize(
    ("kind", "key", "value"), [("dpo", "train_turns", "whole"), ("reranker", "overflow", "truncate_both")]
)
def test_the_peers_ways_with_dialogues_are_refused_for_other_rows(make, kind, key, value):
    with pytest.raises(ConfigError, match=f"preprocessor.{key}: '{value}' is for"):
        make(kind, runs.pairs(2), {f"preprocessor.{key}": value})


def test_the_number_of_processes_may_be_given(convert, llama_factory):
    cfg, err = convert(llama_factory, "job.yaml", "--processes", 3)
    assert (cfg.train.dataloader.global_batch_size, "how many processes" in err) == (12, False)


FLAGS = "--model_name_or_path m --dataset_name d --per_device_train_batch_size 2"


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        (f"accelerate launch --config_file eight.yaml examples/dpo.py {FLAGS}", 16),
        (f"trl dpo --accelerate_config eight.yaml {FLAGS}", 16),
        (f"deepspeed --include localhost:0,1,2 dpo.py {FLAGS}", 6),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 llamafactory-cli train lf.yaml", 16),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 swift sft --model m --dataset d", 16),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 swift sft --model m --dataset d --gradient_accumulation_steps 2", None),
        (f"CUDA_VISIBLE_DEVICES=0,1 accelerate launch --config_file gone.yaml dpo.py {FLAGS}", None),
    ],
)
def test_the_processes_are_counted_or_said_to_be_unknown(command, rows, convert, llama_factory):
    Path("lf.yaml").write_text(yaml.safe_dump(llama_factory))
    Path("eight.yaml").write_text("num_processes: 8\nmixed_precision: bf16\ndistributed_type: FSDP\n")
    cfg, err = convert(command, "run.sh")
    assert cfg.train.dataloader.get("global_batch_size") == rows
    assert ("how many processes" in err) == (rows is None)
    if "eight" in command:
        assert (cfg.train.precision, cfg.parallel.type) == ("bf16", "FullyShardedDataParallel")


@pytest.mark.parametrize(
    "lines",
    [
        'if [ "$BIG" = 1 ]; then n=16; fi',
        'if [ "$BIG" = 1 ]\nthen\n  :\nelse\n  export n=16\nfi',
        '[ -n "$BIG" ] && n=16',
        "case $SIZE in\n  big) n=16 ;;\nesac",
    ],
)
def test_a_value_that_depends_on_a_branch_is_refused(lines, espalier):
    Path("run.sh").write_text(f"n=2\n{lines}\nswift sft --model m --dataset d --max_steps ${{n:-3}}\n")
    status, _, err = espalier("convert", "run.sh")
    assert (status, "--max_steps is $n" in err) == (2, True)


def test_trls_no_limit_truncates_nothing(convert):
    cfg, _ = convert(f"trl sft {FLAGS} --max_length None --use_peft --lora_r '\"64\"'", "run.sh")
    assert (cfg.preprocessor, cfg.model.lora.r) == ({"overflow": "error"}, 64)


@pytest.mark.parametrize(("flags", "reference"), [("dpo", "base"), ("dpo --ref_adapters a", "a"), ("simpo", None)])
def test_a_continued_adapter_has_the_peers_reference(flags, reference, convert):
    cfg, _ = convert(f"swift rlhf --model base --adapters a --dataset d --rlhf_type {flags}", "run.sh")
    assert (cfg.model.name_or_path, cfg.safe_get("ref_model.name_or_path")) == ("a", reference)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('A="1"\nA+=" 2"', ["1", "2"]),
        ("A=1\nsource venv/bin/activate", ["1"]),
        ("A=\nA=${A:-2}${B-3}", ["23"]),
        ('P=1\nA="\\$P\\`\\\nx"', ["$P`x"]),
        ("A=1\nsource env.sh", ["$A"]),
        ("A=1\n((A*=3))", ["$A"]),
        ("A=1\nreadonly A=2", ["$A"]),
        ("A=1\ncase $1 in a) A=2;; esac", ["$A"]),
    ],
)
def test_a_variable_is_right_or_unknown(lines, words):
    *_, (last, _) = read_commands(f"{lines}\nrun $A $@")
    assert last == ["run", *words]


def test_a_folders_splits_are_those_of_the_library_datasets(convert, saved):
    for name in ("train/a.jsonl", "dev.jsonl", "test-0.jsonl"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        runs.write_jsonl(f"set/{name}", runs.chats(2))
    job = f"trl sft --model_name_or_path {saved()} --output_dir run --dataset_name set"
    cfg, _ = convert(f"{job} --dataset_test_split validation --evaluation_strategy epoch", "job.sh")
    assert (cfg.dataset.train, cfg.dataset.val) == ("set/train/a.jsonl", "set/dev.jsonl")
    cfg, _ = convert(f"{job} --dataset_train_split 'train[:50%]'", "job.sh")
    assert "train[:50%]" in cfg.unconverted.dataset_name
    assert cfg.safe_get("dataset.train") is None


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"text": "the<|im_end|>an"}, "hold the token <|im_end|>"),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, "the role 'gpt'"),
        ({"messages": [runs.user("a"), runs.assistant("b"), runs.user("c")]}, "do not alternate"),
        ({"prompt": [runs.user("a")], "completion": [runs.user("b"), runs.assistant("c")]}, "do not alternate"),
    ],
)
def test_rows_that_trl_trains_otherwise_are_unconverted(row, reason, convert, saved):
    datasets = [{"path": "json", "data_files": runs.write_jsonl("rows.jsonl", [row])}]
    cfg, _ = convert({"model_name_or_path": saved(), "datasets": datasets}, "job.yaml", "--trainer", "sft")
    assert reason in cfg.unconverted.datasets


@pytest.mark.parametrize(
    ("extra", "reason"), [({"system": ""}, "system prompt is empty"), ({"response": "a<|im_end|>"}, "hold the token")]
)
def test_what_ms_swift_reads_otherwise_is_ignored_or_unconverted(extra, reason, convert, saved):
    rows = runs.write_jsonl("rows.jsonl", [{"query": "the", "response": "an", "context": "c", "label": False} | extra])
    cfg, _ = convert(f"swift sft --model {saved()} --template chatml --dataset {rows}", "job.sh")
    assert (cfg.dataset.ignore_fields, reason in cfg.unconverted.dataset) == (["context", "label"], True)


def test_a_file_that_the_script_reads_in_another_folder_is_not_taken_from_this_one(convert, saved, monkeypatch):
    Path("sub").mkdir()
    for name in ("rows.jsonl", "sub/rows.jsonl"):
        runs.write_jsonl(name, runs.chats(2))
    script = f"cd sub\nswift sft --model {saved()} --template chatml --dataset rows.jsonl"
    assert "reads it in 'sub'" in convert(script, "job.sh")[0].unconverted.dataset
    monkeypatch.chdir("sub")
    assert convert(script, "../job.sh")[0].safe_get("unconverted.dataset") is None
