"""What the tests run: on a simulated card in its worker, and on the CPU in their own process."""

import sys
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers

import framework
from framework.core.console import recorded_warnings
from framework.generation.feed import Feed
from framework.generation.sampler import TokenSampler
from framework.hooks import Hook
from tests.simulator import counters
from tests.simulator.cards import current_card
from tests.support.runs import KillBefore, Killed, logged, read_log

transformers.utils.logging.disable_progress_bar()
_connections = []


@dataclass
class Observed:
    """What a block did besides its result.

    Attributes:
        warnings: Espalier's warnings.
        connections: Each address that it looked up or connected to. This is watched only on a card.
        counts: Its launches and waits, on a card.
    """

    warnings: list = field(default_factory=list)
    connections: list = field(default_factory=list)
    counts: counters.Counts | None = None


@dataclass
class Run:
    """A finished run.

    Attributes:
        start: The `start` line of its log.
        losses: The loss of each step.
        gradient_norms: The norm of each step's gradient, before clipping.
        gradient: The first step's gradient as the optimizer got it, in one vector.
        weights: The trained weights at the end, in one vector.
        samples: What each call of the engine's `sample` drew.
        export: The folder of the exported model.
        observed: What else it did.
    """

    start: dict
    losses: list
    gradient_norms: list
    gradient: torch.Tensor
    weights: torch.Tensor
    samples: list
    export: str
    observed: Observed


def _note_connection(event, arguments):
    if event == "socket.connect":
        _connections.append(arguments[1])
    elif event == "socket.getaddrinfo":
        _connections.append(arguments[:2])


if current_card() is not None:
    sys.addaudithook(_note_connection)


@contextmanager
def observing():
    """Yield an `Observed`, which is complete when the block has ended."""
    observed = Observed()
    _connections.clear()
    with recorded_warnings() as warnings, counters.counting() if current_card() else nullcontext() as counts:
        yield observed
    observed.warnings = list(warnings)
    observed.connections = list(_connections)
    observed.counts = counts


@dataclass
class _RecordedFeed:
    """Keeps each sample of a feed under its seed, and hands on the `replayed` one instead, if there are any."""

    feed: Feed
    samples: dict
    replayed: dict | None

    @property
    def is_finished(self):
        return self.feed.is_finished

    def take(self, patience):
        return [((key, request.seed or key), request) for key, request in self.feed.take(patience)]

    def give(self, key_and_seed, sample):
        key, seed = key_and_seed
        self.samples[seed] = sample
        self.feed.give(key, (self.replayed or self.samples)[seed])


class _Recorder(Hook):
    """Keeps the first gradient and all samples. The run goes on with the `replayed` samples, if there are any."""

    def __init__(self, replayed):
        self.replayed = replayed
        self.gradient = None
        self.samples = []

    def watching_samples(self):
        serve = TokenSampler.serve

        def serve_and_record(sampler, feed, *arguments, **options):
            replayed = self.replayed[len(self.samples)] if self.replayed else None
            self.samples.append({})
            serve(sampler, _RecordedFeed(feed, self.samples[-1], replayed), *arguments, **options)

        return mock.patch.object(TokenSampler, "serve", serve_and_record)

    def before_run(self, trainer):
        def record(*arguments):
            if self.gradient is None:
                self.gradient = _vector(one.grad for one in trainer.model.parameters() if one.grad is not None)

        trainer.optimizer.register_step_pre_hook(record)


def _vector(tensors):
    return torch.cat([tensor.detach().cpu().float().flatten() for tensor in tensors])


def build(kind, arguments, work_dir, options=None):
    """Return the trainer that `arguments` describe, with further config `options`."""
    all_options = arguments["cfg_options"] | {"train.work_dir": work_dir} | (options or {})
    return framework.build_trainer(f"{kind}-trainer", arguments | {"cfg_options": all_options})


def train(kind, arguments, work_dir, options=None, replayed=None):
    """Train to the end, and return the `Run`."""
    recorder = _Recorder(replayed)
    with observing() as observed, recorder.watching_samples():
        trainer = build(kind, arguments, work_dir, options)
        trainer.register_hook(recorder)
        trainer.train()
    return Run(
        start=read_log(trainer.work_dir, "start")[0],
        losses=logged(trainer, "loss"),
        gradient_norms=logged(trainer, "grad_norm"),
        gradient=recorder.gradient,
        weights=_vector(one for one in trainer.model.parameters() if one.requires_grad),
        samples=recorder.samples,
        export=f"{trainer.work_dir}/output",
        observed=observed,
    )


def train_until_killed(kind, arguments, work_dir, options, step):
    """Train until `step`, counted from 1, is about to begin, and return the number of steps that were taken."""
    trainer = build(kind, arguments, work_dir, options)
    trainer.register_hook(KillBefore(step))
    with suppress(Killed):
        trainer.train()
    return trainer.step


def infer(task, folder, inputs, call_options, **arguments):
    """Return a pipeline's results, its device and precision, and the `Observed`."""
    with observing() as observed:
        pipeline = framework.pipeline(task, model=folder, **arguments)
        results = pipeline(inputs, **call_options)
    return results, (pipeline.runtime.device.type, pipeline.runtime.precision), observed
