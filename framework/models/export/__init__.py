"""Writes a model folder that other programs load."""
