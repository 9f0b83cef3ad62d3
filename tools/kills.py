"""Kills runs with SIGKILL at seeded moments, resumes them, and compares every final bit with an unkilled run's.

A case is an objective under a strategy, such as dpo-zero2. The kills are divided among the cases, and fall anywhere,
into the saving of a checkpoint, or into an export. The ranks are forked after the imports, so it needs `fork`. It exits
with status 1 if a run fails or ends with other bits, and then keeps the case's folder.
"""

import argparse
import gc
import hashlib
import importlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import peft  # noqa: E402, F401  (Every run imports it, which takes seconds.)
import safetensors  # noqa: E402
import torch  # noqa: E402

from framework import cli  # noqa: E402
from framework.core.progress import hide_loading_bars  # noqa: E402
from tests.parallel.jobs import LAYOUTS  # noqa: E402
from tests.soak.jobs import OBJECTIVES, write_job  # noqa: E402
from tests.support.ranks import free_port, rank_environment  # noqa: E402
from tests.support.runs import read_log, without_timings  # noqa: E402

STRATEGIES = "single", "ddp", "fsdp", "zero1", "zero2", "zero3", "tp", "pp", "cp"
CASES = [f"{objective}-{strategy}" for objective in OBJECTIVES for strategy in STRATEGIES]
# The cases take these in turn, so that each objective and each strategy meets all of them.
VARIANTS: list[dict[str, object]] = [{}, {"model.lora": {"r": 4}}, {"train.precision": "fp16"}, {}]
ROWS = 12
TIMEOUT_SECONDS = 600
# A run is in the first of these phases whose code is on its stack, and otherwise "elsewhere".
PHASES = {"exporting": ("framework/export/",), "saving": ("framework/run/checkpointer.py", "framework/checkpoint/")}
_CHANGES = "os.rename", "os.remove", "os.rmdir", "os.mkdir"
_MOST_SECONDS_AFTER_A_CHANGE = 0.003


class Moment(NamedTuple):
    """When to kill a run: `seconds` after its start, or after its change of a file number `change` in `phase`."""

    seconds: float
    phase: str | None = None
    change: int = 0


@dataclass
class Outcome:
    """What the first rank reports as it ends.

    Attributes:
        killed_in: The phase in which the run was killed, or None if it finished first.
        changes: How often it has written, renamed or removed a file in each phase.
    """

    killed_in: str | None = None
    seconds: float = 0.0
    changes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PHASES, 0))
    modules: list[str] = field(default_factory=list)


class CaseFailed(Exception):
    """A run failed, or a killed run ended with other bits."""


class Killer:
    """Watches the first rank from inside, and kills all ranks at the moment, unless the command has ended by then."""

    def __init__(self, moment: Moment | None) -> None:
        self.moment = moment
        self.outcome = Outcome()
        self.started = time.monotonic()
        self.ending = threading.Lock()
        sys.addaudithook(self._count_change)
        if moment is not None and moment.phase is None:
            threading.Timer(moment.seconds, self._kill).start()

    def finish(self) -> None:
        self.outcome.modules = list(sys.modules)
        self._report()

    def _count_change(self, event: str, arguments: tuple[object, ...]) -> None:
        flags = arguments[2] if event == "open" else 0
        is_change = event in _CHANGES or (isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR))
        if not is_change or self.ending.locked() or (phase := _phase()) not in PHASES:
            return
        self.outcome.changes[phase] += 1
        if self.moment is not None and (phase, self.outcome.changes[phase]) == (self.moment.phase, self.moment.change):
            if not self.moment.seconds:
                self._kill()
            threading.Timer(self.moment.seconds, self._kill).start()

    def _kill(self) -> None:
        self._report(_phase())
        os.killpg(0, signal.SIGKILL)

    def _report(self, killed_in: str | None = None) -> None:
        self.ending.acquire()  # It is never released, so a run is either killed or finished.
        self.outcome.killed_in = killed_in
        self.outcome.seconds = time.monotonic() - self.started
        Path("outcome.json").write_text(json.dumps(asdict(self.outcome)))


def _phase() -> str:
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    files = "\n".join(frame.f_code.co_filename for frame, _ in frames)
    return next((phase for phase, places in PHASES.items() if any(place in files for place in places)), "elsewhere")


def _run_rank(arguments: list[str], environment: dict[str, str], moment: Moment | None) -> NoReturn:
    status = 1
    try:
        os.environ.update(environment)
        output = os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        for stream in (1, 2):
            os.dup2(output, stream)
        killer = Killer(moment) if environment.get("RANK", "0") == "0" else None
        status = cli.main(arguments)
        if killer is not None:
            killer.finish()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def attempt(case: str, folder: str, moment: Moment | None = None) -> Outcome:
    """Start or resume the case's run in `folder`, and return when it has finished or been killed."""
    objective, strategy = case.split("-")
    variant = VARIANTS[(list(OBJECTIVES).index(objective) + STRATEGIES.index(strategy)) % len(VARIANTS)]
    options = variant | LAYOUTS.get(strategy.replace("zero3", "zero3_bare"), {}) | {"train.work_dir": f"{folder}/run"}
    arguments = ["train", f"{objective}.json", *(f"{key}={json.dumps(value)}" for key, value in options.items())]
    for name in ("outcome.json", "output.txt"):
        Path(name).unlink(missing_ok=True)
    count = 1 if strategy == "single" else 2
    port = free_port()
    ranks: list[int] = []
    # The ranks wait on this pipe until all are in the first one's process group, so that one signal reaches them all.
    waiting, release = os.pipe()
    for rank in range(count):
        environment = {"ESPALIER_CACHE": f"{folder}/cache"} | (rank_environment(rank, count, port) if count > 1 else {})
        if not (process := os.fork()):
            os.close(release)
            os.read(waiting, 1)
            _run_rank(arguments, environment, moment)
        ranks.append(process)
        os.setpgid(process, ranks[0])
    os.close(release)
    os.close(waiting)
    statuses = _wait_for(ranks)
    if Path("outcome.json").exists():
        outcome = Outcome(**json.loads(Path("outcome.json").read_text()))
        if outcome.killed_in is None and not any(statuses):
            return outcome
        # Another rank may have finished already, or have noticed the first one's end before its own signal came.
        if outcome.killed_in is not None and statuses[0] == -signal.SIGKILL:
            return outcome
    raise CaseFailed(f"the ranks ended with {statuses}:\n{Path('output.txt').read_text(errors='replace')[-3000:]}")


def _wait_for(ranks: list[int]) -> list[int]:
    """Return the ranks' exit statuses. They are all killed after a failure of one, or after too long."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    statuses: dict[int, int] = {}
    try:
        while len(statuses) < len(ranks) and not any(statuses.values()) and time.monotonic() < deadline:
            process, status = os.waitpid(-ranks[0], os.WNOHANG)
            if process:
                statuses[process] = status
            else:
                time.sleep(0.01)
    finally:
        for process in set(ranks) - statuses.keys():
            os.kill(process, signal.SIGKILL)
            statuses[process] = os.waitpid(process, 0)[1]
    return [os.waitstatus_to_exitcode(statuses[process]) for process in ranks]


def final_bits(folder: str) -> dict[str, str]:
    """Describe a finished run by its log, and by a hash of the tensors of its exports and its last checkpoint."""
    run = Path(folder, "run")
    bits = {f"{mode} log": repr(list(map(without_timings, read_log(run, mode)))) for mode in ("train", "eval", "best")}
    for part in (run / "output", run / "output_best", max((run / "checkpoints").glob("step-*"), default=run / "none")):
        if not (paths := list(part.rglob("*.safetensors"))):
            raise CaseFailed(f"{part} has no tensors")
        for path in paths:  # Which of a checkpoint's files holds a tensor depends on the order of restoring.
            for name, tensor in safetensors.deserialize(path.read_bytes()):
                digest = hashlib.sha256(tensor["data"]).hexdigest()
                place = path.parent.relative_to(run) / path.stem.partition("-")[0]
                bits[f"{place}: {name}"] = f"{tensor['dtype']} {tensor['shape']} {digest}"
    return bits


def draw_moment(draw: random.Random, unkilled: Outcome, number: int) -> Moment:
    """Draw the moment of a kill. Early ones are likelier, since a resumed run has less left to do."""
    phase = [None, *PHASES][number % (len(PHASES) + 1)]
    share = draw.random() ** 2
    if phase is None:
        return Moment(draw.random() * unkilled.seconds)
    if not unkilled.changes[phase]:
        raise CaseFailed(f"no file was changed while {phase}. Has the code in PHASES moved?")
    seconds = draw.choice([0, draw.uniform(0, _MOST_SECONDS_AFTER_A_CHANGE)])
    return Moment(seconds, phase, 1 + int(share * unkilled.changes[phase]))


def run_case(case: str, kills: range, seed: int, hits: Counter[str]) -> None:
    """Make the kills of these numbers, in as many runs as they take, and count each in `hits` under its phase."""
    write_job(case.partition("-")[0], ROWS)
    unkilled = attempt(case, "unkilled")
    expected = final_bits("unkilled")
    _import_for_later_runs(unkilled.modules)
    draw = random.Random(f"{seed} {case}")
    waiting = list(kills)
    while waiting:
        while phase := attempt(case, "killed", draw_moment(draw, unkilled, waiting[0]) if waiting else None).killed_in:
            hits[phase] += 1
            waiting.pop(0)
        found = final_bits("killed")
        if changed := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
            raise CaseFailed(f"the kills changed: {', '.join(changed[:10])}")
        shutil.rmtree("killed")
        unkilled.seconds *= 0.8  # That run also imported modules, so later ones are over sooner.


def _import_for_later_runs(modules: list[str]) -> None:
    """Import here what a run has imported on demand, which takes longer than its steps."""
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            if name not in sys.modules:
                with suppress(ImportError):  # Some modules are made at run time.
                    importlib.import_module(name)
    gc.freeze()  # Or each collection in a rank would walk, and so copy, all of it.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all {len(CASES)}")
    parser.add_argument("--kills", type=int, default=500, help="how many in all (default %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cases = arguments.cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"{min(unknown)} is no case. Join one of {list(OBJECTIVES)} and one of {list(STRATEGIES)} by '-'.")
    torch.set_num_threads(1)
    hide_loading_bars()
    started = time.monotonic()
    total = Counter[str]()
    failed = []
    for index, case in enumerate(cases):
        kills = range(index * arguments.kills // len(cases), (index + 1) * arguments.kills // len(cases))
        if not kills:
            continue
        hits = Counter[str]()
        os.chdir(folder := tempfile.mkdtemp(prefix=f"kills-{case}-"))
        try:
            run_case(case, kills, arguments.seed, hits)
        except CaseFailed as error:
            failed.append(case)
            print(f"{case} FAILED, in {folder}: {error}", flush=True)
        else:
            os.chdir(ROOT)
            shutil.rmtree(folder)
            print(f"{case}: {hits.total()} kills changed no bit", flush=True)
        total += hits
    gc.unfreeze()  # Some libraries complain of any objects of theirs that are left at the exit.
    phases = ", ".join(f"{total[phase]} {phase}" for phase in (*PHASES, "elsewhere"))
    verdict = f"These cases failed: {' '.join(failed)}" if failed else "No final bit changed."
    print(f"{total.total()} kills ({phases}) in {time.monotonic() - started:.0f} s. {verdict}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
