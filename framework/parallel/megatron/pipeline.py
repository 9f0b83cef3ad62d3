"""Runs micro-batches through the pipeline stages with torch's 1F1B schedules."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.data import Batch
from framework.parallel.megatron.stages import Stages

# torch keeps a buffer for every micro-batch of a schedule, so a long step is run as several schedules.
MAX_MICRO_BATCHES_PER_RANK = 8

OutputHandler = Callable[[Tensor, Batch], Tensor]
"""Takes the model's output for a micro-batch and that micro-batch, and returns the scalar to differentiate."""


class _StageModule(nn.Module):
    """One stage as torch's schedules call it. It takes the micro-batches of `work`, with their token counts, in order.

    The schedules need messages of one shape, so hidden states are padded in transit. No stage computes on the padding.
    """

    def __init__(
        self, stages: Stages, index: int, work: Sequence[tuple[Batch, int]], handle_output: OutputHandler, seed: int
    ) -> None:
        super().__init__()
        self.stages, self.index, self.handle_output = stages, index, handle_output
        self.padded_length = max(tokens for _, tokens in work)
        self.seeded_work = enumerate(work, start=seed + index * len(work))

    def forward(self, received: Tensor) -> Tensor:
        seed, (batch, tokens) = next(self.seeded_work)
        # Stages take turns in another order when there is no backward pass, and dropout must not depend on that.
        torch.manual_seed(seed)
        hidden = received[:, :tokens] if self.index > 0 else None
        output = self.stages.run(self.index, batch, hidden)
        if self.index == self.stages.count - 1:
            return self.handle_output(output, batch).float().reshape(1)
        return F.pad(output.float(), (0, 0, 0, self.padded_length - tokens))


def run_pipeline(
    stages: Stages,
    batches: Sequence[Batch],
    count_tokens: Callable[[Batch], int],
    hidden_size: int,
    handle_output: OutputHandler,
) -> None:
    """Run the forward passes of `batches` and, if gradients are enabled, their backward passes.

    Args:
        stages: This rank's stages.
        batches: The replica's micro-batches. Fillers are added until each schedule has a multiple of the ranks.
        count_tokens: Returns how many tokens of a micro-batch this rank holds between layers.
        hidden_size: The width of the hidden states.
        handle_output: Is called on the last stage for each micro-batch, fillers included.
    """
    ranks = stages.group.size()
    schedules = max(1, math.ceil(len(batches) / (ranks * MAX_MICRO_BATCHES_PER_RANK)))
    size = max(1, math.ceil(len(batches) / (schedules * ranks))) * ranks
    seeds = torch.randint(2**31, (schedules,)).tolist()
    for index, seed in enumerate(seeds):
        real = batches[index * size : (index + 1) * size]
        fillers = [stages.packed.filler] * (size - len(real))
        work = [(batch, count_tokens(batch)) for batch in [*real, *fillers]]
        schedule = _build_schedule(stages, work, hidden_size, handle_output, seed)
        # A schedule wants an input and a target for each micro-batch, but the stages know their batches already.
        placeholders = torch.zeros(size, device=stages.device)
        inputs = [placeholders] if 0 in stages.local else []
        schedule.step(*inputs, target=placeholders, return_outputs=False)


def _build_schedule(
    stages: Stages, work: Sequence[tuple[Batch, int]], hidden_size: int, handle_output: OutputHandler, seed: int
) -> Any:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

    needs_backward = torch.is_grad_enabled()
    padded_length = max(tokens for _, tokens in work)
    # These tell torch the shapes of what the stages receive and send.
    placeholder = torch.empty(1, device="meta")
    hidden = torch.empty(1, padded_length, hidden_size, device="meta", requires_grad=needs_backward)
    loss = torch.empty(1, device="meta", requires_grad=needs_backward)
    local_stages = [
        PipelineStage(
            _StageModule(stages, index, work, handle_output, seed),
            index,
            stages.count,
            stages.device,
            input_args=placeholder if index == 0 else hidden,
            output_args=loss if index == stages.count - 1 else hidden,
            group=stages.group,
        )
        for index in stages.local
    ]
    loss_function = (lambda output, target: output.sum()) if needs_backward else None
    if len(local_stages) == 1:
        return Schedule1F1B(local_stages[0], len(work), loss_function, scale_grads=False)
    return ScheduleInterleaved1F1B([*local_stages], len(work), loss_function, scale_grads=False)
