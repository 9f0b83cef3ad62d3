"""Stands in for torch-npu: its module, its attention and grouped kernels, and its autocast."""

import importlib.machinery
import itertools
import sys
import types

import torch

from tests.simulator import counters
from tests.simulator.band_attention import BandAttention, draw_seed
from tests.simulator.host_views import dtype_name, on_device, on_host, require_on_device

# torch-npu's autocast follows CUDA's. These are the operations of its lists that our models call.
_IN_HALF_PRECISION = ("addmm", "baddbmm", "bmm", "conv1d", "linear", "matmul", "mm", "scaled_dot_product_attention")
_IN_FP32 = ("layer_norm",)
_NO_MASK = 0
_CAUSAL = 3
_BAND = 4

_fallbacks = torch.library.Library("_", "IMPL")
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    """Make `torch_npu` importable, and give the device an autocast."""
    module = types.ModuleType("torch_npu")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    module.npu = torch.npu
    module.npu_fusion_attention = npu_fusion_attention
    module.npu_grouped_matmul = npu_grouped_matmul
    sys.modules["torch_npu"] = module
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_IN_HALF_PRECISION, *_IN_FP32):
        _library.impl(name, _with_autocast(name), "AutocastPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("repeat_interleave.self_Tensor", _repeat_interleave, key)


def _repeat_interleave(tensor, repeats, dim=None, *, output_size=None):
    """torch-npu has a kernel for this, and none for the operation that torch builds it from."""
    if output_size is None:
        counters.add_wait("repeat_interleave")
    with counters.one_launch("repeat_interleave", dtype_name(tensor)):
        return torch.ops.aten.repeat_interleave.self_Tensor.decompose(tensor, repeats, dim, output_size=output_size)


def _with_autocast(name):
    operation = getattr(torch.ops.aten, name).default
    autocast_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def call(*arguments, **options):
        dtype = torch.float32 if name in _IN_FP32 else torch.get_autocast_dtype("npu")
        with torch._C._ExcludeDispatchKeyGuard(autocast_key):
            return operation(*(_cast(argument, dtype) for argument in arguments), **options)

    return call


def _cast(argument, dtype):
    if isinstance(argument, torch.Tensor) and argument.is_floating_point() and not argument.is_cpu:
        return argument.to(dtype)
    return argument


class _FusionAttention(torch.autograd.Function):
    @staticmethod
    def forward(context, query, key, value, band):
        context.save_for_backward(query, key, value)
        context.band = band
        return band.forward(query, key, value)

    @staticmethod
    def backward(context, gradient):
        inputs = context.saved_tensors
        with counters.one_launch("npu_fusion_attention_grad", dtype_name(gradient)):
            return *context.band.backward(gradient, *inputs), None


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    *,
    atten_mask,
    scale,
    keep_prob,
    actual_seq_qlen,
    actual_seq_kvlen,
    sparse_mode,
    pre_tockens=None,
    next_tockens=None,
):
    """Emulate the variable-length layout of torch-npu's function, whose first result is the output."""
    require_on_device(query, key, value, atten_mask)
    if input_layout != "TND" or head_num != query.shape[1]:
        raise RuntimeError("npu_fusion_attention: only the layout TND is simulated, with the query's number of heads.")
    if (atten_mask is None) != (sparse_mode == _NO_MASK):
        raise RuntimeError(f"npu_fusion_attention: the mask does not go with sparse_mode {sparse_mode}.")
    left, right = {_NO_MASK: (None, None), _CAUSAL: (None, 0), _BAND: (pre_tockens, next_tockens)}[sparse_mode]
    with counters.one_launch("npu_fusion_attention", dtype_name(query)):
        band = BandAttention(
            query_ends=[0, *actual_seq_qlen],
            key_ends=[0, *actual_seq_kvlen],
            left=left,
            right=right,
            scale=scale,
            dropout=1 - keep_prob,
            seed=draw_seed(query.device) if keep_prob < 1 else 0,
        )
        return (_FusionAttention.apply(query, key, value, band),)


def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    """Emulate torch-npu's function for one tensor in each list. Like that, it has no gradient."""
    (left,) = x
    (right,) = weight
    require_on_device(left, right, group_list)
    ends = on_host(group_list).tolist()
    conditions = {
        "one output needs split_item 2 or 3": split_item in (2, 3),
        "group_list must hold cumulative sums in int64": group_list_type == 0 and group_list.dtype == torch.int64,
        "there are at most 1,024 groups, in order": len(ends) <= 1024 and ends == sorted(ends),
        "x and weight need one dtype": left.dtype == right.dtype,
        "x is transposed if and only if group_type is 2": (left.T if group_type == 2 else left).is_contiguous(),
        "the groups must end where their axis does": ends[-1] == left.shape[1 if group_type == 2 else 0],
    }
    for message, holds in conditions.items():
        if not holds:
            raise RuntimeError(f"npu_grouped_matmul: {message}.")
    counters.add_launch("npu_grouped_matmul", dtype_name(left))
    groups = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    host_left = on_host(left).float()
    host_right = on_host(right).float()
    if group_type == 2:
        result = torch.stack([host_left[:, group] @ host_right[group] for group in groups])
    else:
        result = torch.cat([host_left[group] @ matrix for group, matrix in zip(groups, host_right, strict=True)])
    return [on_device(result, left.dtype)]
