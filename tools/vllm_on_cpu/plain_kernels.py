"""The native CPU kernels that vLLM's wheel for CUDA lacks, in plain torch. They serve tiny models, and slowly.

Each has the name and the positional arguments of the operation in `torch.ops._C` that it stands for. A *slot* is a
request's row in the runner's tables, and `starts` has the place of each request's first token in the batch.
"""

# vLLM is only in the environment that this runs in.
# mypy: disable-error-code="import-not-found"

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

KERNELS: dict[str, Callable[..., object]] = {}


def _kernel(function: Callable[..., object]) -> Callable[..., object]:
    KERNELS[function.__name__] = function
    return function


def _spans(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Yield each request's row in the batch, its slot, and where its tokens start and end."""
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, int(starts[row]), int(starts[row + 1])


@_kernel
def init_cpu_memory_env(*_: object) -> None:
    """Leave the process's memory policy as it is."""


@_kernel
def get_scheduler_metadata(*_: object) -> None:
    """The attention below needs no schedule."""


@_kernel
def gather_block_table_cpu(table: Tensor, out: Tensor, slots: Tensor, counts: Tensor, *_: object) -> None:
    """Copy each request's list of cache blocks to its row in the batch."""
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


@_kernel
def compute_slot_mapping_cpu(
    table: Tensor, mapping: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, size: int, is_on: bool, pad: int
) -> None:
    """Find each token's place in the cache, whose blocks hold `size` tokens."""
    mapping.fill_(pad)
    for _, slot, start, end in _spans(slots, starts) if is_on else ():
        own = positions[start:end]
        mapping[start:end] = table[slot][own // size] * size + own % size


@_kernel
def prepare_prefill_inputs_cpu(
    ids: Tensor, following: Tensor, slots: Tensor, starts: Tensor, tokens: Tensor, prompt_lengths: Tensor, done: Tensor
) -> None:
    """Put the next piece of each unread prompt into the batch."""
    for _, slot, start, end in _spans(slots, starts):
        if done[slot] < prompt_lengths[slot]:
            ids[start:end] = tokens[slot, done[slot] : done[slot] + end - start]


@_kernel
def prepare_pos_seq_lens_cpu(slots: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor) -> None:
    """Write each token's position, and each request's length after this pass."""
    lengths.zero_()
    for row, slot, start, end in _spans(slots, starts):
        positions[start:end] = done[slot] + torch.arange(end - start)
        lengths[row] = done[slot] + end - start


@_kernel
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, slots: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prompt_lengths: Tensor, *_: object
) -> Tensor:
    """Put the latest drawn tokens into the batch, and return the places whose logits are needed."""
    for row, slot, _start, end in _spans(slots, starts):
        if lengths[row] > prompt_lengths[slot]:
            ids[end - 1] = int(last[slot])
    return starts[1 : len(slots) + 1].long() - 1


@_kernel
def post_update_cpu(
    slots: Tensor,
    done: Tensor,
    last: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    counts: Tensor,
    rejected: Tensor,
    starts: Tensor,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    """Add each drawn token to its request."""
    for row, slot, start, end in _spans(slots, starts):
        if counts[row]:
            token = int(sampled[row, 0])
            last[slot] = token
            tokens[slot, totals[slot]] = token
            totals[slot] += 1
            if token_counts is not None:
                token_counts[slot, token] += 1
        done[slot] += end - start - rejected[row]


@_kernel
def gumbel_sample_cpu(
    logits: Tensor, slots: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, divides: bool, *_: object
) -> Tensor:
    """Draw a token from each row of `logits`. Unless it `divides`, they have had their temperature."""
    drawn = []
    for row, slot, position in zip(logits.float(), slots.tolist(), positions.tolist(), strict=False):
        if temperature := float(temperatures[slot]):
            noise = np.random.default_rng([int(seeds[slot]) % 2**64, position]).gumbel(size=len(row))
            drawn.append((row / (temperature if divides else 1) + torch.from_numpy(noise)).argmax())
        else:
            drawn.append(row.argmax())
    return torch.stack(drawn)


@_kernel
def cpu_topk_topp_exact(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """Mask the unlikely tokens, with vLLM's own code for other devices."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, top_k, top_p))


@_kernel
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, mapping: Tensor, *_: object
) -> None:
    """Store the batch's keys and values in the caches, which are (blocks, heads, tokens, width)."""
    used = (mapping[: len(key)] >= 0).nonzero()[:, 0]
    block = mapping[used] // keys.shape[2]
    offset = mapping[used] % keys.shape[2]
    keys[block, :, offset] = key[used]
    values[block, :, offset] = value[used]


@_kernel
def cpu_attention_with_kv_cache(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    is_causal: bool,
    alibi: Tensor | None,
    window: int,
    table: Tensor,
    softcap: float,
    *_: object,
) -> None:
    """Attend to the cache, one request at a time."""
    if not is_causal or alibi is not None or softcap:
        raise NotImplementedError("only causal attention without ALiBi or a soft cap is written here")
    for row, _slot, start, end in _spans(torch.arange(len(starts) - 1), starts):
        length = int(lengths[row])
        blocks = table[row, : -(-length // keys.shape[2])].long()
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (keys, values))
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (window if window > 0 else length))
        own = query[start:end].transpose(0, 1)[None]
        attended = F.scaled_dot_product_attention(own, key, value, mask, scale=scale, enable_gqa=True)
        out[start:end] = attended[0].transpose(0, 1)


@_kernel
def prepack_moe_weight(weight: Tensor, out: Tensor, *_: object) -> None:
    """Keep the experts' matrices in their plain layout."""
    out.copy_(weight)


@_kernel
def cpu_fused_moe(
    out: Tensor,
    rows: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    experts: Tensor,
    skips_shares: bool,
    activation: str,
    *_: object,
) -> None:
    """Run each token through its experts, and sum the results by their `shares`."""
    if activation != "silu" or gate_up_bias is not None or down_bias is not None or skips_shares:
        raise NotImplementedError("only weighted experts with SiLU and without biases are written here")
    gate, up = torch.einsum("th,tkih->tki", rows, gate_up[experts]).chunk(2, -1)
    out.copy_((torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, down[experts]) * shares[..., None]).sum(1))
