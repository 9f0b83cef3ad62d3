"""Finds a model's files and loads them."""
