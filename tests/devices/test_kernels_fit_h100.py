"""The real Inductor and Triton compile our kernels for the H100, and each fits its shared memory."""

import pytest

from tests.devices.kernels_fit import CASES, check_case

CARD = "h100"
pytestmark = [pytest.mark.slow, pytest.mark.triton]


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.mark.parametrize("name", CASES[CARD])
def test_the_kernels_compile_and_fit(name, worker, caches):
    check_case(worker, name, caches)
