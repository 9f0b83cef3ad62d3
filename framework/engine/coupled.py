"""Trains on a loss in which one row's term depends on the other rows, however the rows are split."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.losses import LossOutput
from framework.models import ModelOutput


class CoupledLoss:
    """Spreads a loss that couples rows over micro-batches.

    The loss is computed once, from the outputs of all rows, and differentiated in those outputs. Each micro-batch
    then carries its part of that gradient back through the model.

    Args:
        loss: Takes the outputs of all of the step's rows, and returns the step's loss.
        all_outputs: Those outputs, without gradients.
    """

    def __init__(self, loss: Callable[[ModelOutput], LossOutput], all_outputs: ModelOutput) -> None:
        inputs = [tensor.requires_grad_() for tensor in all_outputs.tensors]
        result = loss(all_outputs)
        self.gradients = torch.autograd.grad(result.loss, inputs, materialize_grads=True)
        self.result = result.detached()

    def share(self, output: ModelOutput, indices: Tensor, reports: bool) -> LossOutput:
        """Return a loss with the right gradient for the micro-batch whose outputs lie at `indices`.

        Its value is the whole step's for the one micro-batch that `reports`, and zero for every other.
        """
        pairs = zip(output.tensors, self.gradients, strict=True)
        zero_with_gradient = sum(((tensor - tensor.detach()) * gradient[indices]).sum() for tensor, gradient in pairs)
        weight = 1.0 if reports else 0.0
        metrics = {name: weight * value for name, value in self.result.metrics.items()}
        return LossOutput(zero_with_gradient + weight * self.result.loss, metrics)
