"""Fills the page's template. It escapes every value, and the page may load and run nothing."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

import jinja2

from framework import __version__
from framework.core.log import before_and_after, format_metric, is_detail, metrics_of
from framework.report import charts
from framework.report.runs import Run
from framework.report.samples import Samples

MARK = '<meta name="generator" content="Espalier report">'
_MACHINE = "step_seconds", "tokens_per_second", "peak_memory_mib", "mfu"


def render(runs: Sequence[Run], samples: Sequence[Samples]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = format_metric
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    results = [before_and_after(run.lines) for run in runs]
    names = list(dict.fromkeys(name for own in results for name in own))
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    facts = [_facts(run) for run in runs]
    page = template.render(
        version=__version__,
        runs=runs,
        samples=samples,
        facts={name: [own[name] for own in facts] for name in facts[0]},
        results={name: [own.get(name, (None, None)) for own in results] for name in sorted(names, key=is_detail)},
        groups=_charts(runs),
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
        box=charts,
    )
    return page.replace("\0", "\ufffd").encode(errors="backslashreplace").decode()


def _facts(run: Run) -> dict[str, Any]:
    start, steps = run.start, [metrics_of(line) for line in run.steps]
    planned = start.get("max_iters")
    paces = [step["tokens_per_second"] for step in steps if "tokens_per_second" in step]
    seconds = [step["step_seconds"] for step in steps if "step_seconds" in step]
    state = "" if (run.path / "output").is_dir() else ", not finished"
    return {
        "Trainer": run.settings.get("train.type"),
        "Loss": run.settings.get("train.loss.type"),
        "Model": run.settings.get("model.name_or_path"),
        "Trained parameters": f"{start['trained_parameters']:,} of {start['parameters']:,}"
        if "parameters" in start
        else None,
        "Steps": f"{run.last_step:,}" + (f" of {planned:,}" if planned and planned != run.last_step else "") + state,
        "Time in steps": timedelta(seconds=round(sum(seconds) / len(seconds) * run.last_step)) if seconds else None,
        "Tokens a second": f"{median(paces):,.0f}" if paces else None,
        "Ran on": ", ".join(str(start[key]) for key in ("device", "precision", "strategy") if key in start) or None,
        "Rows dropped": f"{run.dropped[0].total():,}",
    }


def _charts(runs: Sequence[Run]) -> dict[str, list[charts.Chart]]:
    groups: dict[str, list[charts.Chart]] = {"Validation": [], "Training": [], "Speed and memory": []}
    for mode, name in sorted(
        dict.fromkeys(key for run in runs for key in run.curves), key=lambda key: is_detail(key[1])
    ):
        group = "Validation" if mode == "eval" else "Speed and memory" if name in _MACHINE else "Training"
        curves = {number: run.curves[mode, name] for number, run in enumerate(runs) if (mode, name) in run.curves}
        groups[group].append(charts.chart(name, curves))
    return {title: drawn for title, drawn in groups.items() if drawn}
