import shlex
from typing import Any

from framework.core.console import say
from framework.core.log import before_and_after, format_metric, is_detail, read_log
from framework.core.runtime import distributed
from framework.hooks.base import Hook, Priority


class SummaryHook(Hook):
    """Says at the end what the run has changed, where the model is, and what to try next."""

    PRIORITY = Priority.LOWEST

    def after_run(self, trainer: Any) -> None:
        if not distributed.is_main():
            return
        results = {
            name: both for name, both in before_and_after(read_log(trainer.log.path)).items() if not is_detail(name)
        }
        rows = [("validation" if trainer.data.val else "", "before", "after")] * bool(results)
        rows += [(name, *map(format_metric, both)) for name, both in results.items()]  # type: ignore[misc]
        width = max((len(row[0]) for row in rows), default=0)
        say(f"\ntrained for {trainer.step:,} step{'s' * (trainer.step != 1)}", style="bold")
        for name, before, after in rows:
            say(f"  {name:<{width}}  {before:>10}  {after:>10}")
        if not trainer.data.val:
            say("  To measure it on rows that it has not seen, set dataset.val_ratio=0.1 in a new run.")
        say(f"the model is in {trainer.folder.output}")
        if trainer.folder.output_best.is_dir():
            say(f"the best one is in {trainer.folder.output_best}")
        say("next:")
        say(f"  espalier infer {_quoted(trainer.folder.output)}")
        say(f"  espalier report {_quoted(trainer.folder.path)}")


def _quoted(path: Any) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
