"""Compiles our kernels for a simulated card. Only a process that has the card can import this.

Each case returns the kernels that it built, and raises if one could not be built or was not the one that ran. What
the kernels return means nothing here, so the start-up checks run without their comparisons.
"""

from unittest import mock

import numpy as np
import torch

import framework
from framework.core.console import recorded_warnings
from framework.core.runtime.device import DTYPES
from framework.engine import compiling as compiled_layers
from framework.models.forward.compile import enable_compilation
from framework.models.patches.attention import attending_to, enable_tree_attention
from framework.ops import TokenTree, attention, attention_flex, head_cuda, head_kernels, tree_attention
from framework.ops.attention_flex_tiles import Tiles
from framework.optim.adamw8bit import AdamW8bit
from tests.simulator import counters
from tests.simulator.cards import current_card
from tests.simulator.compiler import compiling
from tests.support import tiny
from tests.support.real_layers import Layer, distinct_layers

CUDA = torch.device("cuda", 0)
HALF = current_card().half_precision
# These are the sizes of Qwen3-0.6B.
QWEN3 = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def flex_launches(counts):
    return sum(count for name, count in counts.launches.items() if name.startswith("triton_tem_"))


def flex_kernels(built):
    return [kernel for kernel in built if kernel.name.startswith("triton_tem_")]


def flex(name, precision):
    """One kernel for each pass serves every length, with or without gradients."""
    layer = distinct_layers()[name]
    dtype = DTYPES[precision]
    # The start-up check has a soft cap of its own, for which it would build the same kernels with another constant.
    left_out = "require_close" if layer.softcap is None else "check_kernel"
    with compiling() as built, mock.patch.object(attention, left_out):
        assert attention.choose_attention(CUDA, dtype, layer.features()).name == "flex"
        tree_attention(*layer.call(1, CUDA, dtype))  # Inductor itself reads a constant back while it compiles.
        for tokens in (1, 2, 20, 127, 128, 129, 256):
            arguments = layer.call(tokens, CUDA, dtype)
            with counters.counting() as counts:
                output = tree_attention(*arguments)
                output.backward(torch.zeros_like(output))
                with torch.no_grad():
                    tree_attention(*arguments)
            assert flex_launches(counts) == 3, counts.launches
            assert not counts.waits, counts.waits
    assert len(flex_kernels(built)) == 2, built
    return built


def failing_backward():
    """Only the backward kernel is too large. That shows in the forward pass, and the layer goes on without flex."""
    layer = Layer(2, 2, 512, softcap=50.0)
    too_large = Tiles(rows=0, forward=(16, 16, 1), backward=(16, 32, 3))
    assert attention.choose_attention(CUDA, DTYPES[HALF], layer.features()).name == "flex"
    with (
        compiling() as built,
        recorded_warnings() as warnings,
        mock.patch.object(attention_flex, "fitting_tiles", return_value=[too_large]),
    ):
        query, *rest = layer.call(20, CUDA, DTYPES[HALF])
        tree_attention(query, *rest).sum().backward()
    forward, backward = flex_kernels(built)
    assert forward.shared_memory <= current_card().shared_memory_per_block < backward.shared_memory
    assert query.grad.isfinite().all()
    assert query.grad.any()
    (warning,) = warnings
    assert warning.startswith("flex attention could not be compiled (none of its tiles fit")
    return [forward]


def head():
    """Triton builds other code for sizes that are multiples of 16, as Qwen3's vocabulary is and GPT-2's is not."""
    kernels = {"softmax_kernel": head_kernels.softmax_kernel.real, "gradient_kernel": head_kernels.gradient_kernel.real}
    variants = [(HALF, 151936, False, None), (HALF, 256000, False, 30.0), (HALF, 51200, True, None)]
    variants += [(HALF, 50257, False, None), ("fp32", 50257, True, 30.0)]
    with compiling() as built, mock.patch.multiple(head_kernels, **kernels):
        for precision, vocabulary, has_bias, softcap in variants:
            for tokens in (1, 3):
                hidden = torch.zeros(tokens, 8, dtype=DTYPES[precision], device=CUDA)
                weight = hidden.new_zeros(vocabulary, 8)
                bias = torch.zeros(vocabulary, device=CUDA) if has_bias else None
                labels = torch.zeros(tokens, dtype=torch.int64, device=CUDA)
                with counters.counting() as counts:
                    layer = head_cuda.TritonHead(hidden, weight, bias, labels, 1.0, softcap)
                    logprobs, softmax = layer.forward()
                    layer.add_gradients(softmax, torch.ones_like(logprobs), None, None, None)
                assert [counts.launches[name] for name in kernels] == [1, 1]
    return built


def adamw8bit():
    """A matrix has its moments in 8 bits, and a vector in fp32. The second step has another rate."""
    parameters = [torch.zeros(shape, device=CUDA, requires_grad=True) for shape in ((1024, 1024), (1024,))]
    optimizer = AdamW8bit(parameters, weight_decay=0.1)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with compiling() as built:
        optimizer.step()
        built_at_first = list(built)
        optimizer.param_groups[0]["lr"] /= 2
        optimizer.step()
    assert built == built_at_first
    return built


def decoder_layer(weights):
    """A run compiles its layer as it would on the card, and takes a step with it."""
    model = {"name_or_path": tiny.save(f"{weights}/model", "qwen3", **QWEN3, num_hidden_layers=1)}
    if weights == "lora":
        model["lora"] = {"r": 16}
    train = {
        "work_dir": f"{weights}/run",
        "compile": True,
        "dataloader": {"max_tokens": 32},
        "export": {"enabled": False},
    }
    rows = [{"prompt": "Why?", "completion": "Because."}]
    with compiling() as built, mock.patch.object(compiled_layers, "require_close"):
        trainer = framework.build_trainer(
            "sft-trainer", {"cfg_file": {"model": model, "train": train}, "train_dataset": rows}
        )
        trainer.engine.load()
        with counters.counting() as counts:
            trainer.train()
    assert trainer.runtime.precision == HALF
    assert {kernel.name for kernel in built} <= counts.launches.keys()
    return built


def flex_in_compiled_layers():
    """Flex attention stays fused inside compiled layers, with the kernels that their uncompiled passes use."""
    model = tiny.model("gemma2", head_dim=16, layer_types=["sliding_attention"] * 2).to(CUDA)
    enable_tree_attention(model)
    with compiling(binaries=False) as built, mock.patch.object(attention, "check_kernel"):
        forwards = enable_compilation(model)
        for tokens, is_compiled in ((30, False), (200, True), (20, True)):
            for forward in forwards:
                forward.is_on = is_compiled
            tree = TokenTree([np.arange(tokens, dtype=np.int32)], CUDA)
            ids = torch.arange(tokens, device=CUDA)[None]
            with counters.counting() as counts:
                with attending_to(tree), torch.autocast("cuda", DTYPES[HALF]):
                    hidden = model.model(ids, position_ids=ids, use_cache=False).last_hidden_state
                hidden.sum().backward()
            assert flex_launches(counts) == 2 * len(forwards), counts.launches
            assert [forward.failure for forward in forwards] == [None, None]
    assert len(flex_kernels(built)) == 2, built
    return built
