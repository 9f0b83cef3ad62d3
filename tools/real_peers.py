"""Runs the real TRL, ms-swift and LLaMA-Factory on tiny models, beside the jobs that `espalier convert` makes of theirs.

`build` makes a virtual environment for ms-swift and one for LLaMA-Factory. `record` runs the jobs of
tests/convert/peer_jobs.py in the peers and here, prints how far apart their losses are, and writes the peers' losses,
defaults and versions beside that file, where the tests read them. It needs Linux, and no GPU.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from peer_runs.environments import build  # noqa: E402


def record(environments: Path, patterns: Sequence[str]) -> int:
    """Record the jobs whose names match, and return the number that failed in their peer."""
    from peer_runs.recording import run_peer, shared_first, write_record

    from tests.convert import peer_inputs, peer_jobs

    folder = environments / "runs"
    shutil.rmtree(folder, ignore_errors=True)
    peer_inputs.write_inputs(folder)
    os.chdir(folder)
    losses = json.loads(peer_jobs.LOSSES.read_text())
    defaults = json.loads(peer_jobs.DEFAULTS.read_text())
    chosen = [case for case in peer_jobs.CASES if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
    failed = 0
    for peer in dict.fromkeys(case.peer for case in chosen):
        cases = [case for case in chosen if case.peer == peer]
        result = run_peer(environments, peer, cases)
        found = losses.get(peer, {}).get("losses", {}) | result["losses"]
        kept = {case.name: found[case.name] for case in peer_jobs.CASES if found.get(case.name)}
        losses[peer] = {"versions": result["versions"], "losses": kept}
        defaults[peer] = shared_first(result["defaults"])
        write_record(peer_jobs.LOSSES, losses)
        write_record(peer_jobs.DEFAULTS, defaults)
        for case in cases:
            if case.name in kept:
                print(peer_jobs.compared(case, kept[case.name]), flush=True)
            else:
                failed += 1
                print(f"{case.name}: it failed in {peer}. See {folder / case.name}.log", flush=True)
    return failed


def main() -> None:
    """Run the command that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name) for name in ("build", "record")}
    for one in parsers.values():
        one.add_argument("environments", type=Path, help="the folder of the virtual environments")
    parsers["record"].add_argument("jobs", nargs="*", default=["*"], help="names such as 'swift-dpo*' (default: all)")
    arguments = parser.parse_args()
    if arguments.command == "build":
        build(arguments.environments.absolute())
    else:
        sys.exit(record(arguments.environments.absolute(), arguments.jobs) > 0)


if __name__ == "__main__":
    main()
