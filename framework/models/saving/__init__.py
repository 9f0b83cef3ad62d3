"""Writes a model and its tokenizer as the files that transformers and peft load."""
