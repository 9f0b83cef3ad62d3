"""Rules for the source as a whole. import-linter checks the direction of imports between its folders."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

import framework

ROOT = Path(framework.__file__).parent


@pytest.fixture(scope="module")
def nodes():
    """Every node of the source's syntax trees, with its file."""
    return [(path, node) for path in ROOT.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]


@pytest.fixture(scope="module")
def imports():
    """Imports inside functions and those for types count too."""
    return grimp.build_graph("framework", include_external_packages=True, cache_dir=None)


def test_no_files_import_each_other_in_a_circle(imports):
    imported = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) == len(imported)


def test_the_source_imports_nothing_from_unittest(imports):
    assert "unittest" not in imports.modules


@pytest.mark.slow
def test_few_parameters_have_no_real_type(nodes):
    types = [ast.unparse(node.annotation) for _, node in nodes if isinstance(node, ast.arg) and node.annotation]
    assert types.count("Any") < 0.04 * len(types)


@pytest.mark.slow
def test_little_state_is_reached_through_vars(nodes):
    calls = [path.name for path, node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "vars"]
    assert len(calls) <= 10, calls


@pytest.mark.slow
def test_assignments_are_not_packed(nodes):
    statements = [node for _, node in nodes if isinstance(node, ast.stmt)]
    assignments = [node for node in statements if isinstance(node, ast.Assign)]
    packed = [one for one in assignments if isinstance(one.targets[0], ast.Tuple) and isinstance(one.value, ast.Tuple)]
    assert len(packed) <= 0.001 * len(statements), list(map(ast.unparse, packed))
