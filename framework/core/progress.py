"""A progress bar with the time left, in a terminal or a notebook. Anywhere else it is occasional plain lines."""

import html
import sys
import time
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from framework.core.console import say, stderr_console

SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_REDRAWS = 0.5


class ProgressBar:
    """Shows the progress of the work inside a `with` block.

    Args:
        label: The text before the bar.
        total: The number of units of work, such as steps or rows.
        done: The units that an earlier run has done. They do not count towards the estimate of the speed.
    """

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self.label = label
        self.total = total
        self.done = self._done_at_start = done
        self._cell: Any = None
        self._started = self._last_line = time.monotonic()
        self._bar = Progress(
            TextColumn(label, markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=stderr_console(),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),  # Or results that go to a file would come to the terminal.
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if stderr_console().is_jupyter:
            from IPython.display import display

            self._cell = None if stderr_console().quiet else display(self._as_cell(""), raw=True, display_id=True)
        elif stderr_console().is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if stderr_console().is_terminal and not stderr_console().is_jupyter:
            self._bar.stop()

    def advance(self, amount: int = 1, note: str = "") -> None:
        """Count `amount` more units as done, and show `note` after the time left."""
        self.done += amount
        now = time.monotonic()
        seconds_per_unit = (now - self._started) / max(1, self.done - self._done_at_start)
        time_left = timedelta(seconds=round(seconds_per_unit * max(0, self.total - self.done)))
        status = f"{time_left} left  {note}".rstrip()
        if self._cell is not None:
            if now - self._last_line >= _SECONDS_BETWEEN_REDRAWS or self.done >= self.total:
                self._last_line = now
                self._cell.update(self._as_cell(status), raw=True)
        elif stderr_console().is_terminal:
            self._bar.update(self._task, completed=self.done, description=status)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"{self.label} {self.done}/{self.total}  {status}")

    def _as_cell(self, status: str) -> dict[str, str]:
        """Return the bar as a notebook's output. rich's own would need ipywidgets."""
        text = f"{self.label} {self.done}/{self.total}  {status}".rstrip()
        bar = f'<progress value="{self.done}" max="{self.total}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} <code>{html.escape(text)}</code>"}


def hide_loading_bars() -> None:
    """Hide transformers' bars for loading and writing weights, which would cut into this one. Download bars stay."""
    from transformers.utils import logging

    logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
