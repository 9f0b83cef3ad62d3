"""Decodes tokens from a packed model, for training, evaluation and the pipelines."""
