"""Checkpoints: saved whole or not at all, and made of tensors and JSON only, so that loading one runs no code."""

from framework.checkpoint.store import FORMAT_VERSION, Checkpoint, CheckpointStore, open_checkpoint

__all__ = ["FORMAT_VERSION", "Checkpoint", "CheckpointStore", "open_checkpoint"]
