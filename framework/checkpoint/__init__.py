"""Checkpoints are saved atomically, and hold only tensors and JSON, so that loading one runs no code."""

from framework.checkpoint.store import FORMAT_VERSION, Checkpoint, CheckpointStore, open_checkpoint

__all__ = ["FORMAT_VERSION", "Checkpoint", "CheckpointStore", "open_checkpoint"]
