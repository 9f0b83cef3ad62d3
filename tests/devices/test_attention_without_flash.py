"""Runs the tests of CUDA's attention on the T4, where every published layer takes another kernel than on the H100."""

from pathlib import Path

import pytest

from tests.devices import marked


@pytest.mark.slow
def test_attention_on_a_t4():
    marked.run("t4", [Path("ops/test_cuda_attention.py")])
