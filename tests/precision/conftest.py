import functools

import pytest
import torch

from tests.precision.support import save_base


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a model in half precision. Tests must not change it."""

    @functools.cache
    def folder(family="qwen3", dtype=torch.bfloat16, **settings):
        return save_base(tmp_path_factory.mktemp(family), family, dtype, **settings)

    return folder
