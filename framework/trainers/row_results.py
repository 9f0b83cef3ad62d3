"""The results of each validation row by itself, by which bad data can be found."""

from collections.abc import Iterator
from typing import Any

from framework.core import UserError
from framework.core.partial_output import json_line
from framework.data.image_records import marked_text, record_of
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
            line["texts"] = [marked_text(evaluator.objective.data.tokenizer, answer[-1]) for answer in row.answers]
            for key, answer in zip(("images", "rejected_images"), row.answers, strict=False):
                if answer[-1].images and (key == "images" or answer[-1].images != row.images):
                    line[key] = list(map(record_of, answer[-1].images))
            for key, source in (("prediction", "preds"), ("target", "tgts")):
                if len(outputs.get(source, ())):
                    line[key] = outputs[source][0]
            lines.append(line)
        lines.sort(key=lambda line: -line.get("loss", -line.get("reward", 0)))
        yield from map(json_line, lines)
