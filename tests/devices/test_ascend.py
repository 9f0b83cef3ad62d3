"""What only Ascend needs: that every loss stays on its kernels, its grouped product, and its fused AdamW.

`test_910b.py` checks the operations of whole runs and of the pipelines.
"""

import itertools
from unittest import mock

import pytest
import torch

import framework
from framework.config.optimizing import OptimizerSection
from framework.ops import grouped_npu
from framework.ops.grouped import grouped_product
from framework.ops.kernel_choice import require_close
from framework.optim.optimizers import build_optimizer
from tests.devices import cases, jobs
from tests.devices.cases import Case
from tests.simulator.operations import NO_KERNEL
from tests.support.sentences import scored

pytestmark = pytest.mark.slow
CARD = "910b"
# The case on which the losses of each file in `framework/losses/` train.
LOSS_CASES = {
    "classification": cases.DEFAULTS["classification"],
    "distillation": cases.DEFAULTS["distill"],
    "dpo": cases.DEFAULTS["dpo"],
    "embedding": Case("embedding", scored(8, 2), model="bert"),
    "likelihood": cases.DEFAULTS["sft"],
    "policy": cases.DEFAULTS["grpo"],
    "ranking": cases.DEFAULTS["reranker"],
    "reference_free": cases.DEFAULTS["dpo"],
    "unpaired": cases.DEFAULTS["kto"],
}
OTHER_LOSS_CASES = {"infonce": cases.DEFAULTS["embedding"], "bradley-terry": cases.DEFAULTS["reward"]}


def missing_kernels(observed):
    return {wait.reason.removeprefix(NO_KERNEL) for wait in observed.counts.waits if wait.reason.startswith(NO_KERNEL)}


def entropy_on_card():
    with jobs.observing() as observed:
        torch.special.entr(torch.ones(4, device="npu"))
    return observed


def test_an_operation_that_torch_npu_lacks_is_noticed(worker):
    assert missing_kernels(worker.call(entropy_on_card)) == {"aten::special_entr.out"}


@pytest.mark.parametrize("name", list(framework.LOSSES.modules["default"]))
def test_a_loss_calls_only_operations_that_torch_npu_has(name, worker, models):
    file = framework.LOSSES.require(name).__module__.rpartition(".")[2]
    case = OTHER_LOSS_CASES.get(name) or LOSS_CASES[file]
    arguments = cases.trainer_arguments(case, models) | {"eval_dataset": None}
    options = {"train.loss.type": name, "train.max_iters": 1, "train.export.enabled": False}
    assert missing_kernels(worker.call(jobs.train, case.kind, arguments, "run", options).observed) == set()


def plain_product(rows, matrices, ends):
    spans = itertools.pairwise([0, *ends.tolist()])
    return torch.cat([rows[start:end] @ matrix for (start, end), matrix in zip(spans, matrices, strict=True)])


def with_gradients(product, device, dtype):
    """Return a grouped product with transposed matrices and empty groups, its two gradients, and what it did."""
    generator = torch.Generator().manual_seed(0)
    shapes = (23, 12), (6, 20, 12), (23, 20)
    rows, matrices, upstream = (
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes
    )
    ends = torch.tensor([3, 3, 4, 15, 23, 23], dtype=torch.int32, device=device)
    with jobs.observing() as first:
        product(rows, matrices.mT, ends)
    with jobs.observing() as observed:
        output = product(rows, matrices.mT, ends)
        gradients = torch.autograd.grad(output, [rows, matrices], upstream)
    return [tensor.detach().cpu() for tensor in (output, *gradients)], observed.counts, first.warnings


def fused_product(is_compiled):
    product = torch.compile(grouped_product, fullgraph=True) if is_compiled else grouped_product
    return with_gradients(product, "npu", torch.bfloat16)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_experts_take_one_launch_for_each_product_and_never_wait(is_compiled, worker):
    results, counts, warnings = worker.call(fused_product, is_compiled)
    require_close(results, with_gradients(plain_product, "cpu", torch.float32)[0], torch.bfloat16)
    assert (counts.launches["npu_grouped_matmul"], counts.launches["mm"]) == (3, 0)
    assert not counts.waits
    assert not warnings


def product_with_a_faulty_kernel():
    import torch_npu

    kernel = torch_npu.npu_grouped_matmul

    def leaves_empty_groups_unwritten(*arguments, **options):
        (output,) = kernel(*arguments, **options)
        return [output.masked_fill(output == 0, torch.nan)]

    with mock.patch.object(torch_npu, "npu_grouped_matmul", leaves_empty_groups_unwritten):
        try:
            return with_gradients(grouped_product, "npu", torch.float16)
        finally:
            grouped_npu._choose.cache_clear()


def test_a_grouped_kernel_that_fails_its_check_gives_way_to_a_loop(worker):
    results, counts, warnings = worker.call(product_with_a_faulty_kernel)
    require_close(results, with_gradients(plain_product, "cpu", torch.float32)[0], torch.float16)
    assert counts.launches["npu_grouped_matmul"] == 0
    assert len(warnings) == 1
    assert warnings[0].startswith("npu_grouped_matmul failed its check")


def optimizer_step(name):
    parameter = torch.nn.Parameter(torch.ones(8, 8, device="npu"))
    parameter.grad = torch.ones_like(parameter)
    optimizer = build_optimizer(OptimizerSection({"type": name, "lr": 0.1}), [parameter])
    with jobs.observing() as observed:
        optimizer.step()
    return observed


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "Adafactor"])
def test_adamw_is_fused_and_no_optimizer_visits_the_host(name, worker):
    observed = worker.call(optimizer_step, name)
    assert missing_kernels(observed) == set()
    assert observed.counts.launches["_fused_adamw_"] == (1 if name == "AdamW" else 0)
