"""The simulator must refuse and count what a card would, or the tests that run on it prove nothing."""

import inspect

import pytest
import torch

from tests.simulator import counters
from tests.simulator.worker import FailedOnCard

pytestmark = pytest.mark.slow
CARD = "t4"


def properties():
    found = torch.cuda.get_device_properties(0)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cuda.get_device_capability(), has_bf16, found.shared_memory_per_block_optin, found.total_memory


def test_the_card_is_a_t4(worker):
    assert worker.call(properties) == ((7, 5), False, 65536, pytest.approx(15e9, rel=0.05))


def mix_devices():
    torch.ones(2, device="cuda") + torch.ones(2)


def draw_with_the_cpus_generator():
    torch.randn(2, device="cuda", generator=torch.Generator())


def read_as_array():
    torch.ones(2, device="cuda").numpy()


def exceed_the_memory():
    torch.empty(15 * 2**30, dtype=torch.uint8, device="cuda")


def use_another_card():
    torch.cuda.set_device(1)


def use_flash_attention():
    query = torch.ones(4, 2, 8, dtype=torch.float16, device="cuda")
    ends = torch.tensor([0, 4], dtype=torch.int32, device="cuda")
    torch.ops.aten._flash_attention_forward(query, query, query, ends, ends, 4, 4, 0.0, True, False)


def wait_where_that_is_forbidden():
    total = torch.ones(2, device="cuda").sum()
    torch.cuda.set_sync_debug_mode("error")
    try:
        total.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (mix_devices, "Expected all tensors to be on the same device"),
        (draw_with_the_cpus_generator, "device type for generator"),
        (read_as_array, "can't convert cuda"),
        (exceed_the_memory, "OutOfMemoryError: CUDA out of memory"),
        (use_another_card, "invalid device ordinal"),
        (use_flash_attention, "Ampere"),
        (wait_where_that_is_forbidden, "called a synchronizing CUDA operation"),
    ],
)
def test_it_refuses_what_a_card_refuses(mistake, message, worker):
    with pytest.raises(FailedOnCard, match=message):
        worker.call(mistake)


def fresh_memory():
    before = torch.cuda.memory_allocated()
    tensor = torch.empty(1000, device="cuda")
    values = tensor.cpu()
    held = torch.cuda.memory_allocated() - before
    del tensor
    return values, held, torch.cuda.memory_allocated() - before


def test_fresh_memory_is_nan_and_is_counted_until_it_is_freed(worker):
    values, held, left = worker.call(fresh_memory)
    assert values.isnan().all()
    assert (held, left) == (4096, 0)


def draws():
    torch.manual_seed(1)
    host_state = torch.get_rng_state()
    state = torch.cuda.get_rng_state()
    first = torch.rand(4, device="cuda").tolist()
    second = torch.rand(4, device="cuda").tolist()
    torch.cuda.set_rng_state(state)
    return first, second, torch.rand(4, device="cuda").tolist(), torch.equal(torch.get_rng_state(), host_state)


def test_the_card_has_a_random_state_of_its_own(worker):
    first, second, repeated, is_host_untouched = worker.call(draws)
    assert first == repeated != second
    assert is_host_untouched


def counted_block():
    weight = torch.ones(4, 4, device="cuda", requires_grad=True)
    inputs = torch.ones(4, 4, device="cuda")
    pinned = torch.ones(4).pin_memory()
    with counters.counting() as counts:
        with torch.autocast("cuda", torch.float16):
            product = inputs.T @ weight
        product.backward(product.detach())
        pinned.to("cuda", non_blocking=True)
        first_line = inspect.currentframe().f_lineno + 1
        inputs[0, 0].item()
        inputs[inputs > 0]
        pinned.to("cuda")
        inputs.tolist()
        torch.cuda.synchronize()
    return counts, first_line


def test_launches_are_counted_by_operation_and_waits_by_line(worker):
    counts, first_line = worker.call(counted_block)
    # The backward thread launches the second product and the third cast.
    assert counts.launches_by_dtype["mm", "Half"] == counts.launches["mm"] == 2
    assert (counts.launches["cast"], counts.launches["copy to device"]) == (3, 2)
    reasons = ["_local_scalar_dense", "boolean index", "blocking copy to device", "copy to host", "synchronize"]
    lines = [f"tests/devices/test_simulator.py:{first_line + index}" for index in range(len(reasons))]
    assert counts.waits == dict.fromkeys(map(counters.Wait, lines, reasons), 1)
