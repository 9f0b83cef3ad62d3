"""Counts the launches and host waits of real runs on a simulated card, and writes them as JSON.

python -m tests.simulator h100 -m tests.budgets.measure launches|waits FILE CASE...
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import framework
from framework.engine import compiling
from framework.hooks import Hook
from tests.precision.support import save_base
from tests.support import online, sentences, tiny
from tests.support.runs import KillBefore, Killed, chats, judged, pairs, read_log

LORA = {"model.lora": {}}
_GRPO = {"train.rewards": online.REWARD, "train.rollout": online.ROLLOUT}
_PAIRED = [
    *("sigmoid", "robust", "exo_pair", "sigmoid_norm", "hinge", "ipo", "discopop", "nca_pair", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "sft"),
]
_WEIGHTED = [row | {"weight": 1 + number % 2} for number, row in enumerate(chats(16))]
_ONE_PASS = {"train.dataloader.max_tokens": 4096}
# The trainer, the model, the rows and the options.
WAIT_CASES = {
    "sft": ("sft", "qwen3", chats(16), {}),
    "sft_weighted_lora": ("sft", "qwen3", _WEIGHTED, LORA),
    "sft_qlora_offloaded": (
        "sft",
        "qwen3",
        chats(16),
        LORA | {"model.quantization": "nf4", "train.activation_offload": True},
    ),
    "sft_experts": ("sft", "mixtral", chats(16), {"train.router_loss_coefficient": 0.01}),
    "sft_recurrent": ("sft", "qwen3_5_text", chats(16), {}),
    "dpo": ("dpo", "qwen3", pairs(16), {"train.loss": {"type": _PAIRED, "ld_alpha": 0.5, "label_smoothing": 0.1}}),
    "dpo_aot": ("dpo", "qwen3", pairs(16), {"train.loss.type": ["aot", "aot_unpaired"], **_ONE_PASS}),
    **{loss: ("dpo", "qwen3", pairs(16), {"train.loss.type": loss}) for loss in ("simpo", "orpo", "cpo")},
    "kto": ("kto", "qwen3", judged(16), {}),
    **{
        loss: ("grpo", "qwen3", online.prompts(16), _GRPO | {"train.loss": {"type": loss, "num_iterations": 2}})
        for loss in ("dapo", "cispo", "sapo", "rloo")
    },
    "grpo_lora_kl": ("grpo", "qwen3", online.prompts(16), _GRPO | LORA | {"train.loss.beta": 0.04}),
    "distill": ("distill", "qwen3", chats(16), {"teacher": "qwen3"}),
    "distill_top_k": ("distill", "qwen3", chats(16), {"teacher": "qwen3", "train.teacher_top_k": 5}),
    "reward": ("reward", "qwen3", pairs(16), {}),
    "pointwise": ("reranker", "bert", sentences.triples(16), {}),
    "listwise": ("reranker", "bert", sentences.triples(16), {"train.loss.type": "listwise"}),
    "infonce": ("embedding", "bert", sentences.triples(16), _ONE_PASS),
    "infonce_classes": ("embedding", "bert", sentences.classed(16), _ONE_PASS),
    **{
        loss: ("embedding", "bert", sentences.scored(16, 2), {"train.loss.type": loss, **_ONE_PASS})
        for loss in ("cosent", "online_contrastive", "cosine_similarity")
    },
}
LAUNCH_CASES = {"full": {}, "lora": LORA}


class Counting(Hook):
    """Counts the second step as a whole, and each of its passes. The first step also checks kernels."""

    def __init__(self):
        self.passes = []
        self.whole = contextlib.ExitStack()

    def before_train_iter(self, trainer):
        from tests.simulator import counters

        if trainer.step != 1:
            return
        passes = trainer.engine.strategy.passes

        def counted_passes(micro_batches):
            for one in passes(micro_batches):
                with counters.counting() as counts:
                    yield one
                self.passes.append(counts)

        trainer.engine.strategy.passes = counted_passes
        self.step = self.whole.enter_context(counters.counting())

    def after_train_iter(self, trainer):
        self.whole.close()
        vars(trainer.engine.strategy).pop("passes", None)


def _count(name, kind, rows, options):
    shared = {"train.work_dir": name, "train.dataloader": {"global_batch_size": 8, "max_tokens": 200}}
    counting = Counting()
    arguments = {"cfg_options": shared | options, "train_dataset": rows, "callbacks": [counting, KillBefore(3)]}
    with contextlib.suppress(Killed):
        framework.build_trainer(f"{kind}-trainer", arguments).train()
    return counting


def waits(name):
    kind, family, rows, options = WAIT_CASES[name]
    if not Path(family).exists():
        (sentences.save_for_pairs if family == "bert" else tiny.save)(family, family)
    counting = _count(name, kind, rows, {"model.name_or_path": family, "train.max_iters": 3, **options})
    return {
        "passes": len(counting.passes),
        "in_passes": sorted({str(wait) for counts in counting.passes for wait in counts.waits}),
        "in_step": {str(wait): count for wait, count in counting.step.waits.items()},
    }


def launches(name):
    """The run is planned for about ten minutes at a tenth of a second for each step, and ends after two steps."""
    from tests.simulator import compiler

    if not Path("deep").exists():
        save_base("deep", num_hidden_layers=28, hidden_size=64, intermediate_size=96)
    options = {"model.name_or_path": "deep", "train.max_iters": 6000, **LAUNCH_CASES[name]}
    # Inductor's kernels are counted and not run, so the compiled layers' outputs mean nothing.
    with compiler.compiling(binaries=False), mock.patch.object(compiling, "require_close"):
        counting = _count(name, "dpo", pairs(16), options)
    return {
        "is_compiled": read_log(name, "start")[0]["compile"],
        "launches": [counts.launches.total() for counts in counting.passes],
        "fused": [sum(n for kernel, n in counts.launches.items() if "fused" in kernel) for counts in counting.passes],
        "waits": sum(counts.waits.total() for counts in counting.passes),
    }


if __name__ == "__main__":
    measure = {"launches": launches, "waits": waits}[sys.argv[1]]
    Path(sys.argv[2]).write_text(json.dumps({name: measure(name) for name in sys.argv[3:]}, indent=1))
