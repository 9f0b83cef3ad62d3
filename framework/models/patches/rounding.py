"""Changes where stock embeddings and norms round. `half_precision.py` says which of them need it."""

import functools

from torch import Tensor, nn

from framework.core.runtime.device import compute_dtype
from framework.models.patches.replace import replace_class


def round_lookups(embedding: nn.Embedding) -> None:
    """Make `embedding` a `RoundingEmbedding`, unless it is one."""
    if not isinstance(embedding, RoundingEmbedding):
        replace_class(embedding, _with_rounding(type(embedding)))  # type: ignore[arg-type]


class RoundingEmbedding(nn.Embedding):
    """Gives the rows as autocast would round them, in the weight's own dtype. Their gradient is not rounded."""

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        values = rows.detach()
        return rows + (values.to(compute_dtype(rows)).to(rows.dtype) - values)


@functools.cache
def _with_rounding(embedding_class: type[nn.Embedding]) -> type[nn.Embedding]:
    """A subclass that scales its rows, as Gemma's does, comes first, so that it scales the rounded ones."""
    if embedding_class is nn.Embedding:
        return RoundingEmbedding
    return type(embedding_class.__name__, (embedding_class, RoundingEmbedding), {})


def widen_input(norm: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """As a forward pre-hook, give `norm` its input in fp32."""
    return arguments[0].float(), *arguments[1:]
