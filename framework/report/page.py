"""Fills in the template `page.html`. Every value is escaped, and the page may load and run nothing."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import TypeVar

import jinja2

from framework import __version__
from framework.core.log import before_and_after, format_metric
from framework.report import charts
from framework.report.confusion import confusions_of
from framework.report.episodes import parts_of
from framework.report.runs import Run
from framework.report.samples import Samples
from framework.report.thumbnails import Thumbnails

# The template has this near its top, which is how a file is recognised as a report.
GENERATOR_TAG = '<meta name="generator" content="Espalier report">'
T = TypeVar("T")
# These metrics of preferences and of embeddings go after the others. The report has no objective to ask.
_SECONDARY_METRICS = re.compile(
    r"logps/|rewards/(chosen|rejected)|_(euclidean|manhattan|dot_product)|\bdim\d+/(?!margin|ndcg|spearman_cosine)"
)
_PERFORMANCE_METRICS = "step_seconds", "rollout_seconds", "tokens_per_second", "peak_memory_mib", "mfu"


def render(runs: Sequence[Run], samples: Sequence[Samples]) -> str:
    """Return the HTML of the report. `samples` has an entry for each run."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["metric"] = format_metric
    environment.filters["parts"] = parts_of
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    results = _side_by_side([before_and_after(run.lines) for run in runs], missing=(None, None))
    settings = _side_by_side([run.settings for run in runs])
    page = template.render(
        version=__version__,
        runs=runs,
        samples=samples,
        thumbnails=[Thumbnails([*run.latest_rollouts, *own.rows]) for run, own in zip(runs, samples, strict=True)],
        overview=_side_by_side([_overview(run) for run in runs]),
        results={name: results[name] for name in sorted(results, key=_is_secondary)},
        confusions=[confusions_of(run) for run in runs],
        chart_groups=_chart_groups(runs),
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
        box=charts,
    )
    # Text from data files may hold NUL characters and lone surrogates, which a UTF-8 page cannot.
    return page.replace("\0", "\ufffd").encode(errors="backslashreplace").decode()


def _side_by_side(columns: Sequence[Mapping[str, T]], missing: T | None = None) -> dict[str, list[T | None]]:
    """Turn a dictionary for each run into a table, with a line for each key and a column for each run."""
    keys = dict.fromkeys(key for column in columns for key in column)
    return {key: [column.get(key, missing) for column in columns] for key in keys}


def _overview(run: Run) -> dict[str, object]:
    """Return the run's column of the page's first table. None stands for what the log does not say."""
    start = run.start_line
    speeds = [value for _, value in run.curves.get(("train", "tokens_per_second"), [])]
    seconds = [value for _, value in run.curves.get(("train", "step_seconds"), [])]
    parameters = f"{start['trained_parameters']:,} of {start['parameters']:,}" if "parameters" in start else None
    return {
        "Trainer": run.settings.get("train.type"),
        "Loss": run.settings.get("train.loss.type"),
        "Model": run.settings.get("model.name_or_path"),
        "Trained parameters": parameters,
        "Steps": _progress(run),
        "Time in steps": timedelta(seconds=round(sum(seconds) / len(seconds) * run.last_step)) if seconds else None,
        "Tokens a second": f"{median(speeds):,.0f}" if speeds else None,
        "Ran on": ", ".join(str(start[key]) for key in ("device", "precision", "strategy") if key in start) or None,
        "Rows dropped": f"{run.dropped.counts.total():,}",
    }


def _progress(run: Run) -> str:
    text = f"{run.last_step:,}"
    planned_steps = run.start_line.get("max_iters")
    if planned_steps and planned_steps != run.last_step:
        text += f" of {planned_steps:,}"
    if not run.is_finished:
        text += ", not finished"
    return text


def _chart_groups(runs: Sequence[Run]) -> dict[str, list[charts.Chart]]:
    """Return a chart for every logged metric, by the heading that it stands under. The main metrics come first."""
    groups: dict[str, list[charts.Chart]] = {"Validation": [], "Training": [], "Speed and memory": []}
    logged = dict.fromkeys(key for run in runs for key in run.curves)
    for mode, name in sorted(logged, key=lambda key: _is_secondary(key[1])):
        if mode == "eval":
            heading = "Validation"
        elif name in _PERFORMANCE_METRICS:
            heading = "Speed and memory"
        else:
            heading = "Training"
        curves = {index: run.curves[mode, name] for index, run in enumerate(runs) if (mode, name) in run.curves}
        groups[heading].append(charts.build_chart(name, curves))
    return {heading: group for heading, group in groups.items() if group}


def _is_secondary(metric_name: str) -> bool:
    return _SECONDARY_METRICS.search(metric_name) is not None
