"""Runs a stock transformers model on a micro-batch."""
