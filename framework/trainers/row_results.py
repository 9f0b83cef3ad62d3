"""The results of each validation row by itself, by which bad data can be found."""

from collections.abc import Iterator
from typing import Any

from framework.core import UserError
from framework.core.partial_output import json_line
from framework.trainers.evaluator import Evaluator


def require_row_results(evaluator: Evaluator) -> None:
    """Refuse a loss that has no term for one row."""
    if evaluator.objective.criterion.couples_rows:
        raise UserError("--rows: this loss compares rows with one another, so a row has no loss of its own. Remove it.")


def row_lines(evaluator: Evaluator, model: str | None) -> Iterator[str]:
    """Yield a line of JSON for each row of the evaluation that was kept. In each set, the highest loss comes first."""
    for name, evaluated in evaluator.kept_sets.items():
        lines = []
        # A user's metric may take long to build, or mean nothing for one row.
        build_metrics = evaluator.metric_builder(evaluator.sets[name], with_users=False)
        for row, outputs, results in evaluated.by_row(build_metrics):
            line: dict[str, Any] = {key: value for key, value in {"model": model, "set": name}.items() if value}
            line |= {"row": row.row, "place": row.place}
            line |= {key: value for key, value in results.items() if not evaluator.objective.display.is_detail(key)}
            line["texts"] = [evaluator.objective.data.tokenizer.decode(answer[-1].input_ids) for answer in row.answers]
            for key, source in (("prediction", "preds"), ("target", "tgts")):
                if len(outputs.get(source, ())):
                    line[key] = outputs[source][0]
            lines.append(line)
        lines.sort(key=lambda line: -line.get("loss", -line.get("reward", 0)))
        yield from map(json_line, lines)
