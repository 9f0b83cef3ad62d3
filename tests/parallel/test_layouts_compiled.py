"""Compiled layers on two processes, against uncompiled ones on one."""

import pytest

from tests.parallel.jobs import assert_same_run
from tests.support.runs import read_log

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", [f"compiled-{layout}" for layout in ("ddp", "fsdp", "pp", "cp")])
def test_the_layers_are_compiled_and_give_one_processes_run(run, single_run):
    assert read_log(run, "start")[0]["compile"]
    assert_same_run(run, single_run)
