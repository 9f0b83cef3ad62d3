"""Counts what each run of 16 decoded tokens costs on a simulated card."""

from unittest import mock

import numpy as np

import framework
from framework.generation.continuous import ContinuousBatch
from framework.generation.drawing import Sampling
from framework.generation.feed import Request
from tests.precision.support import save_base
from tests.simulator import counters
from tests.simulator.graphs import LAUNCH
from tests.support import online


def runs_of_tokens(options, layers):
    """Sample groups that end at differing tokens with a GRPO trainer's engine, and return the counts between looks."""
    save_base("base", num_hidden_layers=layers, hidden_size=64, intermediate_size=96)
    shared = {"model.name_or_path": "base", "train.work_dir": "run", "train.rewards": online.REWARD}
    arguments = {"cfg_options": shared | options, "train_dataset": online.prompts(16)}
    engine = framework.build_trainer("grpo-trainer", arguments).engine
    engine.generator.sampler.stop_tokens = frozenset()
    prompts = [np.arange(50, 70 + 20 * row, dtype=np.int32) for row in range(3)]
    limits = [[5, 21, 30], [18, 37, 48], [12, 27, 43]]
    requests = [Request(prompts[row], limit, (row, limit)) for row in range(3) for limit in limits[row]]
    engine.sample([Request(prompts[0], 1, (0,))], Sampling())  # The first pass checks kernels.
    runs = []
    advance = ContinuousBatch.advance

    def counted(batch):
        with counters.counting() as counts:
            complete = advance(batch)
        graphs = counts.launches.pop(LAUNCH, 0)
        runs.append({"graphs": graphs, "launches": counts.launches.total(), "waits": counts.waits.total()})
        return complete

    with mock.patch.object(ContinuousBatch, "advance", counted):
        engine.sample(requests, Sampling(0.8, top_p=0.9, top_k=50))
    return runs
