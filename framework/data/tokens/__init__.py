"""Turns dialogues and texts into tokens, and caches the result."""
