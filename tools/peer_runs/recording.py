"""Runs the tests' jobs in the real peers, and records what they give."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framework.convert.defaults import RECORDED_DEFAULTS
from peer_runs.environments import python_of
from tests.convert.peer_cases import CASES
from tests.convert.peer_jobs import RECORD, Case

_WORKER = Path(__file__).with_name("worker.py")
_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def record_peer(environments: Path, peer: str, cases: Sequence[Case]) -> dict[str, Any]:
    """Run some of a peer's jobs, bring both records up to date, and return the runs of all its recorded jobs."""
    result = _run_peer(environments, peer, cases)
    record = json.loads(RECORD.read_text())
    found = record.get(peer, {}).get("jobs", {}) | result["jobs"]
    kept = {case.name: found[case.name] for case in CASES if found.get(case.name)}
    _write(RECORD, record | {peer: {"versions": result["versions"], "jobs": kept}})
    _write(RECORDED_DEFAULTS, json.loads(RECORDED_DEFAULTS.read_text()) | {peer: _shared_first(result["defaults"])})
    return kept


def _run_peer(environments: Path, peer: str, cases: Sequence[Case]) -> dict[str, Any]:
    """Return the peer's `versions`, its `defaults` and the runs of its `jobs`. It runs in the working directory."""
    jobs = {case.name: {"command": case.command, "file": case.write()} for case in cases}
    Path("request.json").write_text(json.dumps(jobs))
    caches = {name: str(Path("cache").absolute()) for name in ("HF_HOME", "MODELSCOPE_CACHE")}
    command = [str(python_of(environments, peer)), str(_WORKER), peer, "request.json", "result.json"]
    subprocess.run(command, env=os.environ | _VARIABLES | caches, check=True)
    return json.loads(Path("result.json").read_text())


def _shared_first(defaults: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each command's defaults without those that all commands share, which go under `all`."""
    first = next(iter(defaults.values()))
    shared = {
        name: value for name, value in first.items() if all(one.get(name, ()) == value for one in defaults.values())
    }
    own = {command: {name: one[name] for name in one if name not in shared} for command, one in defaults.items()}
    return {"all": shared, **own}


def _write(path: Path, record: dict[str, Any]) -> None:
    """Write JSON with each list on one line."""
    text = json.dumps(record, indent=1, sort_keys=True)
    path.write_text(re.sub(r"\[\n[^\]]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n")
