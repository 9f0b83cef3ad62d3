"""vLLM's own command line, with the kernels of `plain_kernels.py`. It runs in the environment that has vLLM.

The server's other processes import this file too, which gives them the kernels.
"""

# vLLM is only in the environment that this runs in.
# mypy: disable-error-code="import-not-found"

import importlib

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


_do_without_triton()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
