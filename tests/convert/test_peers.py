"""Converted jobs against what the real TRL, ms-swift and LLaMA-Factory gave, which `tools/real_peers.py` recorded."""

import json

import pytest

from tests.convert import peer_inputs, peer_jobs
from tests.convert.peer_cases import CASES

RECORDED = {
    name: run for peer in json.loads(peer_jobs.RECORD.read_text()).values() for name, run in peer["jobs"].items()
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    peer_inputs.write_inputs(folder)
    return folder


@pytest.mark.slow_except("swift-simpo-default")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_job_gives_its_peers_losses_or_says_why_not(case, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    job = peer_jobs.converted(case)
    assert sorted(job.unconverted) == sorted(case.unconverted)
    if case.unconverted:
        return
    ours = peer_jobs.our_run(job, tmp_path / "run")
    theirs = RECORDED[case.name]
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0, abs=1e-4)
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)


def test_every_job_was_run_by_its_peer():
    assert sorted(RECORDED) == sorted(case.name for case in CASES)
