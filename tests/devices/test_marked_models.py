"""Runs the accelerator tests that `test_marked_operations.py` leaves, on simulated cards."""

import pytest

from tests.devices import marked

pytestmark = pytest.mark.slow


def test_those_for_cuda_pass():
    marked.run("4090", [file for file in marked.files_with("cuda") if file.parts[0] != "ops"])


def test_those_for_ascend_pass():
    marked.run("910b", marked.files_with("npu"))
