"""What the start-up checks share: their tolerance, and an attention that leaves the device's kernels out."""

from torch import Tensor

from framework.models.forward.heads import TokenSplit
from framework.ops import AttentionOptions, TokenTree
from framework.ops.attention import AttentionFeatures
from framework.ops.attention_plain import blockwise_attention

TOLERANCE = 2e-4
"""How far a token's hidden state may differ from the plain forward pass, relative to its norm."""


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether every vector of `actual` is within `TOLERANCE` of its counterpart."""
    return bool(((actual - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())


class PlainAttention(TokenSplit):
    """Leaves the device's kernels out, since the check is of the model. It notes what the layers ask of attention."""

    def __init__(self) -> None:
        self.features: dict[AttentionFeatures, None] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
        self.features[AttentionFeatures.of(query, value, tree, options)] = None
        return blockwise_attention(query, key, value, tree, options)
