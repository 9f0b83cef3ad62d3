"""Makes what is drawn at random the same in every tool. The peers' environments run this file too."""

import zlib
from collections import Counter

import torch
from tokenizers import Tokenizer

# They earn different rewards for their form, their answer and their length.
REPLIES = [
    "<think>the plan</think> <answer>\\boxed{2}</answer>",
    "\\boxed{2}",
    "<think>no</think> \\boxed{3}",
    "the rest is north",
    "<think>yes</think><answer>\\boxed{5}</answer>",
]


def draw_by_shape(tensor, *arguments, **options):
    """Takes the place of `torch.nn.init.kaiming_uniform_`, so that new adapters have the same first weights."""
    generator = torch.Generator().manual_seed(tensor.numel())
    with torch.no_grad():
        return tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator))


class Replies:
    """Takes the place of one step's sampling. A reply depends on its prompt's tokens, and on how often that came."""

    def __init__(self):
        self.tokenizer = Tokenizer.from_file("chat/tokenizer.json")
        self.counts = Counter()

    def __call__(self, prompt, limit):
        key = zlib.crc32(str(list(map(int, prompt))).encode())
        self.counts[key] += 1
        text = REPLIES[(key + self.counts[key]) % len(REPLIES)]
        return self.tokenizer.encode(f"{text}<|im_end|>").ids[:limit]
