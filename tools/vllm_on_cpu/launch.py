"""vLLM's own command line, with the kernels of `plain_kernels.py`. It runs in the environment that has vLLM.

With `-m MODULE` as its first arguments, it runs that module in its place, which can then use vLLM as a library. The
server's other processes import this file too, which gives them the kernels.
"""

# vLLM is only in the environment that this runs in.
# mypy: disable-error-code="import-not-found"

import importlib
import runpy
import sys
from typing import Any

import torch

# This runs as a script, so its neighbours are not in a package.
for name, kernel in importlib.import_module("plain_kernels").KERNELS.items():
    setattr(torch.ops._C, name, kernel)


def _do_without_triton() -> None:
    """On x86, vLLM insists on triton-cpu. Choose its runner for other processors, which needs none."""
    import vllm.triton_utils
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config

    def check_as_if_with_triton(config: object) -> None:
        vllm.triton_utils.HAS_TRITON = True
        check(config)
        vllm.triton_utils.HAS_TRITON = False

    CpuPlatform.check_and_update_config = staticmethod(check_as_if_with_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)


def _do_as_on_a_card() -> None:
    """Let a weight transfer end without an accelerator to wait for, and let deep sleep lose the weights."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    def sleep(worker: Any, level: int = 1) -> None:
        for parameter in worker.get_model().parameters() if level == 2 else ():
            parameter.data.fill_(torch.nan)

    torch.accelerator.synchronize = lambda *device: None
    CPUWorker.sleep = sleep
    CPUWorker.wake_up = lambda worker, tags=None: None


_do_without_triton()
_do_as_on_a_card()

if __name__ == "__main__":
    if sys.argv[1:2] == ["-m"]:
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        from vllm.entrypoints.cli.main import main

        main()
