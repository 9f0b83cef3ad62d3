"""Decides when faults stop a run. Training on the episodes that are left would reward avoiding the failing call."""

from collections import Counter
from collections.abc import Sequence

from framework.core import StepNotTaken, warn
from framework.rl.calling.outcomes import proof_of_breakage
from framework.rl.episodes import Episode
from framework.rl.play import RETRY_SECONDS, Play

_TIMEOUTS_THAT_STOP_EARLY = 3
_SHARE_THAT_STOPS = 0.5
_SHARE_THAT_LASTS = 0.1
_BATCHES_THAT_STOP = 5


def stop_early(ended: Sequence[Play]) -> None:
    """Raise if the episode that has just ended on this rank shows that waiting for the others is of no use."""
    fault = ended[-1].fault
    if fault is not None and fault.is_lost_connection:
        raise _stop(ended[-1].episode, f"It stayed so for {len(RETRY_SECONDS) + 1} tries")
    if fault is not None and fault.is_timeout:
        failed, callers = _failures([play.episode for play in ended], fault.source)
        if len(failed) >= _TIMEOUTS_THAT_STOP_EARLY:
            _stop_if_most(failed, callers)


class FaultHistory:
    """Counts, for each function, the batches in a row in which it has failed often."""

    def __init__(self) -> None:
        self._streaks = Counter[str]()

    def judge(self, episodes: Sequence[Episode]) -> None:
        """Raise StepNotTaken if a function is broken, fails in most episodes that call it, or often for long."""
        for source in sorted({source for episode in episodes for source in episode.used}):
            _stop_if_broken(episodes, source)
            failed, callers = _failures(episodes, source)
            _stop_if_most(failed, callers)
            self._streaks[source] = self._streaks[source] + 1 if len(failed) > _SHARE_THAT_LASTS * callers else 0
            if self._streaks[source] >= _BATCHES_THAT_STOP:
                often = f"over {_SHARE_THAT_LASTS:.0%} of the episodes that called it"
                raise _stop(failed[0], f"For {_BATCHES_THAT_STOP} batches it has failed in {often}")
        faulty = [episode for episode in episodes if episode.fault]
        if faulty and len(faulty) == len(episodes):
            raise _stop(faulty[0], "Every episode has had a fault")
        if faulty:
            problem = (faulty[0].fault or "").rstrip(".")
            warn(f"{problem}. Such episodes are not trained. The log's fault_share counts them.")


def _failures(episodes: Sequence[Episode], source: str) -> tuple[list[Episode], int]:
    """Return the episodes in which `source` has failed, and the number of those that called it."""
    failed = [episode for episode in episodes if episode.fault_source == source]
    return failed, sum(source in episode.used for episode in episodes)


def _stop_if_most(failed: Sequence[Episode], callers: int) -> None:
    if len(failed) > _SHARE_THAT_STOPS * callers:
        raise _stop(failed[0], f"It failed in {len(failed)} of the {callers} episodes that called it")


def _stop_if_broken(episodes: Sequence[Episode], source: str) -> None:
    proof = proof_of_breakage(one for episode in episodes for one in episode.outcomes if one.source == source)
    if proof:
        first = next(episode for episode in episodes if proof[0] in episode.outcomes)
        reason = f"It has not worked once in this batch, and failed in just this way in {len(proof)} calls"
        raise _stop(first, f"{reason} whatever their arguments", f"{source} raised {proof[0].description}")


def _stop(episode: Episode, reason: str, problem: str | None = None) -> StepNotTaken:
    return StepNotTaken(
        f"{(problem or episode.fault or '').rstrip('.')}, on {episode.row.place}. {reason}, and that is not the "
        "model's doing. No step is lost: the same command goes on once it works, with train.resume_despite=code if you "
        "correct its code. If the model is to blame after all, catch the error in the tool and write "
        "'raise ValueError(...) from None'."
    )
