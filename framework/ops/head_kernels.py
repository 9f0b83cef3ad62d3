"""Triton kernels for the head's softmax and its gradient. Importing this module imports Triton.

Both kernels take:
    products: (tokens, vocab_size) `hidden @ weight.T`, before the bias, the scale and the soft cap.
    bias: (vocab_size,) It is read only with `HAS_BIAS`.
    labels: (tokens,) Token ids in the full vocabulary.
    vocab_size, vocab_offset: The size of this rank's shard of the vocabulary, and its first token id.
"""

import triton
import triton.language as tl


@triton.jit
def _logits(products, bias, columns, in_range, scale, softcap, HAS_BIAS: tl.constexpr, HAS_CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    logits = tl.load(products + columns, mask=in_range, other=0.0).to(tl.float32)
    if HAS_BIAS:
        logits += tl.load(bias + columns, mask=in_range, other=0.0).to(tl.float32)
    logits *= scale
    if HAS_CAP:  # This computes tanh from an exponential that cannot overflow.
        decay = tl.exp(-2.0 * tl.abs(logits) / softcap)
        logits = tl.where(logits < 0, -softcap, softcap) * (1.0 - decay) / (1.0 + decay)
    return logits


@triton.jit
def softmax_kernel(  # type: ignore[no-untyped-def]
    products, bias, labels, label_logits, max_logits, sum_exps, vocab_size, vocab_offset, scale, softcap,
    HAS_BIAS: tl.constexpr, HAS_CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute one token's softmax statistics per program, in a single pass over its products.

    It writes `label_logits` (NaN for a label outside the shard), `max_logits` and `sum_exps`, each (tokens, 1).
    """
    token = tl.program_id(0).to(tl.int64)
    products += token * vocab_size
    max_logit = tl.full((), -float("inf"), tl.float32)
    sum_exp = tl.zeros((), tl.float32)
    for start in range(0, vocab_size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        in_range = columns < vocab_size
        logits = _logits(products, bias, columns, in_range, scale, softcap, HAS_BIAS, HAS_CAP)
        logits = tl.where(in_range, logits, -float("inf"))
        new_max = tl.maximum(max_logit, tl.max(logits))
        sum_exp = sum_exp * tl.exp(max_logit - new_max) + tl.sum(tl.exp(logits - new_max))
        max_logit = new_max
    label = tl.load(labels + token) - vocab_offset
    in_shard = (label >= 0) & (label < vocab_size)
    logit = _logits(products, bias, label, in_shard, scale, softcap, HAS_BIAS, HAS_CAP)
    tl.store(label_logits + token, tl.where(in_shard, logit, float("nan")))
    tl.store(max_logits + token, max_logit)
    tl.store(sum_exps + token, sum_exp)


@triton.jit
def gradient_kernel(  # type: ignore[no-untyped-def]
    products, bias, labels, upstream, max_logits, sum_exps, vocab_size, vocab_offset, scale, softcap,
    HAS_BIAS: tl.constexpr, HAS_CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Overwrite one block of one token's products with their gradient, per program.

    Before the soft cap's derivative, the gradient is `scale * upstream * (one_hot(label) - softmax)`.
    """
    token = tl.program_id(0).to(tl.int64)
    products += token * vocab_size
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_range = columns < vocab_size
    logits = _logits(products, bias, columns, in_range, scale, softcap, HAS_BIAS, HAS_CAP)
    shifted = tl.where(in_range, logits - tl.load(max_logits + token), 0.0)
    probabilities = tl.exp(shifted) / tl.load(sum_exps + token)
    gradient = tl.where(columns == tl.load(labels + token) - vocab_offset, 1.0, 0.0) - probabilities
    gradient *= scale * tl.load(upstream + token)
    if HAS_CAP:
        gradient *= 1.0 - (logits / softcap) * (logits / softcap)
    tl.store(products + columns, gradient.to(products.dtype.element_ty), mask=in_range)
