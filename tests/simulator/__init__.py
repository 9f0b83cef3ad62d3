"""A simulated accelerator for a machine that has none: `python -m tests.simulator CARD -m framework ...`.

It registers a real `cuda` or `npu` device with torch. Tensors on it hold real values, which the CPU's kernels compute,
so device branches, autocast and the backward thread all run. As on a card, mixing devices raises, fresh memory holds
no zeros, and memory runs out. Nothing runs asynchronously, so it shows no race and no speed.

| File | Job |
|---|---|
| `cards.py` | The cards, and the settings that a process inherits. |
| `startup/`, `installer.py`, `import_hooks.py` | Installing the device in each process, as that imports torch. |
| `core/`, `native.py` | The C++ core, and building and loading it. |
| `operations.py` | Giving the device torch's operations. |
| `device_api.py` | `torch.cuda` and `torch.npu`. |
| `graphs.py` | CUDA graphs. |
| `kernels.py`, `ascend.py` | Emulations of the kernels that only a device has. |
| `stand_ins.py` | What runs in place of Triton, flex attention and Inductor. |
| `collectives.py` | NCCL and HCCL, over gloo. |
| `worker.py`, `launching.py` | Starting a process that has a card, for tests to call. |
| `counters.py` | Counting launches and host waits, and limiting memory. |
"""

import importlib
from pathlib import Path


def __getattr__(name):
    """Serve `from tests.simulator import cards`, for which Python itself would import `tests`, and so its mock hubs."""
    if not Path(__file__).with_name(f"{name}.py").exists():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
