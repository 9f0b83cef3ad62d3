"""Names the cases of `kernel_cases.py` that each card compiles, and runs them in the process that has the card."""

import os
import time

from framework.core.console import recorded_warnings
from framework.ops.attention import choose_attention

# Each is a function and its arguments. `test_kernels_fit_coverage.py` says which layers the flex cases stand for.
CASES = {
    "h100": [
        "flex:gpt_oss-0:bf16",
        "flex:gemma2-2:bf16",
        "flex:deepseek_v3-0:bf16",
        "flex:gemma2-0:bf16",
        "flex:gemma4-1:bf16",
        "flex_in_compiled_layers",
        "head",
        "adamw8bit",
        "decoder_layer:full",
        "decoder_layer:lora",
    ],
    "4090": [
        "flex:gpt_oss-0:bf16",
        "flex:gemma2-2:bf16",
        "flex:gemma2-0:bf16",
        "flex:gemma2-0:fp32",
        "failing_backward",
        "head",
        "adamw8bit",
        "decoder_layer:lora",
    ],
    "t4": [
        "flex:gemma2-2:fp16",
        "flex:gemma2-0:fp16",
        "flex:gemma2-2:fp32",
        "head",
        "adamw8bit",
        "decoder_layer:full",
        "decoder_layer:lora",
    ],
}


def check_case(worker, name, caches):
    """Fail unless the case builds its kernels, none of them is too large for the card, and nothing falls back."""
    built, warnings, seconds = worker.call(_run, name, caches)
    print(f"{name} took {seconds:.0f} s of CPU time, and built {built}")
    assert built
    assert not warnings or name == "failing_backward"
    for kernel, shared_memory in built:
        assert (shared_memory or 0) <= worker.card.shared_memory_per_block, kernel


def _run(name, caches):
    from tests.devices import kernel_cases

    # These start empty, so that every kernel is really compiled.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(caches / "triton")
    choose_attention.cache_clear()
    function, *arguments = name.split(":")
    started = time.process_time()
    with recorded_warnings() as warnings:
        built = getattr(kernel_cases, function)(*arguments)
    return [tuple(kernel) for kernel in built], warnings, time.process_time() - started
