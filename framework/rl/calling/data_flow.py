"""Finds the expression of the user's that has raised an exception, and whether a call's arguments flow into it."""

import ast
import inspect
import linecache
import os
from dataclasses import dataclass
from functools import lru_cache
from types import TracebackType

from framework.core.user_calls import users_frames
from framework.core.user_code import INSTALLED

_OWNERS = "self", "cls"


@dataclass(frozen=True)
class Origin:
    """The innermost expression of the user's in a traceback. Where its source is not at hand, the defaults hold.

    Attributes:
        takes_arguments: Whether anything in it may come from the arguments.
        takes_them_whole: Whether it has nothing but parameters and literals, so that annotations fix all its types.
        literals: The strings that the code itself has put into it.
    """

    takes_arguments: bool = True
    takes_them_whole: bool = False
    literals: tuple[str, ...] = ()


def entries_of(error: BaseException) -> list[TracebackType]:
    """Return the entries of an exception's traceback, outermost first."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def own_entries(error: BaseException) -> list[TracebackType]:
    """Return the entries in the user's files, which include the tool's own folder even if that is installed."""
    files = [frame.filename for frame in users_frames(error) if not frame.filename.startswith("<frozen")]
    own = {file for file in files if not file.startswith(INSTALLED)}
    if files and not own and (folder := os.path.dirname(files[0])) not in INSTALLED:
        own = {file for file in files if file.startswith(folder + os.sep)}
    return [entry for entry in entries_of(error) if entry.tb_frame.f_code.co_filename in (own or files[:1])]


def origin_of(error: BaseException, arguments: list[object]) -> Origin:
    """Return the origin of an exception in a call that was given these values."""
    origin = Origin()
    attributes: set[str] = set()
    for entry in own_entries(error):
        found = _located(entry)
        if found is None:
            return Origin()
        function, expression = found
        flows = _flows(function)
        parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)} - set(_OWNERS)
        reached = _spread(parameters | attributes | set(entry.tb_frame.f_code.co_freevars) - set(_OWNERS), flows)
        attributes = {name for name in reached if name.partition(".")[0] in _OWNERS}
        names = _names(expression)
        calls_method = isinstance(expression, ast.Call) and ast.unparse(expression.func).rpartition(".")[0] in _OWNERS
        if not names & reached and not (calls_method and attributes):
            return Origin(takes_arguments=False)
        variables = {**entry.tb_frame.f_globals, **entry.tb_frame.f_locals}
        is_whole = all(
            name in parameters and any(variables.get(name) is value for value in arguments)
            for name in names
            if "." not in name
        ) and not any(isinstance(node, ast.Call | ast.Subscript) for node in ast.walk(expression))
        sources = [expression, *(value for targets, value in flows if targets & names)]
        literals = [node.value for source in sources for node in ast.walk(source) if isinstance(node, ast.Constant)]
        literals += [variables.get(name) for source in sources for name in _names(source) - reached]
        origin = Origin(True, is_whole, tuple(one for one in literals if isinstance(one, str)))
    return origin


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has been edited since it was loaded.
        return None


def _located(entry: TracebackType) -> tuple[ast.AST, ast.AST] | None:
    """Return the function of an entry, and the expression that it was evaluating."""
    code = entry.tb_frame.f_code
    tree = _parsed("".join(linecache.getlines(code.co_filename)))
    place = inspect.getframeinfo(entry, 0).positions
    if tree is None or place is None:
        return None
    found: tuple[ast.AST, ast.AST] | None = None
    for function in ast.walk(tree):  # The innermost one comes last.
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and (
            function.lineno <= entry.tb_lineno <= (function.end_lineno or 0)
        ):
            # In a chain of methods over several lines, only the end of an instruction is that of its node.
            ending = [
                node
                for node in ast.walk(function)
                if isinstance(node, ast.expr | ast.stmt)
                and (node.end_lineno, node.end_col_offset) == (place.end_lineno, place.end_col_offset)
                and (node.lineno, node.col_offset) <= (place.lineno or 0, place.col_offset or 0)
            ]
            found = (function, ending[-1]) if ending else found
    return found


def _names(tree: ast.AST) -> set[str]:
    """Return the variables in an expression, and their attributes, such as `self.board`."""
    return {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute)} - set(_OWNERS)


def _flows(function: ast.AST) -> list[tuple[set[str], ast.AST]]:
    """Return each expression whose value a function stores, with the names under which it does so."""
    flows: list[tuple[set[str], ast.AST]] = []
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=targets, value=value):
                flows += [(_names(target), value) for target in targets]
            case (
                ast.AugAssign(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.AsyncFor(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
                | ast.withitem(optional_vars=ast.expr() as target, context_expr=value)
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=target)) as value)
            ):
                flows.append((_names(target), value))
            case ast.Match(subject=subject):
                bound = {one.name for one in ast.walk(node) if isinstance(one, ast.MatchAs | ast.MatchStar)}
                flows.append(({name for name in bound if name}, subject))
    return flows


def _spread(names: set[str], flows: list[tuple[set[str], ast.AST]]) -> set[str]:
    """Return these names, and all into which their values may flow."""
    while more := {name for targets, value in flows if _names(value) & names for name in targets} - names:
        names = names | more
    return names
