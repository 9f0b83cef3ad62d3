"""The makers' peak rates for dense bf16 and fp16 matrix products, in TFLOPS."""

import re

# The first entry whose words are all in a device's name counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "RTX 4090": 165,
    "V100": 125,
    "T4": 65,
}


def peak_flops(device_name: str) -> float | None:
    """Return a device's peak FLOPS, or None for an unknown device or a MIG slice of one."""
    words = set(re.split(r"[\s-]+", device_name))
    rates = [1e12 * tflops for name, tflops in _PEAK_TFLOPS.items() if words.issuperset(name.split())]
    return rates[0] if rates and "MIG" not in words else None
