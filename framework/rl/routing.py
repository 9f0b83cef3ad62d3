"""Measures how often a mixture of experts routes a sampled token otherwise in the update than in the sampler."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from framework.config import Rollout
from framework.core.runtime import distributed
from framework.core.runtime.device import upload
from framework.data import Batch, Example, Targets
from framework.engine import Engine, Feed, Request, Sample
from framework.generation.routes import noting_routes, routed_modules, stacked_routes
from framework.models.forward.compile import uncompiled
from framework.rl.episodes import Episode, TurnKey
from framework.rl.source import LocalPolicy

_MEASURED_PROMPTS = 4


@dataclass(frozen=True)
class SampledRoutes(Targets):
    """The experts that the sampler used to predict an episode's labels, as (labels, layers, experts of a token)."""

    routes: np.ndarray


class RouteKeepingPolicy(LocalPolicy):
    """A `LocalPolicy` whose first completions of the first few `rows` come with their routes, if the model has any."""

    def __init__(self, engine: Engine, settings: Rollout, rows: Sequence[Example]) -> None:
        super().__init__(engine, settings)
        layout = engine.setup.traits.layout
        # A stage sees only its own layers, and under sequence parallelism a rank's experts may see only some tokens.
        is_whole = layout.stages == 1 and not layout.sequence_parallel
        self._measured = {row.row for row in rows[:_MEASURED_PROMPTS] if is_whole}

    def serve(self, feed: Feed) -> None:
        super().serve(_AskingForRoutes(feed, self._measured))


@dataclass(frozen=True)
class _AskingForRoutes:
    feed: Feed
    rows: Collection[int]

    @property
    def is_finished(self) -> bool:
        return self.feed.is_finished

    def take(self, patience: float) -> list[tuple[TurnKey, Request]]:
        return [
            (key, replace(request, keeps_routes=True) if key.row in self.rows and key.sample == 0 else request)
            for key, request in self.feed.take(patience)
        ]

    def give(self, key: TurnKey, sample: Sample) -> None:
        self.feed.give(key, sample)


def routed_rows(episodes: Sequence[Episode]) -> list[Example]:
    """Return a row with `SampledRoutes` for each sound episode whose routes the sampler has kept."""
    rows = []
    for episode in episodes:
        routes = [one for _, sample in episode.turns for one in sample.routes]
        if episode.fault is None and routes and len(routes) == len(episode.tokens):
            rows.append(replace(episode.as_example(), targets=SampledRoutes(np.stack(routes))))
    return rows


def routing_metrics(rows: Sequence[Example], engine: Engine) -> dict[str, float]:
    """Return `routing_difference` for any `routed_rows`, from a pass with the present weights. All ranks call it."""
    if not rows:
        return {}
    by_sequence = _present_routes(rows, engine)
    own = []
    for row in rows:
        if all(id(sequence) in by_sequence for sequence in row.sequences):
            present = np.concatenate([by_sequence[id(sequence)] for sequence in row.sequences])
            differs = (np.sort(present) != np.sort(row.targets_of(SampledRoutes).routes)).any(-1)
            own.append((int(differs.sum()), differs.size))
    counts = [count for part in distributed.gather(own, engine.strategy.data_group) for count in part]
    if len(counts) != len(rows):
        return {}
    different, pairs = np.sum(counts, 0)
    return {"routing_difference": float(different / pairs)}


def _present_routes(rows: Sequence[Example], engine: Engine) -> dict[int, np.ndarray]:
    """Return the routes that predict the labels of this rank's share of the sequences, by each sequence's `id`."""
    packed = engine.strategy.packed
    by_sequence: dict[int, np.ndarray] = {}

    def collect(module: nn.Module, arguments: tuple[Batch], output: object) -> None:
        (batch,) = arguments
        if batch is packed.filler:
            return
        calls = packed.prepared(batch)
        layers = len(noted) // len(calls)
        for number, call in enumerate(calls):
            tokens = call.tensors["input_ids"].numel()
            own = noted[number * layers : (number + 1) * layers]
            routes = stacked_routes([packed.split.join(one.flatten(0, -2), tokens) for one in own], tokens)
            if routes is None:
                return
            # A micro-batch is one call of the model, or one for each sequence.
            for sequence, path in zip(batch.sequences[number:], call.paths, strict=False):
                predictors = upload(path[np.flatnonzero(sequence.trained) - 1], routes.device)
                by_sequence[id(sequence)] = routes[predictors].cpu().numpy()

    with (
        noting_routes(routed_modules(packed.model)) as noted,
        packed.register_forward_pre_hook(lambda module, arguments: noted.clear()),
        packed.register_forward_hook(collect),
        uncompiled(),
    ):
        engine.forward(rows)
    return by_sequence
