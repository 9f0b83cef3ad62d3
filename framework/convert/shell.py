"""Reads the commands of a saved shell script, with its own variables and arithmetic. Nothing is ever run."""

import ast
import operator
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

_TOKEN = re.compile(
    r"""(?P<skip>[ \t]+|\\[ \t]*\n|\#[^\n]*)|(?P<end>[\n;&|]|\d?>[^\n]*)"""
    r"""|(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\(\([^\n]*?\)\)|\$\([^()]*\)|`[^`]*`|\\[^\n]|[^\s;&|>'"\\])+|(?P<stray>.)""",
    re.DOTALL,
)
_QUOTED = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*")""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_ARITHMETIC = re.compile(r"\$\(\((.*?)\)\)|\$\(expr ([^()]*)\)|`expr ([^`]*)`")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_LONGEST_WORD = 2**16
_OPENS_BLOCK = "if", "case", "for", "while", "until"
_ENDS_BRANCH = "else", "elif", "fi", "esac", "done"


def read_commands(text: str) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield the words of each command, and the variables that it sees. What cannot be worked out keeps its `$`.

    Raises:
        ValueError: A quote is not closed.
    """
    variables: dict[str, str] = {}
    words: list[str] = []
    own: dict[str, str] = {}
    blocks: list[set[str]] = []  # The names that each open `if`, `case` or loop has set.
    follows_test = False
    for token in _TOKEN.finditer(text + "\n"):
        if token["stray"]:
            raise ValueError(
                f"line {text.count(chr(10), 0, token.start()) + 1} has a {token['stray']} that is not closed"
            )
        if token["end"]:
            if words:
                yield words, variables | own
                follows_test = words[0] in ("[", "[[", "test") and token[0] in "&|"
            elif own:
                variables |= _unknown(own) if follows_test else own
                for names in blocks:
                    names.update(own)
                follows_test = False
            words = []
            own = {}
        elif token["skip"] or (not words and token[0] in ("export", "env", "then", "do")):
            continue
        elif not words and token[0] in _OPENS_BLOCK:
            blocks.append(set())
            words += [token[0]]
        elif not words and blocks and token[0] in _ENDS_BRANCH:
            variables |= _unknown(blocks[-1] if token[0] in ("else", "elif") else blocks.pop())
        elif blocks and len(words) == 1 and words[0].endswith(")") and "=" in token[0]:  # A pattern of `case`.
            variables |= _unknown([token[0].partition("=")[0]])
        elif not words and (assignment := re.fullmatch(r"(\w+)=(.*)", token[0], re.DOTALL)):
            own[assignment[1]] = " ".join(_expand(assignment[2], variables | own))
        else:
            words += _expand(token[0], variables)


def _unknown(names: Iterable[str]) -> dict[str, str]:
    """Whether a branch runs is not worked out, so what it sets stands for itself afterwards."""
    return {name: f"${name}" for name in names}


def _expand(word: str, variables: dict[str, str]) -> list[str]:
    def substitute(part: str) -> str:
        if part.startswith("'"):
            return part
        part = _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[3] or found[0]), part)
        return _ARITHMETIC.sub(lambda found: _calculate(found, variables), part)

    expanded = "".join(map(substitute, _QUOTED.split(word)))
    if len(expanded) > _LONGEST_WORD:
        raise ValueError(f"a value has over {_LONGEST_WORD:,} characters")
    return [expanded] if "$(" in _QUOTED.sub("", expanded) else shlex.split(expanded)


def _calculate(found: re.Match[str], variables: dict[str, str]) -> str:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return int(variables[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node))

    expression = "".join(found.groups("")).replace("\\", "").strip()
    with suppress(ArithmeticError, KeyError, RecursionError, SyntaxError, TypeError, ValueError):
        return str(value(ast.parse(expression, mode="eval").body))
    return found[0]


def read_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Return the values that follow each `--flag`, by its name with underscores. A repeated flag's last ones count."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = flags[name.replace("-", "_")] = [value] if equals else []
        else:
            values.append(word)
    return flags
