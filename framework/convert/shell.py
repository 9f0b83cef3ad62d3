"""Reads the commands of a saved shell script, with its own variables and arithmetic. Nothing is ever run."""

import ast
import operator
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from framework.core.limits import (
    MAX_LEVELS,
    MAX_SCRIPT_CHARACTERS,
    MAX_SCRIPT_VARIABLES,
    MAX_SCRIPT_WORDS,
    MAX_WORD_CHARACTERS,
)

# The bounds on a sum and on a default keep each one that is not closed from being searched to the script's end.
_TOKEN = re.compile(
    r"""(?P<skip>[ \t]+|\\[ \t]*\n|\#[^\n]*)|(?P<end>[\n;&|]|\d?>[^\n]*)"""
    r"""|(?:'[^']*'|"(?:\\.|[^"\\])*+"|\$\(\([^\n]{0,256}?\)\)|\$\([^()]*+\)|`[^`]*`|\\[^\n]|[^\s;&|>'"\\])++"""
    r"|(?P<stray>.)",
    re.DOTALL,
)
_QUOTED = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*+"?)""", re.DOTALL)
_VARIABLE = re.compile(r"\\.|\$(?:(\w+)|\{(\w+)(?:(:?)-([^}]{0,1024}+))?\})", re.DOTALL)
# Inside double quotes, a shell drops the backslash before these, and `shlex` keeps it.
_ESCAPE = re.compile(r"\\(?:([$`])|\n)|(\\.)", re.DOTALL)
_SCRIPTS_ARGUMENTS = '"$@"', "$@", "$*", '"${@}"', "${@}"
_ARITHMETIC = re.compile(r"\$\(\((.{0,256}?)\)\)|\$\(expr ([^()]{0,256})\)|`expr ([^`]{0,256})`")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_LARGEST_NUMBER = 2**63
_OPENS_BLOCK = "if", "case", "for", "while", "until"
_ASSIGNING_COMMANDS = "declare", "let", "local", "read", "readonly", "typeset", "unset"
_ACTIVATES = re.compile(r"activate|conda|bashrc|set_env\.sh")  # These set up Python or a device, and not the job.
_ENDS_BRANCH = "else", "elif", "fi", "esac", "done"


def read_commands(text: str) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield the words of each command, and the variables that it sees. What cannot be worked out keeps its `$`.

    Raises:
        ValueError: A quote is not closed, or the script is past a limit.
    """
    variables: dict[str, str] = {}  # Commands share it, so it is replaced and never changed.
    words: list[str] = []
    own: dict[str, str] = {}
    blocks: list[set[str]] = []  # The names that each open `if`, `case` or loop has set.
    follows_test = False
    expand = _Expander()
    for token in _tokens(text):
        _limit(len(variables) + len(own), MAX_SCRIPT_VARIABLES, "variables")
        _limit(len(blocks), MAX_LEVELS, "levels of nesting")
        if token["end"]:
            if words:
                yield words, variables | own if own else variables
                variables = variables | _unknown(_changed_by(words, variables))
                follows_test = words[0] in ("[", "[[", "test") and token[0] in "&|"
            elif own:
                variables = variables | (_unknown(own) if follows_test else own)
                for names in blocks:
                    names.update(own)
                follows_test = False
            words = []
            own = {}
        elif not words and token[0] in ("export", "env", "then", "do"):
            continue
        elif not words and token[0] in _OPENS_BLOCK:
            blocks.append(set())
            words += [token[0]]
        elif not words and blocks and token[0] in _ENDS_BRANCH:
            variables = variables | _unknown(blocks[-1] if token[0] in ("else", "elif") else blocks.pop())
        elif blocks and words and words[-1].endswith(")") and "=" in token[0]:  # A pattern of `case`.
            variables = variables | _unknown([token[0].partition("=")[0].removesuffix("+")])
        elif not words and (assignment := re.fullmatch(r"(\w+)(\+?)=(.*)", token[0], re.DOTALL)):
            name, appends, value = assignment.groups()
            known = variables | own
            earlier = f'"${{{name}}}"' if appends and name in known else ""
            own[name] = " ".join(expand(earlier + value, known))
        elif token[0] not in _SCRIPTS_ARGUMENTS:  # The script is taken to be run without any.
            words += expand(token[0], variables)


def _tokens(text: str) -> Iterator[re.Match[str]]:
    """Yield each word, and each end of a command."""
    words = 0
    for token in _TOKEN.finditer(text + "\n"):
        if token["stray"]:
            raise ValueError(
                f"line {text.count(chr(10), 0, token.start()) + 1} has a {token['stray']} that is not closed"
            )
        if not token["skip"]:
            words += not token["end"]
            _limit(words, MAX_SCRIPT_WORDS, "words")
            yield token


def _limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has over {limit:,} {what}, which is the limit. Keep only the training command")


def _changed_by(words: Sequence[str], variables: Collection[str]) -> Collection[str]:
    """Return the variables that a command may have changed in a way that is not worked out."""
    if words[0] in ("source", ".", "eval"):
        return () if _ACTIVATES.search(" ".join(words)) else variables
    if words[0] in _ASSIGNING_COMMANDS or words[0].startswith("(("):
        return [name for name in re.findall(r"\w+", " ".join(words)) if name in variables]
    return ()


def _unknown(names: Iterable[str]) -> dict[str, str]:
    """Whether a branch runs is not worked out, so what it sets stands for itself afterwards."""
    return {name: f"${name}" for name in names}


class _Expander:
    """Fills in the variables and sums of a script's words. Each value is counted before it is copied."""

    def __init__(self) -> None:
        self.characters = 0
        self.words = 0

    def __call__(self, word: str, variables: dict[str, str]) -> list[str]:
        """Return the words that `word` stands for."""
        start = self.characters

        def counted(text: str) -> str:
            self.characters += len(text)
            _limit(self.characters - start, MAX_WORD_CHARACTERS, "characters in one value")
            _limit(self.characters, MAX_SCRIPT_CHARACTERS, "characters with its variables filled in")
            return text

        def value_of(found: re.Match[str]) -> str:
            value = variables.get(found[1] or found[2])
            if value is None or (found[3] and not value):
                return counted(found[0] if found[4] is None else found[4])
            return counted(value)

        def substitute(part: str) -> str:
            if part.startswith("'"):
                return part
            filled = _ARITHMETIC.sub(lambda found: _calculate(found, variables), _VARIABLE.sub(value_of, part))
            return _ESCAPE.sub(r"\1\2", filled) if part.startswith('"') else filled

        expanded = "".join(map(substitute, _QUOTED.split(counted(word))))
        words = [expanded] if "$(" in _QUOTED.sub("", expanded) else shlex.split(expanded)
        self.words += len(words)
        _limit(self.words, MAX_SCRIPT_WORDS, "words with its variables filled in")
        return words


def _calculate(found: re.Match[str], variables: dict[str, str]) -> str:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            number = _OPERATORS[type(node.op)](value(node.left), value(node.right))
        else:
            number = int(variables[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node))
        if abs(number) >= _LARGEST_NUMBER:  # A shell's numbers wrap around here.
            raise OverflowError
        return number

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
