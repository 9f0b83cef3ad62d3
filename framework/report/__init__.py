"""Writes one self-contained HTML page, without scripts, about one run or several."""

from framework.report.writer import write_report

__all__ = ["write_report"]
