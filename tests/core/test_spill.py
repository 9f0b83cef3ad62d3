"""Tensors that wait in scratch files, and not in a process's memory."""

import os
from pathlib import Path

import pytest
import torch

from framework.core import TrainingError
from framework.core.runtime.spill import spilled, spilled_views, spilling_to


def scratch_mappings():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{Path.cwd()}/.scratch-" in line]


def test_the_experts_of_one_stack_share_a_file_that_has_no_name_and_goes_with_them():
    stack = torch.randn(8, 512, 256).bfloat16()
    views = {str(number): expert.t() for number, expert in enumerate(stack)}
    with spilling_to(Path.cwd()):
        moved = spilled_views(views)
    torch.testing.assert_close(moved, views, rtol=0, atol=0)
    assert (len(scratch_mappings()), os.listdir()) == (1, [])
    del moved
    assert not scratch_mappings()


def test_a_tensor_stays_in_memory_unless_a_folder_is_given():
    tensor = torch.ones(2**20)
    assert spilled(tensor) is tensor
    Path("file").touch()
    with spilling_to(Path("file", "folder")), pytest.raises(TrainingError, match="needs scratch space"):
        spilled(tensor)
