"""The attention layers of published models, for each family of which the tests have a tiny one."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from framework.ops import AttentionOptions, TokenTree
from framework.ops.attention import AttentionFeatures


@dataclass(frozen=True)
class Layer:
    """What one kind of layer asks of attention. The values are as wide as the keys unless `value_width` is set."""

    heads: int
    key_heads: int
    width: int
    value_width: int | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    causal: bool = True
    dropout: float = 0.0

    def features(self) -> AttentionFeatures:
        return AttentionFeatures(
            width=self.width,
            value_width=self.value_width or self.width,
            causal=self.causal,
            window=self.window is not None,
            softcap=self.softcap is not None,
            sinks=self.sinks,
            dropout=self.dropout > 0,
            heads=self.heads,
            key_heads=self.key_heads,
        )

    def call(self, tokens, device, dtype):
        """Return the arguments of `tree_attention` for two sequences with this many tokens and a common prefix."""
        ids = np.arange(tokens, dtype=np.int32)
        first = ids[: tokens // 2 + 1]
        tree = TokenTree([first, np.r_[ids[: tokens // 4 + 1], ids[len(first) :]]], device, self.causal)
        shapes = [(self.heads, self.width), (self.key_heads, self.width)]
        shapes.append((self.key_heads, self.value_width or self.width))
        generator = torch.Generator().manual_seed(tokens)
        tensors = [torch.randn(len(tree), *shape, generator=generator).to(device, dtype) for shape in shapes]
        sinks = torch.nn.Parameter(torch.linspace(-1, 3, self.heads).to(device)) if self.sinks else None
        options = AttentionOptions(self.width**-0.5, self.window, self.softcap, sinks, self.dropout)
        return *(tensor.requires_grad_() for tensor in tensors), tree, options


def _alternating(layer):
    return [layer, replace(layer, window=None)]


_LLAMA = Layer(32, 8, 128)
_QWEN3_5 = Layer(16, 4, 256)
_QWEN3_NEXT = Layer(16, 2, 256)
_GEMMA3 = _alternating(Layer(8, 4, 256, window=1024))
_BERT = Layer(12, 12, 64, causal=False, dropout=0.1)

LAYERS = {
    "llama": [_LLAMA, Layer(9, 3, 64)],  # SmolLM's groups are no power of two.
    "qwen3": [Layer(16, 8, 128)],
    "gpt2": [Layer(12, 12, 64, dropout=0.1), Layer(12, 12, 64)],
    "mistral": [replace(_LLAMA, window=4096)],
    "gemma": [Layer(16, 16, 256), Layer(8, 1, 256)],
    "gemma2": [
        *_alternating(Layer(8, 4, 256, window=4096, softcap=50.0)),
        *_alternating(Layer(32, 16, 128, window=4096, softcap=50.0)),
    ],
    "gemma3_text": [*_GEMMA3, *_alternating(Layer(3, 1, 256, window=257, causal=False))],
    "cohere": [Layer(64, 64, 128)],
    "granite": [_LLAMA],
    "phi": [Layer(32, 32, 64), Layer(32, 32, 80)],
    "mixtral": [_LLAMA],
    "gpt_oss": _alternating(Layer(64, 8, 64, window=128, sinks=True)),
    "lfm2": [Layer(32, 8, 64)],
    "qwen3_5_text": [_QWEN3_5],
    "deepseek_v3": [Layer(128, 128, 192, value_width=128)],
    "qwen3_next": [_QWEN3_NEXT],
    "granitemoehybrid": [_LLAMA],
    "nemotron_h": [_LLAMA],
    "gemma3": _GEMMA3,
    "qwen3_5": [_QWEN3_5],
    "qwen3_5_moe": [_QWEN3_NEXT],
    "qwen3_vl": [_LLAMA],
    "mistral3": [_LLAMA],
    "gemma4": [Layer(8, 4, 256, window=512), Layer(8, 4, 512)],
    "bert": [_BERT, replace(_BERT, dropout=0.0)],
    "roberta": [_BERT],
    "xlm-roberta": [_BERT],
    "distilbert": [_BERT],
    "modernbert": _alternating(Layer(12, 12, 64, window=65, causal=False)),
}
# These have attention code of their own.
WITHOUT_TREE = {"bloom", "mpnet"}


def distinct_layers() -> dict[str, Layer]:
    """Return each layer once, under the first family that has it."""
    names = {}
    for family, layers in LAYERS.items():
        for number, layer in enumerate(layers):
            names.setdefault(layer, f"{family}-{number}")
    return {name: layer for layer, name in names.items()}
