"""Writes a peer's job to a file, converts it, and trains the result."""

import functools
import io
import json
import shlex
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml

import framework
from framework.cli.schema_file import load_definitions, loss_options
from framework.convert import convert_job
from framework.generation.feed import Sample
from framework.generation.sampler import TokenSampler
from tests.convert.same_draws import Replies, draw_by_shape
from tests.support import runs

RECORD = Path(__file__).with_name("peer_losses.json")
_ONLY_LOSSES = {"train.export": False, "train.checkpoint.enabled": False, "train.logging.tensorboard": False}


@dataclass(frozen=True)
class Case:
    """A peer's job. `unconverted` names the settings that `convert` must leave."""

    name: str
    peer: str
    command: str
    settings: dict
    unconverted: tuple = ()

    def write(self):
        settings = {**self.settings, "output_dir": f"{self.name}.theirs"}
        if self.peer != "ms-swift":
            Path(f"{self.name}.yaml").write_text(yaml.safe_dump(settings))
            return f"{self.name}.yaml"
        words = [f"{name}={value}" for name, value in settings.items() if name.isupper()] + ["swift", self.command]
        for name, value in settings.items():
            values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
            words += [] if name.isupper() else [f"--{name}", *map(str, values)]
        Path(f"{self.name}.sh").write_text(shlex.join(words))
        return f"{self.name}.sh"


@functools.cache
def options_of_losses():
    return loss_options(load_definitions()["LOSSES"])


def converted(case):
    return convert_job(Path(case.write()), options_of_losses(), case.command if case.peer == "TRL" else None)


def _serve_replies(sampler, feed, *others, **options):
    replies = Replies()
    while not feed.is_finished:
        for key, request in feed.take(0.01):
            feed.give(key, Sample(replies(request.prompt, request.limit)))


def our_run(job, work_dir):
    """Return each step's `loss` and `grad_norm`, of a job as it would be without its section `unconverted`."""
    options = _ONLY_LOSSES | {"train.work_dir": str(work_dir), "device": "cpu"}
    with (
        mock.patch("torch.nn.init.kaiming_uniform_", draw_by_shape),
        mock.patch.object(TokenSampler, "serve", _serve_replies),
    ):
        framework.build_trainer(job.config.train.type, {"cfg_file": job.config, "cfg_options": options}).train()
    return {name: [line[name] for line in runs.read_log(work_dir)] for name in ("loss", "grad_norm")}


def compared(case, theirs):
    """Return a line on how far our losses and gradients' norms are from the peer's."""
    with redirect_stderr(io.StringIO()):
        try:
            job = converted(case)
            ours = our_run(job, f"{case.name}.ours")
        except framework.core.UserError as error:
            return f"{case.name}: refused here: {error}"
    loss = max(abs(one - other) for one, other in zip(ours["loss"], theirs["loss"], strict=True))
    norm = max(abs(one / other - 1) for one, other in zip(ours["grad_norm"], theirs["grad_norm"], strict=True))
    left = "".join(f", unconverted: {name}" for name in job.unconverted)
    return f"{case.name}: losses differ by {loss:.1e}, norms by a share of {norm:.1e}{left}"
