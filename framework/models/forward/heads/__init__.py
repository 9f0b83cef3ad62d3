"""Heads turn a model's last hidden states into what an objective needs. A new head is a file in this folder."""

from framework.models.forward.heads.base import Head, ModelOutput, TokenSplit
from framework.models.forward.heads.labels import FullLogitsHead, LabelHead, LinearLabelHead, find_linear_head
from framework.models.forward.heads.pooling import PoolingHead

__all__ = [
    "FullLogitsHead",
    "Head",
    "LabelHead",
    "LinearLabelHead",
    "ModelOutput",
    "PoolingHead",
    "TokenSplit",
    "find_linear_head",
]
