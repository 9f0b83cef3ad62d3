"""The runs that are compared between a simulated card and the CPU. Each changes as little of the defaults as it can."""

from dataclasses import dataclass, field

import torch
from transformers import AutoModelForSequenceClassification

from tests.support import online, seeing, sentences, tiny
from tests.support.runs import chats, judged, pairs
from tests.support.sentences import classed, scored, triples


@dataclass(frozen=True)
class Case:
    """A run.

    Attributes:
        kind: The trainer.
        rows: What it trains on.
        options: Its config keys. A value such as `Model("qwen3")` stands for that model's folder.
        model: The name of its model, for `save_model`.
        has_fused_attention: Whether its attention must be one of the card's kernels.
    """

    kind: str
    rows: list
    options: dict = field(default_factory=dict)
    model: str = "llama"
    has_fused_attention: bool = True


@dataclass(frozen=True)
class Model:
    """Stands for the folder of the model `name` in a case's options."""

    name: str


def save_model(name, folder):
    """Write the model `name`, which is a family of `tiny` unless it is one of those below, and return its folder."""
    if name == "other llama":
        return tiny.save(folder, "llama", seed=1)
    if name.endswith(" that sees"):
        return seeing.save(folder, name.removesuffix(" that sees"))
    if name == "bert":
        return sentences.save_for_pairs(folder, "bert")
    if name == "bert with dropout":
        return sentences.save(folder, "bert", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    if name == "yes or no":
        return sentences.save_for_pairs(folder, "qwen3")
    if name == "classifier":
        tiny.save(folder, "llama", seed=2)
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
        return str(folder)
    if name in ("mixtral", "gpt_oss"):
        # With a choice of experts, rounding would send a token at a near tie to another one than on the CPU.
        return tiny.save(folder, name, num_experts_per_tok=4)
    if name == "qwen3_moe":  # Its router takes a softmax from fp16 to fp32.
        return tiny.save(folder, name, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=16)
    return tiny.save(folder, name)


LORA = {"model.lora": {}}
GRPO = {"train.rewards": online.REWARD, "train.rollout": online.ROLLOUT}
TEACHER = {"teacher.name_or_path": Model("other llama")}
GENERATING = {"evaluation.generation.max_new_tokens": 3}
RECOMPUTING = {"train.activation_checkpointing": True}
OFFLOADING = {"train.activation_offload": True}
SMALL_BATCHES = {"train.dataloader.max_tokens": 128}

DEFAULTS = {
    "sft": Case("sft", chats(8)),
    "dpo": Case("dpo", pairs(8)),
    "kto": Case("kto", judged(8)),
    "grpo": Case("grpo", online.prompts(8), GRPO),
    "distill": Case("distill", chats(8), TEACHER),
    "reward": Case("reward", pairs(8)),
    "reranker": Case("reranker", triples(8), model="bert"),
    "embedding": Case("embedding", triples(8), model="bert"),
    "classification": Case("classification", sentences.labelled(8), model="bert"),
}

_REWARD_MODEL = [{"type": "reward-model", "name_or_path": Model("classifier")}]
_KL = {"train.loss.beta": 0.04}
_ON_POLICY = {"train.on_policy": 1, "train.rollout.max_new_tokens": 4}
_EXPERT_LORA = {"model.lora": {"target_parameters": ["experts.gate_up_proj"]}}
_RETRIEVAL = {"evaluation.metrics": ["infonce", "retrieval"]}
VARIANTS = {
    "sft-lora": Case("sft", chats(8), LORA | GENERATING),
    "sft-dora": Case("sft", chats(8), {"model.lora": {"use_dora": True}}),
    "sft-new-tokens": Case("sft", chats(8), LORA | {"model.new_tokens": ["<x>"]}),
    "sft-recomputed": Case("sft", chats(8), RECOMPUTING | GENERATING),
    "sft-offloaded": Case("sft", chats(8), OFFLOADING),
    "sft-muon": Case("sft", chats(8), {"train.optimizer.type": "Muon", "train.optimizer.lr": 1e-3}),
    "sft-8-bit-adamw": Case("sft", chats(8), {"train.optimizer.type": "AdamW8bit"}),
    "sft-nf4": Case("sft", chats(8), LORA | {"model.quantization": "nf4"}),
    "sft-int8": Case("sft", chats(8), LORA | {"model.quantization": "int8"}),
    "dpo-lora": Case("dpo", pairs(8), LORA | RECOMPUTING),
    "dpo-nf4": Case("dpo", pairs(8), LORA | OFFLOADING | {"model.quantization": "nf4"}),
    "dpo-reference": Case("dpo", pairs(8), {"ref_model.name_or_path": Model("other llama")}),
    "dpo-mixed": Case("dpo", pairs(8), {"train.loss": {"type": ["sigmoid", "bco_pair", "sft"], "ld_alpha": 0.5}}),
    "dpo-compiled": Case("dpo", pairs(8), LORA | OFFLOADING | {"train.compile": True}),
    "orpo": Case("dpo", pairs(8), {"train.loss.type": "orpo"}),
    "simpo": Case("dpo", pairs(8), {"train.loss.type": "simpo"}),
    "kto-lora": Case("kto", judged(8), LORA),
    "grpo-kl": Case("grpo", online.prompts(8), GRPO | _KL),
    "grpo-lora-kl": Case("grpo", online.prompts(8), GRPO | LORA | _KL | {"train.rollout.top_p": 0.9}),
    "grpo-reward-model": Case("grpo", online.prompts(8), GRPO | {"train.rewards": _REWARD_MODEL}),
    # Rounding swaps tokens at the edge of the top k, which must therefore be unlikely ones.
    "distill-top-k": Case("distill", chats(8), TEACHER | {"train.teacher_top_k": 128}),
    "distill-on-policy": Case("distill", chats(8), TEACHER | LORA | _ON_POLICY),
    "reward-lora": Case("reward", pairs(8), LORA),
    "reranker-listwise": Case("reranker", triples(8), LORA | {"train.loss.type": "listwise"}, "bert"),
    "reranker-yes-or-no": Case("reranker", triples(8), LORA, "yes or no"),
    "embedding-two-passes": Case("embedding", triples(8), SMALL_BATCHES | _RETRIEVAL, "bert"),
    "embedding-classes": Case("embedding", classed(12), LORA | {"train.loss.mrl_dims": {"32": 1, "16": 1}}, "bert"),
    "embedding-cosent": Case("embedding", scored(8), {"train.loss.type": "cosent"}, "bert"),
    "embedding-online": Case("embedding", scored(8, 2), {"train.loss.type": "online_contrastive"}, "qwen3"),
    "experts": Case("sft", chats(8), GENERATING | {"train.router_loss_coefficient": 0.01}, "mixtral"),
    "qwen-experts": Case("sft", chats(8), model="qwen3_moe"),
    "experts-lora": Case("sft", chats(8), _EXPERT_LORA, "mixtral"),
    "sinks": Case("dpo", pairs(8), LORA, "gpt_oss"),
    "soft-cap": Case("dpo", pairs(8), LORA, "gemma2"),
    "windows": Case("dpo", pairs(8), LORA, "gemma3_text"),
    "recurrent": Case("dpo", pairs(8), LORA | GENERATING, "qwen3_5_text"),
    # In bf16 this gradient is 8% from that in fp32, on a CPU too, so it is compared in fp16.
    "recurrent-grpo": Case("grpo", online.prompts(8), GRPO, "qwen3_5_text"),
    "padded": Case("sft", chats(8), model="bloom", has_fused_attention=False),
    "images": Case("dpo", seeing.pairs(), LORA, "gemma3 that sees"),
    "images-grpo": Case("grpo", seeing.prompts(), GRPO | {"model.train_towers": "all"}, "qwen3_vl that sees"),
    "gpt2-lora": Case("sft", chats(8), LORA, "gpt2"),
}
CASES = DEFAULTS | VARIANTS

# Dropout differs between devices, so these are compared only with an uninterrupted run on the same card.
RESUMED = {
    "dpo": DEFAULTS["dpo"],
    "grpo": DEFAULTS["grpo"],
    "sft-lora-dropout": Case("sft", chats(8), RECOMPUTING | {"model.lora": {"dropout": 0.1}}),
    "embedding-dropout": Case("embedding", triples(8), SMALL_BATCHES, "bert with dropout"),
}


def trainer_arguments(case, models):
    """Return the arguments of `build_trainer` for two steps, without a work folder. `models` is that fixture."""

    def with_folders(value):
        if isinstance(value, Model):
            return models(value.name)
        if isinstance(value, dict):
            return {key: with_folders(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [with_folders(inner) for inner in value]
        return value

    train = {"max_iters": 2, "logging": {"interval": 1}, "dataloader": {"global_batch_size": 4}}
    return {
        "cfg_file": {"model": {"name_or_path": models(case.model)}, "train": train},
        "cfg_options": with_folders(case.options),
        "train_dataset": case.rows,
        "eval_dataset": case.rows[:4],
    }
