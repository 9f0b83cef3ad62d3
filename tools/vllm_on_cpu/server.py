"""Builds an environment with vLLM, and starts its server on loopback."""

import os
import socket
import subprocess
import time
import tomllib
import venv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import psutil
import requests

VLLM = "vllm==0.36.0"
TORCH = "torch==2.13.0"
LAUNCH = Path(__file__).with_name("launch.py")
_START_SECONDS = 600
_FOR_CUDA = (
    "torch",
    "pynv",
    "flashinfer",
    "tilelang",
    "nvidia",
    "nvtx",
    "fastsafetensors",
    "instanttensor",
    "quack",
    "tokenspeed",
    "humming",
)
"""How the names begin of the requirements that are left out."""
_FOR_TESTS = "bitsandbytes", "pytest", "sentence-transformers"
VARIABLES = {
    # Nothing leaves the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # The routes that take weights and adapters.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # One process on one core.
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
_FLAGS = (
    "--host=127.0.0.1",
    "--enforce-eager",
    "--kv-cache-memory-bytes=200000000",
    "--max-num-seqs=32",
    '--kernel-config={"enable_jit_warmup": false}',
    '--compilation-config={"custom_ops": ["none"]}',
)
"""They choose kernels and sizes. All that bears on a reply keeps vLLM's default."""


def build(environment: Path, torch_index: str | None) -> None:
    """Make a virtual environment with vLLM, its requirements less those for CUDA, and those of Espalier."""
    venv.create(environment, symlinks=True, with_pip=True)

    def pip(*arguments: str) -> None:
        subprocess.run([environment / "bin/python", "-m", "pip", *arguments], check=True)

    pip("install", TORCH, *(["--index-url", torch_index] if torch_index else []))
    pip("install", "--no-deps", VLLM)
    (installed,) = metadata.distributions(name="vllm", path=list(map(str, environment.glob("lib/*/site-packages"))))
    needed = [line for line in installed.requires or () if not line.lower().startswith(_FOR_CUDA)]
    needed = [line for line in needed if "extra ==" not in line]
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pip("install", "--no-warn-conflicts", TORCH, *needed, *project["dependencies"], *_FOR_TESTS)
    pip("uninstall", "--yes", "triton")  # With it, vLLM would choose kernels that need a GPU.


@contextmanager
def serving(environment: Path, model: str, flags: Sequence[str] = (), port: int = 0) -> Iterator[str]:
    """Run `vllm serve` on `model`, and yield its URL once it answers. A `port` of 0 is any free one."""
    with socket.socket() as probe:  # Another program on that port would be taken for this server.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        port = probe.getsockname()[1]
    command = [str(environment / "bin/python"), str(LAUNCH), "serve", model, f"--port={port}", *_FLAGS, *flags]
    process = subprocess.Popen(command, env=os.environ | VARIABLES)
    url = f"http://127.0.0.1:{port}"
    try:
        _wait_until_healthy(url, process)
        yield url
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.wait()


def _wait_until_healthy(url: str, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if requests.get(f"{url}/health", timeout=5).ok:
                return
        time.sleep(0.5)
    raise RuntimeError("vLLM has not started. Its output above says why.")
