"""On a simulated H100, a decoded token is one graph and a few launches, and is the token of plain transformers."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from framework.core.runtime.device import pick_runtime
from framework.doctor.plan import plan_checks
from framework.generation import graph_decoding
from framework.generation.drawing import Sampling, draw
from framework.generation.feed import FixedFeed, Request
from framework.generation.sampler import TokenSampler
from framework.models import pack_language_model
from tests.budgets.decoding import runs_of_tokens
from tests.budgets.measure import LAUNCH_CASES
from tests.devices import jobs
from tests.generation.test_continuous import Dialogues
from tests.simulator import counters
from tests.simulator.graphs import LAUNCH
from tests.simulator.worker import CardWorker
from tests.support import tiny

pytestmark = pytest.mark.slow
LAUNCHES_BESIDE_THE_GRAPH = 20
SAMPLING = Sampling(0.8, top_p=0.9)


@pytest.fixture(scope="module")
def worker():
    process = CardWorker("h100")
    yield process
    process.close()


@pytest.mark.parametrize("kind", LAUNCH_CASES)
def test_a_decoded_token_keeps_its_budget(worker, kind):
    first, *later = worker.call(runs_of_tokens, LAUNCH_CASES[kind], layers=2)
    assert (first["graphs"], first["waits"]) == (16, 2), (
        "it reads the prompts, tries its graph, and replays it 15 times"
    )
    assert len(later) == 2
    for run in later:
        assert (run["graphs"], run["waits"]) == (16, 1)
        assert run["launches"] <= 16 * LAUNCHES_BESIDE_THE_GRAPH


def requests(limits=(3, 20, 35), lengths=(5, 40)):
    prompts = [np.random.RandomState(length).randint(50, 260, length).astype(np.int32) for length in lengths]
    return [Request(prompt, limit, (len(prompt), limit)) for prompt in prompts for limit in limits]


def sampler_of(model):
    return TokenSampler(pack_language_model(model.cuda(), pick_runtime("cuda", "fp32"), 64), ())


@torch.no_grad()
def require_plain(model, answered, sampling=SAMPLING):
    """One pass on the CPU gives the logits of all of a sample's tokens, from which each is drawn again."""
    for request, sample in answered:
        ids = torch.tensor([[*request.prompt, *sample.tokens[:-1]]])
        logits = model(input_ids=ids, use_cache=False).logits[0, len(request.prompt) - 1 :]
        tokens, entropies = draw(logits, sampling, [np.random.RandomState(request.seed)] * len(logits))
        assert len(sample.tokens) == request.limit
        assert sample.tokens == tokens.tolist()
        assert sample.entropy == pytest.approx(float(entropies.sum()), rel=1e-4)


def checked(family, wanted, sampling=SAMPLING, change=lambda model: None, most_rows=None, **settings):
    """Compare samples with plain transformers, and return the number of replays and the warnings."""
    model = tiny.model(family, **settings)
    sampler = sampler_of(model)
    change(model)
    with jobs.observing() as observed:
        samples = sampler(wanted, sampling, 1024, most_rows)
    require_plain(tiny.model(family, **settings), zip(wanted, samples, strict=True), sampling)
    return observed.counts.launches[LAUNCH], observed.warnings


@pytest.mark.parametrize(
    ("family", "wanted", "options"),
    [
        pytest.param("mixtral", requests((3, 20), (33,)), {}, id="experts"),
        pytest.param("gemma2", requests(lengths=(5, 40, 70)), {"most_rows": 5}, id="joining later"),
        pytest.param("qwen3", requests((20,), (5, 9, 40)), {"sampling": Sampling(0)}, id="greedy and unshared"),
        pytest.param("gpt2", requests((2,), (62,)) + requests((30,), (9,)), {"n_positions": 64}, id="last position"),
    ],
)
def test_replays_give_the_tokens_of_plain_transformers(worker, family, wanted, options):
    replays, warnings = worker.call(checked, family, wanted, **options)
    assert replays >= max(request.limit for request in wanted) - 2
    assert warnings == []


@torch.no_grad()
def with_routes():
    model = tiny.model("mixtral")
    sampler = TokenSampler(sampler_of(tiny.model("mixtral")).packed, (), is_trained=True)
    wanted = [replace(one, keeps_routes=True) for one in requests((3, 20), (33,))]
    with jobs.observing() as observed:
        samples = sampler(wanted, SAMPLING, 1024)
    for request, sample in zip(wanted, samples, strict=True):
        layers = model(torch.tensor([[*request.prompt, *sample.tokens[:-1]]]), output_router_logits=True).router_logits
        expected = torch.stack(layers, 1)[len(request.prompt) - 1 :].topk(2).indices
        assert np.sort(sample.routes).tolist() == np.sort(expected).tolist()
    return observed.counts.launches[LAUNCH]


def test_replays_record_the_experts_of_each_token(worker):
    assert worker.call(with_routes) >= 18


def outgrowing():
    with mock.patch.object(graph_decoding, "_OWN_PAGES", (1, 1)):
        return checked("llama", requests((3, 70, 85), (33,)))


def test_a_batch_that_outgrows_its_graph_and_the_cache_gets_another(worker):
    assert worker.call(outgrowing) == (84 + 2, []), "each of two graphs is tried once"


def with_crowded_capture():
    begin = torch.cuda.CUDAGraph.capture_begin
    end = torch.cuda.CUDAGraph.capture_end
    limit = ExitStack()
    with mock.patch.multiple(
        torch.cuda.CUDAGraph,
        capture_begin=lambda graph, **options: limit.enter_context(counters.memory_limit(0)) or begin(graph, **options),
        capture_end=lambda graph: limit.close() or end(graph),
    ):
        return checked("llama", requests((18,), (5,)))


def test_a_graph_that_does_not_fit_is_done_without(worker):
    assert worker.call(with_crowded_capture) == (0, [])


class LongTurns(Dialogues):
    def take(self, patience):
        return [(longer := replace(request, limit=18), longer) for request, _ in super().take(patience)]


def in_dialogues():
    feed = LongTurns(0, rewrites=True)
    with counters.counting() as counts:
        sampler_of(tiny.model()).serve(feed, SAMPLING, 1024)
    require_plain(tiny.model(), feed.answered)
    return counts.launches[LAUNCH]


def test_a_later_turn_finds_its_cache_unharmed_by_padding(worker):
    assert worker.call(in_dialogues) >= 3 * 15


def without_seeds():
    sampler = sampler_of(tiny.model())
    wanted = [replace(request, seed=()) for request in requests((20,), (5, 9, 12))]
    results = []
    for passes in (16, 100):
        torch.manual_seed(0)
        with mock.patch.object(graph_decoding, "_FEWEST_PASSES", passes), counters.counting() as counts:
            samples = sampler(wanted, SAMPLING, 1024)
        results.append(([sample.tokens for sample in samples], counts.launches[LAUNCH]))
    return results


def test_torchs_generator_draws_the_same_with_and_without_graphs(worker):
    (replayed, replays), (eager, none) = worker.call(without_seeds)
    assert replayed == eager
    assert (replays, none) == (20, 0)


def with_moving_weights():
    model = tiny.model()

    class Moving(FixedFeed):
        def give(self, key, sample):
            super().give(key, sample)
            model.lm_head.weight.data = model.lm_head.weight.data.clone()

    feed = Moving(wanted := requests((3, 40), (5,)))
    sampler_of(model).serve(feed, SAMPLING, 1024)
    require_plain(tiny.model(), zip(wanted, feed.samples, strict=True))


def test_no_graph_reads_a_weight_that_has_moved(worker):
    worker.call(with_moving_weights)


def add_hook(model):
    model.lm_head.register_forward_hook(lambda *arguments: None)


def add_upload(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda states: forward(states) * torch.tensor([1.0], device="cuda")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("mixtral", {"experts_implementation": "eager"}, id="a loop over experts"),
        pytest.param("mixtral", {"experts_implementation": "grouped_mm"}, id="grouped products in fp32"),
        pytest.param("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, id="dynamic RoPE"),
        pytest.param("llama", {"change": add_hook}, id="a hook"),
        pytest.param("llama", {"change": add_upload}, id="an upload"),
    ],
)
def test_a_pass_that_needs_the_host_is_not_captured(worker, family, options):
    assert worker.call(checked, family, requests((18,), (5,)), **options) == (0, [])


def test_quantized_weights_are_not_captured(worker):
    runs = worker.call(runs_of_tokens, LAUNCH_CASES["lora"] | {"model.quantization": "int8"}, layers=1)
    assert [(run["graphs"], run["waits"]) for run in runs] == [(0, 1)] * 3


def spoil_capture(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda states: forward(states) * (2 if torch.cuda.is_current_stream_capturing() else 1)


def wait_in_capture(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda states: torch.cuda.synchronize() or forward(states)


@pytest.mark.parametrize(("change", "trials"), [(spoil_capture, 1), (wait_in_capture, 0)])
def test_a_graph_that_is_wrong_or_fails_is_not_used(worker, change, trials):
    replays, (warning,) = worker.call(checked, "llama", requests((18,), (5,)), change=change)
    assert replays == trials
    assert warning.startswith("sampling goes on more slowly without CUDA graphs")


def doctors_rows():
    checks = [check for check in plan_checks(pick_runtime("cuda", "auto")) if check.group == "sampling"]
    return [(row.name, row.status, row.path, row.note) for row in (check.run() for check in checks)]


def test_the_doctor_samples_from_graphs(worker):
    rows = worker.call(doctors_rows)
    assert rows == [(f"paged cache, {precision}", "pass", "CUDA graphs", None) for precision in ("fp32", "bf16")]


def follow_the_rules_of_graphs():
    total = torch.zeros(2, device="cuda")
    step = torch.ones(2, device="cuda")
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    doubled = 2 * total.add_(step)
    graph.capture_end()
    assert total.tolist() == [0, 0]
    assert doubled.isnan().all()
    step.fill_(3)
    with counters.counting() as counts:
        graph.replay()
        graph.replay()
    assert counts.launches == {LAUNCH: 2}
    assert doubled.tolist() == [12, 12]
    del step
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    with pytest.raises(RuntimeError, match="unless the CPU tensor is pinned"):
        total.copy_(torch.ones(2), non_blocking=True)
    with pytest.raises(RuntimeError, match="synchronizing"):
        total[0].item()
    with pytest.raises(RuntimeError, match="previous error during capture"):
        graph.capture_end()


def test_the_simulated_graph_follows_the_real_rules(worker):
    worker.call(follow_the_rules_of_graphs)
