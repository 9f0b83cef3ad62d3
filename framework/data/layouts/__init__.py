"""Recognises the layout of a row, and reads it into dialogues or texts."""
