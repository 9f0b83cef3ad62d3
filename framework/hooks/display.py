"""What the terminal shows of an objective."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Display:
    """Which of an objective's metrics and words reach the terminal. The log gets every metric.

    Attributes:
        progress_metrics: The training metrics that the progress bar shows.
        detail_metrics: A regular expression for the metrics that are left out of evaluation's line and of the summary.
        marks: What `espalier preview` says of the tokens that `TokenSequence.trained` marks.
    """

    progress_metrics: tuple[str, ...] = ("loss",)
    detail_metrics: str | None = None
    marks: str = "trained"

    def is_detail(self, metric_name: str) -> bool:
        """Return whether this metric is left out of the terminal."""
        return self.detail_metrics is not None and re.search(self.detail_metrics, metric_name) is not None
