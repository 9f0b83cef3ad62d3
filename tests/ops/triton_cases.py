"""Cases that compare the Triton head with the reference. `test_triton.py` runs them in the interpreter or on a GPU."""

import itertools
import json
import sys
import traceback
from functools import partial
from unittest import mock

import torch

from framework.ops import fused_linear_kto, head, head_cuda, kto, label_logprobs, reference_label_logprobs
from framework.ops.head_tiled import TiledHead, VocabularyPart
from framework.ops.kernel_choice import KernelChoice, require_close


def patch_head(module, head_class):
    return mock.patch.object(module, "choose_head", return_value=KernelChoice("", "", head_class))


def random_inputs(device, dtype, tokens, width, vocabulary):
    torch.manual_seed(0)
    hidden = (torch.randn(tokens, width, device=device) * 2 / width**0.5).to(dtype).requires_grad_()
    weight, bias = (
        torch.randn(vocabulary, *rest, device=device).to(dtype).float().requires_grad_() for rest in ([width], [])
    )
    labels = torch.linspace(vocabulary - 1, 0, tokens, device=device).long()
    return hidden, weight, labels, bias


def against_the_reference(shape, dtype, with_bias, scale, softcap, mode, device):
    hidden, weight, labels, bias = random_inputs(device, dtype, *shape)
    weight.requires_grad_(mode != "frozen")
    if not with_bias:
        bias = None
    inputs = [tensor for tensor in (hidden, weight, bias) if tensor is not None and tensor.requires_grad]
    options = bias, scale, softcap
    upstream = torch.rand(len(hidden), device=device) + 0.1
    kept = {"recomputed": 0, "at once": 3 * dtype.itemsize * len(weight)}.get(mode, 2**30)
    with (
        mock.patch.multiple(head, KEPT_BYTES=kept, ACCELERATOR_KEPT_BYTES=kept),
        mock.patch.multiple(head_cuda, BLOCK=256, RUN_BYTES=5 * dtype.itemsize * len(weight)),
        patch_head(head, head_cuda.TritonHead),
    ):
        actual = label_logprobs(hidden, weight, labels, *options, direction=upstream if mode == "at once" else None)
        results = actual, *torch.autograd.grad(actual, inputs, -0.5 * upstream)
    expected = reference_label_logprobs(hidden.float(), weight, labels, *options)
    require_close(results, (expected, *torch.autograd.grad(expected, inputs, -0.5 * upstream)), dtype)


def split_vocabulary(device):
    """Compute two shards of the vocabulary separately, and combine them as the ranks would."""
    hidden, weight, labels, bias = (tensor.detach() for tensor in random_inputs(device, torch.float32, 9, 8, 301))
    unsplit = TiledHead(hidden, weight, bias, labels, 0.7, 3.0)
    logps, softmax = unsplit.forward()
    expected, actual = ([torch.zeros_like(tensor) for tensor in (hidden, weight, bias)] for _ in range(2))
    upstream = torch.rand_like(logps)
    unsplit.add_gradients(softmax, upstream, *expected)
    shard_label_logits, sums = [], []
    for rows in (slice(0, 151), slice(151, 301)):
        part = head_cuda.TritonHead(
            hidden, weight[rows], bias[rows], labels, 0.7, 3.0, VocabularyPart(rows.start, 151, None)
        )
        label_logits, local = part.local_softmax(0)
        assert label_logits.isnan()[:, 0].equal((labels < rows.start) | (labels >= rows.stop))
        shard_label_logits.append(label_logits.nan_to_num())
        sums.append(local.max_logit + local.sum_exp.log())
        part.add_local_gradients(softmax, upstream, (actual[0], actual[1][rows], actual[2][rows]))
    require_close(
        [(sum(shard_label_logits) - torch.logaddexp(*sums))[:, 0], *actual], [logps, *expected], torch.float32
    )


def large_logits(device):
    hidden, weight, labels, _ = random_inputs(device, torch.float32, 5, 8, 70)
    for softcap in (None, 30.0):
        actual = head_cuda.TritonHead(hidden.detach(), weight.detach(), None, labels, 1e4, softcap).forward()[0]
        require_close([actual], [reference_label_logprobs(hidden, weight, labels, None, 1e4, softcap)], torch.float32)


def fused_kto(device):
    hidden, weight, labels, bias = random_inputs(device, torch.float32, 21, 8, 77)
    target, classes = labels.masked_fill(labels % 3 == 0, -100).view(3, 7), torch.tensor([True, False, True])
    results = []
    for head_class in (head_cuda.TritonHead, TiledHead):
        with patch_head(kto, head_class):
            rows = hidden.view(3, 7, 8)
            loss, _ = fused_linear_kto(rows, weight, target, classes, bias, rows.detach() * 0.9, weight.detach())
        results.append((loss, *torch.autograd.grad(loss, (hidden, weight, bias))))
    require_close(*results, torch.float32)


def start_up_check(dtype, device):
    head.check_head(head_cuda.TritonHead, torch.device(device), dtype)


def cases(dtypes):
    found = {"split vocabulary": split_vocabulary, "large logits": large_logits, "fused kto": fused_kto}
    found |= {f"start-up check {dtype}": partial(start_up_check, dtype) for dtype in dtypes}
    shapes = itertools.cycle([(1, 7, 3), (13, 33, 257), (7, 16, 1031)])
    options = [(False, 1.0, None), (True, 0.3, None), (False, 1.0, 2.0), (True, 1.7, 5.0)]
    for dtype, option, mode in itertools.product(dtypes, options, ["kept", "recomputed", "at once", "frozen"]):
        shape = next(shapes)
        found[f"{shape} {dtype} {option} {mode}"] = partial(against_the_reference, shape, dtype, *option, mode)
    return found


# The interpreter has no bf16.
INTERPRETED = cases([torch.float32, torch.float16])

if __name__ == "__main__":
    failures = {}
    for name, case in INTERPRETED.items():
        try:
            case("cpu")
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
    with open(sys.argv[1], "w") as file:
        json.dump(failures, file)
