"""The token tree through linear attention, convolution and Mamba layers, against plain transformers."""

import sys
import types
from dataclasses import replace
from functools import partial, wraps

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from framework.core import TrainingError
from framework.core.runtime.device import Runtime
from framework.models import pack_language_model
from framework.models.forward.activation_checkpointing import enable_activation_checkpointing
from framework.models.patches import recurrent
from framework.trainers import description
from tests.models.test_scorer import CPU, batch, plain
from tests.support import families, oracle

SYSTEM = list(range(10, 80))
# Branches at several depths, nodes of one token, a sequence that is a prefix of another, and one that shares nothing.
SEQUENCES = [
    [*SYSTEM, 90, 91, 92, *range(100, 130)],
    [*SYSTEM, 90, 91, 92, 93, 94],
    [*SYSTEM, 90, 95, 96, 97],
    [*SYSTEM, 90, 91],
    [*SYSTEM[:1], 200, 201],
    list(range(150, 170)),
]
ALL = [*families.RECURRENT, *families.OTHER_RECURRENT]


def assert_exact(scorer, family, tolerance=1e-4):
    weights = torch.linspace(0.5, 1.5, sum(len(sequence) - 1 for sequence in SEQUENCES))
    actual, expected = scorer(batch(*SEQUENCES)).cpu(), plain(model := families.model(family), *SEQUENCES)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    gradients = {name: g.cpu() for name, g in oracle.gradients(actual @ weights, scorer.model).items()}
    oracle.assert_tensors_match(gradients, oracle.gradients(expected @ weights, model), tolerance)


@pytest.mark.slow_except("qwen3_5", "lfm2")
@pytest.mark.parametrize("family", ALL)
def test_the_check_shares_every_mixer_whose_scan_can_continue(family):
    scorer = pack_language_model(families.model(family), CPU, 200)
    assert (scorer.packing, scorer.recurrence) == ("tree", "unfolded" if family == "mamba" else "shared")
    assert_exact(scorer.train(), family)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "nemotron_h"])
def test_unfolding_is_exact_too(family):
    scorer = pack_language_model(families.model(family), CPU, 200)
    scorer.use_plan(replace(scorer.plan, recurrence="unfolded"))
    assert_exact(scorer, family)


def test_a_shared_mixer_computes_each_token_once():
    scorer, lengths = pack_language_model(families.model("qwen3_next"), CPU, 200), []
    mixer = scorer.model.model.layers[0].linear_attn
    mixer.out_proj.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[:2]))
    scorer(batch([*SYSTEM, 1, 2, 3], [*SYSTEM, 4, 5, 6]))
    assert lengths == [(1, len(SYSTEM) + 4)]


def test_a_mixer_that_mixes_in_an_unknown_way_is_unfolded():
    model = families.model("lfm2")
    model.model.layers[0].conv.in_proj.register_forward_hook(lambda _, inputs, output: output + 1e-7 * output.cumsum(1))
    assert pack_language_model(model, CPU, 200).recurrence == "unfolded"


@pytest.mark.slow_except("espalier-shared")
@pytest.mark.parametrize("recurrence", ["shared", "unfolded"])
@pytest.mark.parametrize("owner", ["espalier", "transformers"])
def test_a_recomputed_layer_gets_its_own_tree(owner, recurrence):
    model = families.model("qwen3_next")
    if owner == "transformers":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    scorer = pack_language_model(model, CPU, 200).train()
    scorer.use_plan(replace(scorer.plan, recurrence=recurrence))
    if owner == "espalier":
        enable_activation_checkpointing(model)
    assert_exact(scorer, "qwen3_next")


def test_checkpointing_that_would_lose_the_tree_is_refused():
    scorer = pack_language_model(families.model("lfm2"), CPU, 200)
    layer = scorer.model.model.layers[0]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    with pytest.raises(TrainingError, match="recomputed without its token tree"):
        scorer(batch(*SEQUENCES)).sum().backward()


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_generation_is_unchanged(family):
    given = {"input_ids": torch.tensor([SYSTEM[:9]]), "max_new_tokens": 6, "do_sample": False}
    expected = families.model(family).generate(**given)
    assert pack_language_model(families.model(family), CPU, 200).model.generate(**given).equal(expected)


def emulated_kernel(calls, q, k, v, g, initial_state, output_final_state, cu_seqlens, beta=None, scale=None, **options):
    """flash-linear-attention's contract, from the recurrences that its documentation states, a token at a time."""
    calls.append(len(cu_seqlens) - 1)
    assert len(q) == 1
    assert initial_state is None or len(initial_state) == len(cu_seqlens) - 1
    if options.pop("use_qk_l2norm_in_kernel", False):
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    assert not options
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * (scale or q.shape[-1] ** -0.5), k))
    outputs, finals = [], []
    for number in range(len(cu_seqlens) - 1):
        state = torch.zeros(*k.shape[2:], v.shape[-1]) if initial_state is None else initial_state[number]
        for t in range(cu_seqlens[number], cu_seqlens[number + 1]):
            state, update = state * g[0, t].exp().reshape(len(state), -1, 1), v[0, t]
            if beta is not None:
                update = beta[0, t, :, None] * (update - torch.einsum("hk,hkv->hv", k[0, t], state))
            state = state + k[0, t, :, :, None] * update[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[0, t], state))
        finals.append(state)
    return torch.stack(outputs)[None], torch.stack(finals) if output_final_state else None


@pytest.fixture
def use_fla(monkeypatch):
    def install(kernel):
        package = types.ModuleType("fla")
        package.ops = types.SimpleNamespace(chunk_gated_delta_rule=kernel, chunk_kda=kernel, chunk_simple_gla=kernel)
        monkeypatch.setitem(sys.modules, "fla", package)
        monkeypatch.setitem(sys.modules, "fla.ops", package.ops)
        monkeypatch.setattr(recurrent, "takes_fla", lambda device: True)
        monkeypatch.setattr(recurrent, "_checked", {})

    return install


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear", "nemotron_h"])
def test_flash_linear_attention_is_called_once_a_depth(family, use_fla):
    scorer, calls = pack_language_model(families.model(family), CPU, 200), []
    use_fla(partial(emulated_kernel, calls))
    assert_exact(scorer, family)
    # The kernel's check has three depths. Then each of two layers has four, with two nodes in each.
    assert calls[3:] == [2, 2, 2, 2] * 2


def test_a_kernel_that_fails_its_check_is_not_used(use_fla, capsys):
    def forgets_the_state(*tensors, initial_state, **options):
        return emulated_kernel([], *tensors, initial_state=None, **options)

    scorer = pack_language_model(families.model("qwen3_next"), CPU, 200)
    use_fla(forgets_the_state)
    assert_exact(scorer, "qwen3_next")
    assert capsys.readouterr().err.count("flash-linear-attention failed its check") == 1


@pytest.mark.parametrize(
    ("family", "device", "is_installed", "warns"),
    [
        ("qwen3_next", "cuda", False, True),
        ("qwen3_next", "cuda", True, False),
        ("qwen3_next", "cpu", False, False),
        ("lfm2", "cuda", False, False),  # It has convolutions, and no scan.
    ],
)
def test_a_run_on_cuda_warns_of_missing_kernels(family, device, is_installed, warns, monkeypatch, capsys):
    monkeypatch.setattr(recurrent, "find_spec", lambda name: object() if is_installed else None)
    loaded = types.SimpleNamespace(packed=pack_language_model(families.model(family), CPU, 200))
    engine = types.SimpleNamespace(loaded=loaded, runtime=Runtime(torch.device(device), "fp32"))
    assert "recurrent layers: shared" in description._recurrence_lines(engine)[0]
    assert ("flash-linear-attention is not installed" in capsys.readouterr().err) == warns


def test_a_model_on_the_cpu_is_kept_from_an_installed_gpu_kernel():
    def plain_function(states):
        return states + 1

    @wraps(plain_function)
    def gpu_kernel(states):
        return "kernel"

    names = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
    file = types.ModuleType("modeling")
    vars(file).update(dict.fromkeys(names, gpu_kernel))
    recurrent._replace_modeling_globals(file)
    for name in names:
        assert getattr(file, name)(torch.zeros(())) == 1
        assert getattr(file, name)(states=torch.zeros((), device="meta")) == "kernel"


@pytest.mark.cuda
@pytest.mark.parametrize("family", families.RECURRENT)
def test_on_a_gpu_in_half_precision(family, capsys):
    scorer = pack_language_model(families.model(family).cuda(), Runtime(torch.device("cuda", 0), "bf16"), 200)
    assert (scorer.packing, scorer.recurrence) == ("tree", "shared")
    actual, expected = scorer(batch(*SEQUENCES)).cpu(), plain(families.model(family), *SEQUENCES)
    assert F.cosine_similarity(actual - expected.mean(), expected - expected.mean(), dim=0) > 0.99
    warnings = capsys.readouterr().err
    # flash-linear-attention refuses some versions of Triton on Hopper, and the warning then says what to install.
    assert warnings.count("failed its check") == warnings.count("refuses Triton")
