"""Runs the real TRL, ms-swift and LLaMA-Factory on tiny models, beside what `espalier convert` makes of their jobs.

`build` makes a virtual environment for ms-swift and one for LLaMA-Factory. `record` runs the jobs of
tests/convert/peer_cases.py in the peers and here, prints how far apart their losses are, and writes the peers' losses
and versions beside that file, where the tests read them. It also writes the peers' defaults, from which `convert`
starts. It needs Linux, and no GPU.
"""

import argparse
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
    from peer_runs.recording import record_peer

    from tests.convert import peer_inputs, peer_jobs
    from tests.convert.peer_cases import CASES

    folder = environments / "runs"
    shutil.rmtree(folder, ignore_errors=True)
    peer_inputs.write_inputs(folder)
    os.chdir(folder)
    chosen = [case for case in CASES if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
    runs: dict[str, object] = {}
    for peer in dict.fromkeys(case.peer for case in chosen):
        runs |= record_peer(environments, peer, [case for case in chosen if case.peer == peer])
    for case in chosen:
        if case.name in runs:
            print(peer_jobs.compared(case, runs[case.name]), flush=True)
        else:
            print(f"{case.name}: it failed in {case.peer}. See {folder / case.name}.log", flush=True)
    return sum(case.name not in runs for case in chosen)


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
