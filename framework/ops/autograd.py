"""The type of an autograd function's `ctx`. torch's `FunctionCtx` does not declare what backward reads from it."""

from typing import Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")


class Context(Protocol[T]):
    """What the forward pass of an autograd function leaves for its backward pass.

    Attributes:
        saved_tensors: What was given to `save_for_backward`, with any None in its place.
        needs_input_grad: Whether each argument of the forward pass needs a gradient.
        carried: Everything else that backward needs. Hooks on saved tensors, such as checkpointing's, do not see it.
    """

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    carried: T

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
