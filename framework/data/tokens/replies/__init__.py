"""Reads what a model has written into a message, with its reasoning, answer and calls apart."""

from framework.data.tokens.replies.completions import answer_of, text_with_reasoning
from framework.data.tokens.replies.parser import Reply, ReplyParser

__all__ = ["Reply", "ReplyParser", "answer_of", "text_with_reasoning"]
