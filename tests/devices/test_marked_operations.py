"""Runs the accelerator tests of `tests/ops/` on simulated cards. `test_marked_models.py` has the other folders."""

import pytest

from tests.devices import marked

pytestmark = pytest.mark.slow


def test_those_for_cuda_pass():
    marked.run("h100", [file for file in marked.files_with("cuda") if file.parts[0] == "ops"])
