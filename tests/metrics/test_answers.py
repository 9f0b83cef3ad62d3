"""The metrics that judge answers, against scikit-learn and cases that are worked out."""

import random

import pytest
import torch
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from framework.data import Batch, Example
from framework.metrics import Classification, ExactMatch, ToolCalls


def evaluate(metric, weights, extras=None, **outputs):
    """Add the rows in batches of three."""
    for start in range(0, len(weights), 3):
        rows = [Example(0, "", [], weight=weight) for weight in weights[start : start + 3]]
        metric.add({name: values[start : start + 3] for name, values in outputs.items()} | (extras or {}), Batch(rows))
    return metric.evaluate()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_multi_label", [False, True])
def test_classification_is_scikit_learns(is_multi_label, seed):
    generator = random.Random(seed)
    weights = [generator.choice([0.5, 1, 3]) for _ in range(20)]
    if is_multi_label:  # No row has the class f.
        preds, tgts = ([generator.sample(names, generator.randrange(3)) for _ in weights] for names in ("abcd", "bcde"))
        sides = list(map(MultiLabelBinarizer(classes=list("abcdef")).fit_transform, (tgts, preds)))
    else:
        sides = tgts, preds = [generator.choices(names, k=20) for names in ("bcde", "abcd")]
    options = {"sample_weight": weights, "zero_division": 0}
    expected = {
        f"{kind}_f1": metrics.f1_score(*sides, average=kind, **options) for kind in ("macro", "micro", "weighted")
    }
    expected["accuracy"] = metrics.accuracy_score(*sides, sample_weight=weights)
    expected["macro_precision"] = metrics.precision_score(*sides, average="macro", **options)
    expected["macro_recall"] = metrics.recall_score(*sides, average="macro", **options)
    found = evaluate(Classification(), weights, {"logits": torch.zeros(3, 6)}, preds=preds, tgts=tgts)
    assert found == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("ignore_case", "share"), [(False, 0.4), (True, 0.6)])
def test_an_exact_match_differs_in_nothing_but_outer_space(ignore_case, share):
    outputs = {"preds": [" Paris\n", "paris", "Paris.", ""], "tgts": ["Paris"] * 4}
    assert evaluate(ExactMatch(ignore_case), [2, 1, 1, 1], **outputs) == {"exact_match": pytest.approx(share)}


def calling(*calls):
    functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": functions}


def test_calls_are_compared_as_json_and_in_any_order():
    first, second = ("add", {"a": 1, "b": [2.0]}), ("stop", {})
    text = {"role": "assistant", "content": "Hello"}
    cases = [
        (calling(second, ("add", {"b": [2], "a": 1.0})), calling(first, second)),  # Right.
        (calling(("add", {"a": "1", "b": [2]})), calling(first)),  # The right tool, here and in the next.
        (calling(("add", {"a": True, "b": [2]})), calling(first)),
        (calling(first, first), calling(first)),
        (text, calling(first)),
        (text | {"content": "Hi"}, text),  # Right.
        (calling(second), text),
        (text | {"call_error": "half a call"}, text),
    ]
    turns = [{"reply": reply, "target": target} for reply, target in cases]
    found = evaluate(ToolCalls(), [1] * 4, turns=[turns[index : index + 2] for index in range(0, 8, 2)])
    expected = {"accuracy": 2 / 8, "right_tool": 3 / 5, "right_arguments": 1 / 5, "no_call": 1 / 3, "unreadable": 1 / 8}
    assert found == pytest.approx({f"tool_calls/{name}": value for name, value in expected.items()})
