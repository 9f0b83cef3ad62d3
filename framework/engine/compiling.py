"""Compiles a run's layers, and checks them against the uncompiled ones."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from framework.core import first_line, say, warn
from framework.core.runtime import distributed
from framework.core.runtime.device import seed_everything
from framework.data import Batch, Example, TokenBudget, TokenSequence
from framework.losses import LossOutput
from framework.models.forward.activation_checkpointing import enable_activation_checkpointing
from framework.models.forward.compile import enable_compilation
from framework.models.forward.probe import probe_sequences
from framework.ops import require_close
from framework.parallel import Strategy

# The compiler tunes its loops for the first length that it sees, which is the check's.
_CHECK_TOKENS = {"cpu": 256}
_ACCELERATOR_CHECK_TOKENS = 2048
_CHECK_ROW_LENGTH = 29


@dataclass(frozen=True)
class CompilePlan:
    """How training will run the layers, which the check must do too, so that they are compiled only once.

    Attributes:
        is_required: Whether the user asked for it, and so must be told of a model that cannot be compiled.
        max_tokens: The size of a micro-batch.
        recompute: Whether activations are checkpointed.
        uses_dropout: Whether the model is in training mode.
    """

    is_required: bool
    max_tokens: int
    recompute: bool
    uses_dropout: bool


def compile_layers(strategy: Strategy, plan: CompilePlan) -> bool:
    """Compile the layers, and keep them so if they give the same outputs and gradients. All ranks call it together."""
    packed = strategy.packed
    if packed.packing != "tree" or packed.recurrence == "unfolded":
        if plan.is_required:
            warn("train.compile is not used: not all of this model's layers run on a token tree.")
        return False
    say("compiling the layers, which takes up to a few minutes the first time")
    forwards = enable_compilation(packed.model)
    if plan.recompute:
        enable_activation_checkpointing(packed.model)
    rows = _check_rows(strategy, plan.max_tokens)
    expected = _outputs_and_gradient_norm(strategy, rows, plan)
    for forward in forwards:
        forward.is_on = True
    try:
        actual = _outputs_and_gradient_norm(strategy, rows, plan)
        problem = next((forward.failure for forward in forwards if forward.failure), None)
        if problem is None:
            require_close(actual, expected, packed.runtime.dtype)
    except Exception as error:  # Compilers fail in any number of ways.
        strategy.zero_grad()
        problem = first_line(error)
    problem = next(filter(None, distributed.gather(problem)), None)
    for forward in forwards:
        forward.is_on = forward.warns = problem is None
    if problem is not None:
        advice = "Install g++ to compile" if "C++ compiler" in problem else "Set it to false to skip the attempt"
        warn(f"train.compile failed its check on this device ({problem}), and is not used. {advice}.")
    return problem is None and bool(forwards)


def _check_rows(strategy: Strategy, max_tokens: int) -> list[Example]:
    """Return short rows that fill one micro-batch for each replica."""
    tokens = min(max_tokens, _CHECK_TOKENS.get(strategy.packed.runtime.device.type, _ACCELERATOR_CHECK_TOKENS))
    vocabulary = np.concatenate(probe_sequences(strategy.packed.model))
    shape = strategy.replicas * max(1, tokens // _CHECK_ROW_LENGTH), _CHECK_ROW_LENGTH
    is_label = np.arange(_CHECK_ROW_LENGTH) > _CHECK_ROW_LENGTH - 5
    rows = np.random.RandomState(0).choice(vocabulary, shape)
    return [Example(0, "", [[TokenSequence(row, is_label)]]) for row in rows]


def _outputs_and_gradient_norm(strategy: Strategy, rows: list[Example], plan: CompilePlan) -> list[Tensor]:
    def loss(values: Tensor, batch: Batch) -> LossOutput:
        # Squares would not do, since an embedding has a fixed norm.
        return LossOutput(values.float().sum() / len(rows), {"size": values.detach().float().abs().sum()})

    seed_everything("compile check")
    scaler = torch.amp.GradScaler(strategy.packed.runtime.device.type, enabled=False)
    with strategy.packed.unchanging_weights(), strategy.packed.using_head(strategy.packed.head.for_checks()):
        sums = strategy.train(plan.uses_dropout).forward_backward(strategy.cut(rows, TokenBudget(2**20)), loss, scaler)
    norm = strategy.gradient_norm(2.0)
    strategy.eval().zero_grad()
    return [torch.tensor(sums["size"]), torch.tensor(float(norm))]
