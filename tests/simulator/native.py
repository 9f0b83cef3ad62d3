"""Builds the simulator's C++ core on first use, and loads it. Nothing here imports torch, which must come later."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.machinery
import os
import shutil
import subprocess
from pathlib import Path

CACHE_VARIABLE = "ESPALIER_SIMULATOR_CACHE"
WaitCallback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)

_SOURCES = Path(__file__).with_name("core")
_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w"]
# These are the result and the arguments of each function for which ctypes' default of `int` is wrong.
_SIGNATURES = {
    "get_capacity": (ctypes.c_long, []),
    "get_live_bytes": (ctypes.c_long, []),
    "get_peak_bytes": (ctypes.c_long, []),
    "list_launches": (ctypes.c_char_p, []),
    "set_capacity": (None, [ctypes.c_long]),
    "set_default_generator": (None, [ctypes.c_void_p]),
    "set_wait_callback": (None, [WaitCallback]),
    "try_resize_storage": (ctypes.c_bool, [ctypes.c_void_p, ctypes.c_long]),
}


class BuildError(RuntimeError):
    """The core cannot be built on this machine."""


def cache_folder() -> Path:
    """Return the folder of the built libraries. It is not Espalier's cache, of which each test has its own."""
    if CACHE_VARIABLE in os.environ:
        return Path(os.environ[CACHE_VARIABLE]).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "espalier-simulator"


def build() -> Path:
    """Return the library for these sources and this torch. If several processes lack it, only one builds it."""
    torch_folder = _torch_folder()
    digest = hashlib.sha256(repr(_FLAGS).encode())
    for source in [torch_folder / "version.py", *sorted(_SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    path = cache_folder() / f"core-{digest.hexdigest()[:16]}.so"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(torch_folder, path)
    return path


@functools.cache
def library() -> ctypes.CDLL:
    """Return the loaded core."""
    # Loading torch's libraries first lets one build serve every environment that has this version of torch. It also
    # lets a CUDA build register its real device, which the core then replaces.
    folder = _torch_folder() / "lib"
    ctypes.CDLL(str(folder / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(folder / "libtorch.so"))
    core = ctypes.CDLL(str(build()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(core, name)
        function.restype = result
        function.argtypes = arguments
    return core


def _torch_folder() -> Path:
    spec = importlib.machinery.PathFinder.find_spec("torch")
    if spec is None:
        raise BuildError("the simulator needs torch, which is not installed.")
    return Path(spec.origin).parent


def _compile(torch_folder: Path, path: Path) -> None:
    if shutil.which("g++") is None:
        raise BuildError("the simulator is built with g++, which is not on the PATH. Install it.")
    unfinished = path.with_suffix(".partial")
    command = ["g++", *_FLAGS, f"-I{torch_folder / 'include'}", str(_SOURCES / "library.cpp")]
    command += [f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu", "-o", str(unfinished)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BuildError(f"g++ could not build the simulator:\n{result.stderr}")
    unfinished.replace(path)
