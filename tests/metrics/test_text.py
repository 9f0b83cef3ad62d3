"""Tests ROUGE and BLEU on scripts with and without spaces between words."""

import math

import pytest
from rouge_score.rouge_scorer import RougeScorer

from framework.data.batch import Batch
from framework.metrics import TextGeneration


def scored(*rows):
    """Add each (prediction, target) as a batch of its own, and evaluate."""
    metric = TextGeneration()
    for prediction, target in rows:
        metric.add({"preds": [prediction]}, Batch([], {"tgts": [target]}))
    return metric.evaluate()


@pytest.mark.parametrize("text", ["The cat sat on the mat.", "今天天气很好。", "Привет, мир", "42"])
def test_the_target_itself_scores_one(text):
    assert scored((text, text)) == pytest.approx(dict.fromkeys(["rouge-1", "rouge-l", "bleu-1", "bleu-4"], 1.0))


@pytest.mark.parametrize("prediction", ["今天天气不好", "今 天 天 气 不 好"])
def test_chinese_is_scored_by_character(prediction):
    bleu_4 = (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    expected = {"rouge-1": 5 / 6, "rouge-l": 5 / 6, "bleu-1": 5 / 6, "bleu-4": bleu_4}
    assert scored((prediction, "今天天气很好")) == pytest.approx(expected)


def test_words_among_chinese_stay_whole():
    assert scored(("我用Python写", "我用Pyramid写"))["rouge-1"] == pytest.approx(3 / 4)


def test_english_rouge_is_the_librarys_own():
    prediction, target = "On the mat, a Cat sat (2 times)!", "The cat sat on the mat_2."
    expected, actual = RougeScorer(["rouge1", "rougeL"]).score(target, prediction), scored((prediction, target))
    assert (actual["rouge-1"], actual["rouge-l"]) == (expected["rouge1"].fmeasure, expected["rougeL"].fmeasure)


def test_an_empty_prediction_counts_against_the_model():
    results = scored(("a b c d", "a b c d"), ("", "e f g h"))
    assert results == pytest.approx({"rouge-1": 0.5, "rouge-l": 0.5, "bleu-1": 1 / math.e, "bleu-4": 1 / math.e})
