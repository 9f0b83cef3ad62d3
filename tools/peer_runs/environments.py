"""Builds a virtual environment for each peer that cannot share Espalier's."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

# The newest releases that both peers take. They need different ones of datasets and TRL.
_LIBRARIES = "transformers==5.6.0", "peft==0.18.1", "accelerate==1.11.0"
# Each peer, and those of its requirements that the jobs import. TRL runs in Espalier's own environment.
_PACKAGES = {
    "ms-swift": (
        "ms-swift==4.6.0",
        "datasets==4.8.4 trl==0.28.0 aiohttp binpacking dacite json-repair matplotlib msgspec "
        "qwen-vl-utils==0.0.14 sentencepiece tiktoken zstandard",
    ),
    "LLaMA-Factory": (
        "llamafactory==0.9.5",
        "datasets==4.0.0 trl==0.24.0 av matplotlib omegaconf sentencepiece tiktoken",
    ),
}
# The older libraries would import these optional ones, whose present releases they do not know.
_NOT_BORROWED = "bitsandbytes", "deepspeed", "kernels", "liger_kernel", "megatron", "torchao"


def python_of(folder: Path, peer: str) -> Path:
    """Return the interpreter that runs `peer`."""
    return folder / peer / "bin/python" if peer in _PACKAGES else Path(sys.executable)


def build(folder: Path) -> None:
    """Make the environments in `folder`. They borrow torch, and all else that they lack, from the present one."""
    for peer, (package, requirements) in _PACKAGES.items():
        venv.create(folder / peer, symlinks=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / peer)}))
        hiding = f"import sys; sys.modules.update(dict.fromkeys({_NOT_BORROWED}))"
        (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{hiding}\n")
        install = [str(python_of(folder, peer)), "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *_LIBRARIES, *requirements.split()], check=True)
        subprocess.run([*install, "--no-deps", package], check=True)
