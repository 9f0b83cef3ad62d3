import functools

import pytest

from tests.support import seeing


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """The folder of a tiny model that sees images. Tests must not change it."""

    @functools.cache
    def folder(family="idefics3", **settings):
        return seeing.save(tmp_path_factory.mktemp(family), family, **settings)

    return folder


@pytest.fixture
def make(make, seer):
    """The usual `make`, for a model that sees, and with all six of the usual rows in one step."""

    def trainer(kind, rows, options=None, family="idefics3", **arguments):
        given = {"model.name_or_path": seer(family), "train.dataloader.global_batch_size": 6}
        return make(kind, rows, given | (options or {}), **arguments)

    return trainer
