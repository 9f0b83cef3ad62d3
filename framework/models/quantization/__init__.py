"""Frozen weights in 4 or 8 bits, and checkpoints that were saved quantized."""
