"""`espalier doctor` passes on the CPU, and fails where something has been broken."""

import functools
import json
import os
import signal
import time

import pytest
import torch

from framework.core.runtime import distributed
from framework.core.runtime.device import pick_runtime
from framework.doctor import kernels, plan, runner
from framework.doctor.check import GROUPS, Check, Measurement
from framework.ops import attention, head
from framework.ops.attention_plain import blockwise_attention
from framework.ops.head_tiled import TiledHead
from framework.ops.kernel_choice import KernelChoice


def check(group, name):
    (found,) = (one for one in plan.plan_checks(pick_runtime("cpu", "fp32")) if (one.group, one.name) == (group, name))
    return found


@pytest.fixture(autouse=True)
def _forget_the_choice_of_kernels():
    yield
    attention.choose_attention.cache_clear()
    head.choose_head.cache_clear()


@pytest.mark.slow
def test_every_check_passes_on_the_cpu(espalier):
    status, output, _ = espalier("doctor", "--json")
    report = json.loads(output)
    assert [row for row in report["checks"] if row["status"] != "pass"] == []
    assert status == 0
    assert list(dict.fromkeys(row["group"] for row in report["checks"])) == list(GROUPS)
    assert all(row["error"] <= row["tolerance"] for row in report["checks"])
    assert [row["name"] for row in report["checks"] if not row["tokens_per_second"]] == ["AdamW8bit"]
    assert report["machine"]["torch"] == torch.__version__
    assert os.listdir() == []


def wrong_forward(*arguments):
    output = blockwise_attention(*arguments)
    return output + 0.01 * output.detach()


def wrong_backward(query, key, *arguments):
    return blockwise_attention(query, key + 0.01 * (key - key.detach()), *arguments)


def not_a_number(query, key, value, *arguments):
    value = value.clone()
    value.register_hook(lambda gradient: gradient * torch.nan)
    return blockwise_attention(query, key, value, *arguments)


@pytest.mark.parametrize(
    ("kernel", "note"),
    [
        (wrong_forward, "the output differs from the reference by 1.00%"),
        (wrong_backward, "the gradient of key differs from the reference by 1.00%"),
        (not_a_number, "the gradient of value differs from the reference by nan%"),
    ],
)
def test_a_broken_attention_kernel_fails_though_training_would_fall_back(kernel, note, monkeypatch):
    monkeypatch.setattr(kernels, "candidates", lambda *needs: [KernelChoice("fast", "", kernel)])
    result = check("attention", "sliding window, fp32").run()
    assert (result.status, result.path, result.note) == ("FAIL", "fast", note)


def test_a_run_that_falls_back_fails_though_its_numbers_are_right(monkeypatch):
    monkeypatch.setattr(attention, "candidates", lambda *needs: [KernelChoice("fast", "", wrong_backward)])
    result = check("precision", "SFT, fp32").run()
    assert result.error < result.tolerance
    assert (result.status, result.path) == ("FAIL", "blockwise, chunked")
    assert result.note.startswith("fast failed its check on this device")


def test_a_head_that_falls_back_fails(monkeypatch):
    class Broken(TiledHead):
        def add_gradients(self, softmax, upstream, *gradients):
            super().add_gradients(softmax, 2 * upstream, *gradients)

    choose = head.first_that_passes
    monkeypatch.setattr(head, "first_that_passes", lambda _, *rest: choose([KernelChoice("fast", "", Broken)], *rest))
    result = check("head", "plain, fp32").run()
    assert (result.status, result.path) == ("FAIL", "chunked")
    assert result.note.startswith("fast failed its check on this device")


@pytest.mark.slow_except("DPO")
@pytest.mark.parametrize("objective", ["DPO", "KTO", "embedding"])
def test_a_wrong_gradient_that_no_start_up_check_sees_fails_the_run(objective, monkeypatch):
    monkeypatch.setattr(attention, "blockwise_attention", wrong_backward)
    result = check("objective", f"{objective}, fp32").run()
    assert result.status == "FAIL"
    assert result.note.startswith("the gradient of ")


def passes():
    return Measurement("plain", {"the output": 0.0}, 1e-4, 1000.0)


def raises():
    raise RuntimeError("an illegal memory access was encountered\nand more")


def dies():
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def raises_on_one_rank():
    if distributed.rank() == 1:
        raises()
    distributed.barrier()


def test_the_table_says_why_and_the_status_is_1(espalier, monkeypatch):
    checks = [Check("head", "good", passes), Check("head", "bad", raises)]
    monkeypatch.setattr(plan, "plan_checks", lambda runtime: checks)
    monkeypatch.setattr(runner, "run_checks", functools.partial(map, Check.run))
    status, output, errors = espalier("doctor")
    rows = [" ".join(line.split()) for line in output.splitlines() if line.startswith("head ")]
    assert rows == [
        "head good pass 0.0e+00 1e-04 1,000 plain",
        "head bad FAIL RuntimeError: an illegal memory access was encountered",
    ]
    assert "Traceback" in output
    assert "1 passed, 1 failed, 0 skipped" in output
    assert (status, "1 of 2 checks failed" in errors) == (1, True)


def test_what_cannot_run_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr(plan, "find_spec", lambda name: None)
    (result,) = runner.run_checks([check("strategy", "ZeRO-3, fp32")])
    assert (result.status, result.note) == ("skip", "it is not installed. Run: pip install 'deepspeed==0.20.*'")


@pytest.mark.slow
def test_a_crash_does_not_end_the_other_checks():
    checks = [Check("head", "dies", dies), Check("head", "passes", passes)]
    died, passed, raised = runner.run_checks([*checks, Check("strategy", "raises", raises_on_one_rank, processes=2)])
    assert (died.status, died.details) == ("FAIL", "last words\n")
    assert died.note.startswith("its process died (Killed")
    assert passed.status == "pass"
    assert (raised.status, raised.note) == ("FAIL", "RuntimeError: an illegal memory access was encountered")


@pytest.mark.slow
def test_a_check_that_hangs_is_ended():
    (result,) = runner.run_checks([Check("head", "hangs", functools.partial(time.sleep, 600))], timeout=0.2)
    assert (result.status, result.note) == ("FAIL", "it did not finish in 0.2 seconds")
