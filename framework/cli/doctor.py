"""`espalier doctor`: checks this machine against the CPU reference, and prints a table for a bug report."""

import argparse
import dataclasses
import json
import time

from framework.core import TrainingError
from framework.doctor.check import GROUPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    parser.add_argument(
        "--only", nargs="+", choices=GROUPS, default=GROUPS, metavar="GROUP", help=f"any of: {', '.join(GROUPS)}"
    )


def run(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()

    from framework.core.runtime.device import pick_runtime
    from framework.doctor import table
    from framework.doctor.plan import plan_checks
    from framework.doctor.runner import run_checks

    def show(text: str) -> None:
        if not arguments.json:
            print(text, flush=True)

    runtime = pick_runtime("auto", "auto")
    machine = table.describe_machine(runtime)
    show("".join(f"{name}: {value}\n" for name, value in machine.items()))
    show(table.HEADING)
    results = []
    for result in run_checks([check for check in plan_checks(runtime) if check.group in arguments.only]):
        results.append(result)
        show(table.format_row(result))
    seconds = time.perf_counter() - started
    show(f"\n{table.format_summary(results, seconds)}")
    if arguments.json:
        checks = list(map(dataclasses.asdict, results))
        print(json.dumps({"machine": machine, "checks": checks, "seconds": seconds}, indent=2), flush=True)
    if failed := sum(result.status == "FAIL" for result in results):
        raise TrainingError(f"{failed} of {len(results)} checks failed. Please paste this output into a bug report.")
