"""Every path, class and function that the architecture page names exists."""

import ast
import re
import tomllib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/internals/architecture.md").read_text()
DIAGRAM = re.compile(r"```text\n(.*?)```", re.DOTALL)
DIAGRAMS = " ".join(DIAGRAM.findall(PAGE)).replace("Examples", "Example")
QUOTED = re.findall(r"`([^`]+)`", DIAGRAM.sub("", PAGE))


def test_every_path_exists():
    paths = re.findall(r"(?:\w+/)+[\w.]*", " ".join([DIAGRAMS, *QUOTED]))
    # The table of packages names a package's folders without the package.
    roots = [ROOT, ROOT / "framework", *(ROOT / "framework").glob("*/")]
    assert len(paths) > 50
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def defined_in(body):
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from map(ast.unparse, getattr(node, "targets", None) or [node.target])


def test_every_name_exists():
    members = defaultdict(set)  # By class or package. The key "" has all names.
    for path in (ROOT / "framework").rglob("*.py"):
        body = ast.parse(path.read_text()).body
        classes = [(node.name, node.body) for node in body if isinstance(node, ast.ClassDef)]
        for owner, owned in [(path.parent.name, body), *classes]:
            members[owner].update(defined_in(owned))
    members[""] = set().union(*members.values())

    # Among the plain words of a diagram, a name has a dot, an underscore, or a capital followed by small letters.
    words = [word.strip("(),:") for word in DIAGRAMS.split() if re.search(r"\w[._]\w|[A-Z][a-z]", word)]
    names = [
        word for word in words + QUOTED if re.fullmatch(r"\w+(\.\w+)?", word) and not word.endswith(("jsonl", "toml"))
    ]
    parts = [name.rpartition(".") for name in names]
    # A plain lower-case word in quotes may be a token of the example, a loss's name or an argument.
    checked = [(owner, name) for owner, _, name in parts if owner or not re.fullmatch("[a-z]+", name)]
    assert len(checked) > 50
    assert [(owner, name) for owner, name in checked if name not in members[owner]] == []


def table_under(heading):
    """Return, for each row of the section's table, the quoted names in each of its cells."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.*?)`", cell) for cell in row] for row in rows]


def test_at_most_eight_files_tell_the_path_from_a_row_to_its_gradient():
    rows = table_under("From a row to its gradient")
    assert 0 < len(rows) <= 8
    for (path,), names, _ in rows:
        defined = set(defined_in(ast.parse((ROOT / "framework" / path).read_text()).body))
        assert {name.partition(".")[0] for name in names} <= defined


def test_the_packages_are_in_the_order_that_the_linter_checks():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    shown = [{name.rstrip("/") for name in packages} for packages, _ in table_under("Packages")]
    assert shown == [set(layer.split(" | ")) for layer in contract["layers"]]
