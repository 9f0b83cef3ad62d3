"""Installs the simulated card in this process, at the moment when it imports torch."""

import os
import warnings
from types import ModuleType

from tests.simulator import native
from tests.simulator.cards import MEMORY_VARIABLE, current_card
from tests.simulator.import_hooks import after_import, before_import


def install_with_torch() -> None:
    """Arrange for the installation. A process that never imports torch, such as `--help`, pays nothing for it."""
    before_import("torch", _before_torch)
    after_import("torch", _after_torch)


def _before_torch() -> None:
    if current_card().kind == "cuda":
        native.library().create_cuda()


def _after_torch(torch: ModuleType) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _install(torch)


def _install(torch: ModuleType) -> None:
    card = current_card()
    core = native.library()
    if card.kind == "npu":
        torch.utils.rename_privateuse1_backend("npu")
        core.create_npu()
    core.register_runtime()
    core.set_capacity(int(os.environ.get(MEMORY_VARIABLE, card.memory)))

    from tests.simulator import (
        ascend,
        collectives,
        counters,
        device_api,
        efficient_attention,
        graphs,
        kernels,
        operations,
        stand_ins,
    )

    counters.install()
    device_api.install(card)
    operations.install(card)
    kernels.install(card)
    efficient_attention.install(card)
    if card.kind == "npu":
        ascend.install()
    else:
        graphs.install()
    stand_ins.install(card)
    collectives.install(card)
