"""The jobs that `tools/real_peers.py` runs in the real peers.

A job's tool keeps its defaults, but for the run's length, its precision and what is drawn at random. A job named
`default` has as many rows as one step takes, so their order does not matter. The others read their rows in order.
"""

from tests.convert.peer_jobs import Case

_SHORT = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True}


def _cases(peer, prefix, base, in_order):
    def case(name, command, *groups, left="", **settings):
        merged = _SHORT | base
        for group in ({} if name.endswith("default") else in_order | {"learning_rate": 1e-3}, *groups, settings):
            merged = merged | group
        merged = {key: value for key, value in merged.items() if value is not None}
        return Case(f"{prefix}-{name}", peer, command, merged, tuple(left.split()))

    return case


def _batches(rows, accumulation):
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}


ONE_BY_ONE = _batches(1, 4)
TWO_BY_TWO = _batches(2, 2)
ALL_AT_ONCE = _batches(4, 1)
_EPOCHS = {"max_steps": None, "num_train_epochs": 1.5}
WSD = {"lr_scheduler_type": "warmup_stable_decay", "max_steps": 7, "warmup_steps": 1}

trl = _cases("TRL", "trl", {"model_name_or_path": "chat", "bf16": False}, {"train_sampling_strategy": "sequential"})
_PAIRS = {"dataset_name": "pairs"}
_CLOSED = {"dataset_name": "pairs", "model_name_or_path": "closed"}
_TEACHER = {"dataset_name": "chats", "teacher_model_name_or_path": "teacher", "lmbda": 0.0}
_OWN_ANSWERS = {"dataset_name": "prompts", "teacher_model_name_or_path": "teacher"}
_ONE_PROMPT = {"dataset_name": "one_prompt", "reward_funcs": ["think_format_reward", "accuracy_reward"]}
_PROMPTS = _ONE_PROMPT | {"dataset_name": "prompts", "num_generations": 4, "shuffle_dataset": False}
_TRL = [
    trl("sft-default", "sft", dataset_name="answers"),
    trl("sft-changed", "sft", TWO_BY_TWO, dataset_name="chats", assistant_only_loss=True, weight_decay=5.0),
    trl("sft-lora", "sft", ALL_AT_ONCE, dataset_name="answers", use_peft=True, lora_dropout=0.0, use_rslora=True),
    trl("sft-messages-default", "sft", dataset_name="chats"),
    trl("sft-plain-default", "sft", dataset_name="plain", left="dataset_name"),
    trl("sft-experts-default", "sft", dataset_name="answers", model_name_or_path="experts"),
    trl(
        "sft-wsd",
        "sft",
        WSD,
        dataset_name="answers",
        lr_scheduler_kwargs={"num_decay_steps": 4, "decay_type": "1-sqrt", "min_lr_ratio": 0.2},
    ),
    trl(
        "sft-keep-end",
        "sft",
        ALL_AT_ONCE,
        dataset_name="answers",
        max_length=40,
        truncation_mode="keep_end",
        completion_only_loss=False,
    ),
    trl("sft-epochs", "sft", _EPOCHS, _batches(3, 1), dataset_name="answers", warmup_steps=0.3, adam_beta2=0.9),
    trl("sft-drop-last", "sft", _EPOCHS, _batches(3, 1), dataset_name="answers", dataloader_drop_last=True),
    trl("grpo-epochs", "grpo", _PROMPTS, _EPOCHS, _batches(6, 2)),
    trl("distillation-epochs", "distillation", _OWN_ANSWERS, _EPOCHS, _batches(3, 1), shuffle_dataset=False),
    trl("text-default", "sft", dataset_name="texts"),
    trl("text-changed", "sft", TWO_BY_TWO, dataset_name="texts", dataset_text_field="body", max_length=16),
    trl("dpo-default", "dpo", _PAIRS),
    trl("dpo-changed", "dpo", _PAIRS, TWO_BY_TWO, beta=0.3, label_smoothing=0.2, ld_alpha=0.5, use_peft=True),
    trl(
        "dpo-mixed",
        "dpo",
        _PAIRS,
        ONE_BY_ONE,
        loss_type=["robust", "sft"],
        loss_weights=[0.7, 0.4],
        label_smoothing=0.1,
    ),
    trl("ipo-default", "dpo", _PAIRS, loss_type=["ipo"]),
    trl("ipo-changed", "dpo", _PAIRS, TWO_BY_TWO, loss_type=["ipo"], beta=0.5, max_grad_norm=0.1),
    trl("orpo-default", "orpo", _CLOSED, left="trainer"),
    trl("orpo-changed", "orpo", _CLOSED, ALL_AT_ONCE, beta=0.5, left="trainer"),
    trl("cpo-default", "cpo", _CLOSED),
    trl("cpo-changed", "cpo", _CLOSED, ONE_BY_ONE, cpo_alpha=0.5, loss_type="hinge"),
    trl("cpo-chatml-default", "cpo", _PAIRS, left="trainer"),
    trl("simpo-default", "cpo", _CLOSED, loss_type="simpo"),
    trl("simpo-changed", "cpo", _CLOSED, TWO_BY_TWO, loss_type="simpo", cpo_alpha=0.0, simpo_gamma=1.5, beta=2.5),
    trl("kto-default", "kto", dataset_name="judged", left="loss_type"),
    trl(
        "kto-changed",
        "kto",
        _batches(2, 1),
        dataset_name="two_judged",
        beta=0.3,
        desirable_weight=1.3,
        left="loss_type",
    ),
    trl("kto-apo", "kto", _batches(2, 4), dataset_name="judged", loss_type="apo_zero_unpaired", undesirable_weight=2.0),
    trl("kto-changed-rate", "kto", dataset_name="judged", learning_rate=0.01, left="loss_type"),
    trl("reward-default", "reward", _PAIRS, model_name_or_path="scorer"),
    trl(
        "reward-changed",
        "reward",
        _PAIRS,
        TWO_BY_TWO,
        model_name_or_path="scorer",
        center_rewards_coefficient=0.1,
        warmup_steps=1,
    ),
    trl("grpo-default", "grpo", _ONE_PROMPT),
    trl(
        "grpo-changed",
        "grpo",
        _PROMPTS,
        _batches(4, 2),
        loss_type="dr_grpo",
        beta=0.5,
        scale_rewards="batch",
        reward_weights=[0.5, 2.0],
        temperature=0.7,
        max_completion_length=30,
    ),
    trl("grpo-dropout-default", "grpo", _ONE_PROMPT, use_peft=True, left="lora_dropout"),
    trl("rloo-default", "rloo", _ONE_PROMPT, dataset_name="four_prompts"),
    trl("rloo-changed", "rloo", _PROMPTS, _batches(4, 2), beta=0.3, normalize_advantages=True),
    trl("distillation-default", "distillation", _OWN_ANSWERS),
    trl(
        "distillation-changed",
        "distillation",
        _OWN_ANSWERS,
        TWO_BY_TWO,
        beta=0.3,
        temperature=2.0,
        shuffle_dataset=False,
    ),
    trl("gkd-default", "gkd", _TEACHER),
    trl("gkd-changed", "gkd", _TEACHER, TWO_BY_TWO, beta=0.9, temperature=2.0),
]

swift = _cases(
    "ms-swift",
    "swift",
    {
        "model": "chat",
        "model_type": "llama",
        "template": "chatml",
        "torch_dtype": "float32",
        "fp16": False,
        "dataloader_num_workers": 0,
        "check_model": False,
    },
    {"dataset_shuffle": False, "train_dataloader_shuffle": False, "train_sampling_strategy": "sequential"},
)
_NO_DROPOUT = {"lora_dropout": 0}
_FULL = {"tuner_type": "full"}
_THINKER = {"model": "thinker", "model_type": "qwen3", "template": "qwen3"}
_EMBEDDER = {
    "model": "embedder",
    "model_type": "qwen3_emb",
    "template": "qwen3_emb",
    "task_type": "embedding",
    **_NO_DROPOUT,
}
_RERANKER = _THINKER | {
    "template": "qwen3_reranker",
    "task_type": "generative_reranker",
    "dataset": "rankings.jsonl",
    **_NO_DROPOUT,
}
_SCORER = {"rlhf_type": "rm", "model": "scorer", "dataset": "pairs.jsonl"}
_GKD = {
    "rlhf_type": "gkd",
    "dataset": "chats.jsonl",
    "teacher_model": "teacher",
    "teacher_model_type": "llama",
    "lmbda": 0,
}
_CLASSES = {"task_type": "seq_cls", "model": "sorter", "num_labels": 3, "dataset": "classes.jsonl", **_NO_DROPOUT}
_GRPO = {"rlhf_type": "grpo", "reward_funcs": ["format", "accuracy"], **_NO_DROPOUT}
_GROUPS = _GRPO | _batches(4, 2) | {"dataset": "prompts.jsonl", "num_generations": 4}
_OVERLONG = {
    "reward_funcs": ["format", "soft_overlong"],
    "soft_cache_length": 30,
    "max_completion_length": 45,
    "overlong_filter": True,
}
_MANY_LOSSES = [
    "robust",
    "exo_pair",
    "hinge",
    "nca_pair",
    "sppo_hard",
    "aot",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
]
_SWIFT = [
    swift(
        "sft-llama3",
        "sft",
        _NO_DROPOUT,
        TWO_BY_TWO,
        dataset="chats.jsonl",
        model="llama3",
        template="llama3",
        max_length=60,
        truncation_strategy="left",
    ),
    swift("sft-tools", "sft", _NO_DROPOUT, TWO_BY_TWO, dataset="calls.jsonl", model="qwen", template="qwen2_5"),
    swift("grpo-default", "rlhf", _GRPO, _batches(8, 1), dataset="one_prompt.jsonl"),
    swift("grpo-changed", "rlhf", _GROUPS, _OVERLONG, loss_type="dr_grpo", beta=0.5),
    swift(
        "dapo-changed", "rlhf", _GROUPS, loss_type="dapo", scale_rewards="batch", system="Say less.", temperature=0.7
    ),
    swift("dapo-filtered", "rlhf", _GROUPS, _OVERLONG, loss_type="dapo", left="overlong_filter"),
    swift("grpo-left-cut", "rlhf", _GROUPS, max_length=24, left="max_length"),
    swift("rloo-changed", "rlhf", _GROUPS, advantage_estimator="rloo", beta=0.3, reward_weights=[0.5, 2]),
    swift("sft-default", "sft", _NO_DROPOUT, dataset="chats.jsonl"),
    swift(
        "sft-changed", "sft", _FULL, TWO_BY_TWO, dataset="chats.jsonl", system="Say\\nless.", loss_scale="last_round"
    ),
    swift("sft-qwen", "sft", _NO_DROPOUT, ALL_AT_ONCE, dataset="chats.jsonl", template="qwen", lorap_lr_ratio=4),
    swift(
        "sft-nothinking",
        "sft",
        _NO_DROPOUT,
        _THINKER,
        dataset="chats.jsonl",
        template="qwen3_nothinking",
        loss_scale="all",
    ),
    swift("sft-qwen3-default", "sft", _NO_DROPOUT, _THINKER, dataset="questions.jsonl"),
    swift("sft-epochs", "sft", _NO_DROPOUT, _EPOCHS, _batches(3, 2), dataset="chats.jsonl"),
    swift("grpo-epochs", "rlhf", _GROUPS, _EPOCHS, _batches(6, 2)),
    swift("classes-default", "sft", _CLASSES),
    swift(
        "classes-changed",
        "sft",
        _CLASSES,
        _FULL,
        TWO_BY_TWO,
        dataset="tagged.jsonl",
        problem_type="multi_label_classification",
        system="Sort it.",
    ),
    swift("classes-qwen3", "sft", _CLASSES, _THINKER, ALL_AT_ONCE, model="thinking_sorter"),
    swift("classes-bert", "sft", _CLASSES, _FULL, ALL_AT_ONCE, model="bert_sorter", model_type="bert", template=None),
    swift("grpo-qwen3", "rlhf", _GROUPS, _THINKER, reward_funcs=["accuracy"]),
    swift("dpo-qwen3", "rlhf", _THINKER, ALL_AT_ONCE, dataset="pairs.jsonl"),
    swift("text-default", "pt", _NO_DROPOUT, dataset="texts.jsonl"),
    swift("text-changed", "pt", _FULL, TWO_BY_TWO, dataset="texts.jsonl", max_length=16, truncation_strategy="right"),
    swift("dpo-default", "rlhf", dataset="pairs.jsonl"),
    swift("dpo-changed", "rlhf", ONE_BY_ONE, dataset="pairs.jsonl", beta=0.3, label_smoothing=0.2, rpo_alpha=0.5),
    swift(
        "dpo-nll-in-parts", "rlhf", TWO_BY_TWO, dataset="pairs.jsonl", rpo_alpha=1, left="per_device_train_batch_size"
    ),
    swift("dpo-ld", "rlhf", ALL_AT_ONCE, dataset="pairs.jsonl", ld_alpha=0.5, left="ld_alpha"),
    swift(
        "dpo-mixed", "rlhf", ALL_AT_ONCE, dataset="pairs.jsonl", loss_type=_MANY_LOSSES, label_smoothing=0.1, beta=0.5
    ),
    swift("ipo-default", "rlhf", dataset="pairs.jsonl", loss_type="ipo"),
    swift("ipo-changed", "rlhf", _FULL, TWO_BY_TWO, dataset="pairs.jsonl", loss_type="ipo", beta=0.5),
    swift("orpo-default", "rlhf", rlhf_type="orpo", dataset="short_pairs.jsonl"),
    swift(
        "orpo-changed", "rlhf", ALL_AT_ONCE, rlhf_type="orpo", dataset="pairs.jsonl", beta=0.5, loss_scale="last_round"
    ),
    swift("orpo-turns-default", "rlhf", rlhf_type="orpo", dataset="pairs.jsonl", left="loss_scale"),
    swift("cpo-default", "rlhf", rlhf_type="cpo", dataset="pairs.jsonl"),
    swift(
        "cpo-changed",
        "rlhf",
        ALL_AT_ONCE,
        rlhf_type="cpo",
        dataset="pairs.jsonl",
        cpo_alpha=0.5,
        loss_type="ipo",
        beta=0.5,
    ),
    swift("simpo-default", "rlhf", rlhf_type="simpo", dataset="pairs.jsonl"),
    swift("simpo-changed", "rlhf", TWO_BY_TWO, rlhf_type="simpo", dataset="pairs.jsonl", cpo_alpha=0, simpo_gamma=0.3),
    swift("kto-default", "rlhf", _batches(1, 16), rlhf_type="kto", dataset="judged.jsonl", left="loss_type"),
    swift(
        "kto-changed",
        "rlhf",
        _batches(2, 1),
        rlhf_type="kto",
        dataset="two_judged.jsonl",
        beta=0.3,
        desirable_weight=1.3,
        left="loss_type",
    ),
    swift("reward-default", "rlhf", _SCORER, _NO_DROPOUT),
    swift("reward-changed", "rlhf", _SCORER, TWO_BY_TWO, center_rewards_coefficient=0.1, warmup_ratio=0.3),
    swift("gkd-default", "rlhf", _GKD),
    swift("gkd-changed", "rlhf", _GKD, _FULL, _batches(16, 1), beta=0.9, temperature=2),
    swift("gkd-own-answers", "rlhf", _GKD, lmbda=1, max_completion_length=30),
    swift("embedding-default", "sft", _EMBEDDER, dataset="searches.jsonl", loss_type="infonce"),
    swift(
        "embedding-changed",
        "sft",
        _EMBEDDER,
        TWO_BY_TWO,
        dataset="searches.jsonl",
        loss_type="infonce",
        INFONCE_TEMPERATURE=0.2,
        INFONCE_INCLUDE_QQ=True,
        INFONCE_MASK_FAKE_NEGATIVE=True,
        INFONCE_FAKE_NEG_MARGIN=0.05,
    ),
    swift(
        "embedding-own-negatives",
        "sft",
        _EMBEDDER,
        ALL_AT_ONCE,
        dataset="searches.jsonl",
        loss_type="infonce",
        INFONCE_USE_BATCH=False,
        mrl_dims={"32": 1, "8": 0.5},
    ),
    swift(
        "embedding-cut-negatives",
        "sft",
        _EMBEDDER,
        ALL_AT_ONCE,
        dataset="searches.jsonl",
        loss_type="infonce",
        INFONCE_HARD_NEGATIVES=1,
        left="INFONCE_HARD_NEGATIVES",
    ),
    swift("embedding-cosine", "sft", _EMBEDDER, TWO_BY_TWO, dataset="scored.jsonl", loss_type="cosine_similarity"),
    swift("reranker-default", "sft", _RERANKER, loss_type="pointwise_reranker"),
    swift(
        "reranker-changed",
        "sft",
        _RERANKER,
        TWO_BY_TWO,
        loss_type="listwise_reranker",
        LISTWISE_RERANKER_TEMPERATURE=0.5,
        MAX_NEGATIVE_SAMPLES=3,
    ),
    swift(
        "reranker-sampled",
        "sft",
        _RERANKER,
        ALL_AT_ONCE,
        loss_type="listwise_reranker",
        MAX_NEGATIVE_SAMPLES=1,
        left="MAX_NEGATIVE_SAMPLES",
    ),
]

factory = _cases(
    "LLaMA-Factory",
    "factory",
    {"model_name_or_path": "chat", "template": "chatml", "do_train": True},
    {"disable_shuffling": True},
)
_DPO = {"stage": "dpo", "dataset": "pairs"}
_LLAMA3 = {"model_name_or_path": "llama3", "template": "llama3"}
_QWEN3 = {"model_name_or_path": "thinker", "template": "qwen3"}
_LLAMA_FACTORY = [
    factory("sft-default", "train", dataset="chats"),
    factory(
        "sft-changed", "train", TWO_BY_TWO, dataset="chats", template="qwen", finetuning_type="full", mask_history=True
    ),
    factory(
        "sft-own-template",
        "train",
        ALL_AT_ONCE,
        dataset="chats",
        template=None,
        default_system="Say less.",
        loraplus_lr_ratio=4.0,
    ),
    factory("sft-alpaca-default", "train", dataset="alpaca"),
    factory(
        "sft-columns",
        "train",
        _batches(2, 1),
        dataset="bare_alpaca",
        max_samples=4,
        finetuning_type="freeze",
        freeze_trainable_layers=1,
    ),
    factory("sft-qwen3-default", "train", _QWEN3, dataset="questions"),
    factory("sft-qwen3-turns-default", "train", _QWEN3, dataset="chats", left="template"),
    factory("sft-cutoff", "train", TWO_BY_TWO, dataset="chats", cutoff_len=48),
    factory("sft-llama3", "train", _LLAMA3, ALL_AT_ONCE, dataset="chats"),
    factory("sft-prompts", "train", ALL_AT_ONCE, dataset="chats", train_on_prompt=True, left="train_on_prompt"),
    factory("sft-nothink", "train", _QWEN3, ALL_AT_ONCE, dataset="chats", template="qwen3_nothink"),
    factory("sft-tools", "train", TWO_BY_TWO, dataset="calls", model_name_or_path="qwen", template="qwen"),
    factory("dpo-cutoff", "train", _DPO, ALL_AT_ONCE, cutoff_len=32),
    factory("sft-wsd", "train", WSD, dataset="chats"),
    factory("text-default", "train", stage="pt", dataset="texts", left="packing stage"),
    factory(
        "text-changed", "train", TWO_BY_TWO, stage="pt", dataset="texts", packing=False, cutoff_len=300, left="stage"
    ),
    factory(
        "sft-epochs", "train", _EPOCHS, _batches(3, 2), dataset="chats", lr_scheduler_type="cosine", warmup_ratio=0.1
    ),
    factory("dpo-qwen3", "train", _DPO, _QWEN3, ALL_AT_ONCE, enable_thinking=False),
    factory("dpo-default", "train", _DPO),
    factory(
        "dpo-changed", "train", _DPO, TWO_BY_TWO, pref_beta=0.3, pref_ftx=0.5, dpo_label_smoothing=0.2, lora_dropout=0.1
    ),
    factory("ipo-default", "train", _DPO, pref_loss="ipo", left="pref_loss"),
    factory("hinge-changed", "train", _DPO, TWO_BY_TWO, pref_loss="hinge", pref_beta=0.5, left="pref_loss"),
    factory("orpo-default", "train", _DPO, pref_loss="orpo"),
    factory("orpo-changed", "train", _DPO, TWO_BY_TWO, pref_loss="orpo", pref_beta=0.5, pref_ftx=0.5),
    factory("simpo-default", "train", _DPO, pref_loss="simpo"),
    factory(
        "simpo-changed", "train", _DPO, TWO_BY_TWO, pref_loss="simpo", pref_beta=2.0, simpo_gamma=1.0, pref_ftx=0.1
    ),
    factory("kto-default", "train", stage="kto", dataset="judged", left="stage"),
    factory(
        "kto-changed",
        "train",
        _batches(2, 1),
        stage="kto",
        dataset="two_judged",
        pref_beta=0.3,
        kto_chosen_weight=1.3,
        left="stage",
    ),
    factory("reward-default", "train", stage="rm", dataset="pairs", left="stage"),
    factory(
        "reward-changed", "train", TWO_BY_TWO, stage="rm", dataset="pairs", model_name_or_path="valued", lora_rank=4
    ),
]

_TRL_SEES = ALL_AT_ONCE | {"model_name_or_path": "idefics"}
_SWIFT_SEES = ALL_AT_ONCE | {
    "model": "qwen_vl",
    "model_type": "qwen3_vl",
    "template": "qwen3_vl",
    "dataset": "data/seen.jsonl",
    "columns": {"photos": "images"},
    "ROOT_IMAGE_DIR": "data",
    **_NO_DROPOUT,
}
_FACTORY_SEES = ALL_AT_ONCE | {"model_name_or_path": "qwen_vl", "template": "qwen3_vl_nothink", "dataset": "seen"}
_WITH_IMAGES = [
    trl("images-sft", "sft", _TRL_SEES, dataset_name="seen", weight_decay=5.0),
    trl("images-dpo", "dpo", _TRL_SEES, dataset_name="seen_pairs", use_peft=True, lora_target_modules=["q_proj"]),
    trl("images-messages", "sft", _TRL_SEES, dataset_name="seen_chats", left="assistant_only_loss"),
    swift("images-rates", "sft", _SWIFT_SEES, _FULL, freeze_vit=False, freeze_llm=True, vit_lr=3e-3, MAX_PIXELS=12288),
    swift(
        "images-dpo",
        "rlhf",
        _SWIFT_SEES,
        rlhf_type="dpo",
        dataset="seen_pairs.jsonl",
        freeze_aligner=False,
        aligner_lr=5e-3,
        IMAGE_MAX_TOKEN_NUM=9,
    ),
    factory("images-projector", "train", _FACTORY_SEES, finetuning_type="full", freeze_multi_modal_projector=False),
    factory("images-dpo", "train", _FACTORY_SEES, stage="dpo", dataset="seen_pairs", freeze_vision_tower=False),
    factory("images-scaled", "train", _FACTORY_SEES, image_max_pixels=1200, left="image_max_pixels"),
]

CASES = [*_TRL, *_SWIFT, *_LLAMA_FACTORY, *_WITH_IMAGES]
