"""Reads from a reward function's code in which form it expects completions, and writes them in that form."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType

from framework.core.used_code import codes_in, definition_of, functions_of, names_in
from framework.data.layouts.messages import Message
from framework.data.tokens.replies import text_with_reasoning
from framework.rl.rewards.base import TextOrMessages

_REASONING = "reasoning_content"


@dataclass(frozen=True)
class Expectations:
    """What a function's code takes for granted.

    Attributes:
        as_messages: Those of `prompts` and `completions` whose items it reads only as `item[0]["content"]`.
        has_think_tags: Whether it looks for reasoning in `<think>` tags, and not under a key of its own.
    """

    as_messages: frozenset[str] = frozenset()
    has_think_tags: bool = False

    @staticmethod
    def of(function: object) -> "Expectations":
        """Return those of a function or a callable object. Built-in rewards take any form."""
        definition = definition_of(function)
        if (definition.__module__ or "").startswith("framework."):
            return Expectations()
        methods = functions_of(definition)
        options = function.keywords if isinstance(function, partial) else getattr(function, "__dict__", {})
        texts = set(_texts_in([*methods, *options.values()], definition.__module__, set()))
        return Expectations(
            frozenset(name for method in methods for name in _read_as_messages(method)),
            any("think>" in text for text in texts) and _REASONING not in texts,
        )

    def prompt(self, prompt: TextOrMessages) -> TextOrMessages:
        """Return a prompt in the expected form."""
        is_wrapped = isinstance(prompt, str) and "prompts" in self.as_messages
        return [{"role": "user", "content": prompt}] if is_wrapped else prompt

    def completion(self, completion: TextOrMessages) -> TextOrMessages:
        """Return a completion in the expected form."""
        if isinstance(completion, str):
            return [{"role": "assistant", "content": completion}] if "completions" in self.as_messages else completion
        return list(map(_with_tags, completion)) if self.has_think_tags else completion


def _with_tags(message: Message) -> Message:
    if message.get(_REASONING) is None:
        return message
    rest = {key: value for key, value in message.items() if key != _REASONING}
    return {**rest, "content": text_with_reasoning([message])}


def _texts_in(value: object, module: str, seen: set[FunctionType]) -> Iterator[str]:
    """Yield the strings and patterns in a value. A function has its literals, defaults and the globals it names."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, re.Pattern):
        yield str(value.pattern)
    elif isinstance(value, list | tuple | frozenset):
        for item in value[:100] if isinstance(value, list) else value:
            if not isinstance(item, list):
                yield from _texts_in(item, module, seen)
    elif isinstance(value, FunctionType) and value.__module__ == module and value not in seen:
        seen.add(value)
        literals = [one for code in codes_in(value.__code__) for one in code.co_consts]
        if value.__doc__:
            literals = literals[1:]
        named = [value.__globals__.get(name) for name in names_in(value.__code__)]
        for part in (*literals, *named, value.__defaults__, *(value.__kwdefaults__ or {}).values()):
            yield from _texts_in(part, module, seen)


def _read_as_messages(function: FunctionType) -> Iterator[str]:
    """Yield the arguments over which it loops to take a message's content, unless it allows for other forms."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return
    if any(isinstance(node, ast.Name) and node.id in ("isinstance", "type", "TypeError") for node in nodes):
        return
    items = set(map(_indexed_for_content, nodes))
    for node in nodes:
        match node:
            case ast.For(target, source) | ast.comprehension(target, source):
                pairs = [(target, source)]
                match target, source:
                    case ast.Tuple(targets), ast.Call(ast.Name("zip"), sources):
                        pairs = list(zip(targets, sources, strict=False))
                yield from (ast.unparse(whole) for item, whole in pairs if ast.unparse(item) in items)


def _indexed_for_content(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(ast.Subscript(ast.Name(name)), ast.Constant("content")):
            return name
    return None
