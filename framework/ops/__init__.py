"""The token tree and the performance-critical operations, each with a plain implementation to check it against."""

from framework.ops.attention import tree_attention
from framework.ops.attention_reference import AttentionOptions, reference_attention
from framework.ops.head import label_logprobs, reference_label_logprobs
from framework.ops.kto import FusedLinearKTOFunction, FusedLinearKTOLoss, fused_linear_kto
from framework.ops.tree import TokenTree
from framework.ops.vectors import Vectors

__all__ = [
    "AttentionOptions",
    "FusedLinearKTOFunction",
    "FusedLinearKTOLoss",
    "TokenTree",
    "Vectors",
    "fused_linear_kto",
    "label_logprobs",
    "reference_attention",
    "reference_label_logprobs",
    "tree_attention",
]
