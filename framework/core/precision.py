"""The names of the floating-point formats, which the config needs without torch."""

from typing import Literal

Precision = Literal["fp32", "bf16", "fp16"]
