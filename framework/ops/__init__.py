"""The token tree and the performance-critical operations, each with a plain implementation to check it against."""

from framework.ops.attention import tree_attention
from framework.ops.attention_reference import AttentionOptions, reference_attention
from framework.ops.head import label_logprobs, reference_label_logprobs
from framework.ops.kernel_choice import KernelChoice, require_close
from framework.ops.kto import FusedLinearKTOFunction, FusedLinearKTOLoss, fused_linear_kto
from framework.ops.tree import Tokens, TokenTree, content_bytes
from framework.ops.vectors import Vectors

__all__ = [
    "AttentionOptions",
    "FusedLinearKTOFunction",
    "FusedLinearKTOLoss",
    "KernelChoice",
    "TokenTree",
    "Tokens",
    "Vectors",
    "content_bytes",
    "fused_linear_kto",
    "label_logprobs",
    "reference_attention",
    "reference_label_logprobs",
    "require_close",
    "tree_attention",
]
