"""Metrics that compare generated text with its target."""

from collections.abc import Mapping
from statistics import fmean
from types import MappingProxyType
from typing import Any

import regex

from framework.data import Batch
from framework.metrics.base import METRICS, Metric

# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_WORD = regex.compile(rf"{_UNSPACED}|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+", regex.VERSION1)


class _WordTokenizer:
    """Splits text in any script into words for ROUGE.

    The tokenizer of rouge-score drops everything but a to z and digits. On those characters the two agree.
    """

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


@METRICS.register_module(module_name="text-gen-metric")
class TextGeneration(Metric):
    """Reports the mean ROUGE F1 from rouge-score and the corpus BLEU from sacreBLEU, all from 0 to 1."""

    directions = MappingProxyType({"rouge-*": "max", "bleu-*": "max"})
    needs_text = True
    reads = "logps"

    def __init__(self) -> None:
        self.preds: list[str] = []
        self.tgts: list[str] = []

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        self.preds += outputs["preds"]
        self.tgts += outputs["tgts"] if "tgts" in outputs else inputs["tgts"]

    def evaluate(self) -> dict[str, float]:
        from rouge_score.rouge_scorer import RougeScorer
        from sacrebleu.metrics import BLEU

        if not self.preds:
            return {}
        scorer = RougeScorer(["rouge1", "rougeL"], tokenizer=_WordTokenizer())
        rouges = [scorer.score(target, prediction) for target, prediction in zip(self.tgts, self.preds, strict=True)]
        results = {
            "rouge-1": fmean(row["rouge1"].fmeasure for row in rouges),
            "rouge-l": fmean(row["rougeL"].fmeasure for row in rouges),
        }
        has_chinese = any(regex.search(r"\p{Han}", target) for target in self.tgts)
        for order in (1, 4):
            # With `effective_order`, correct answers of fewer than four words do not score 0.
            bleu = BLEU(
                tokenize="zh" if has_chinese else "13a", max_ngram_order=order, effective_order=True, force=True
            )
            results[f"bleu-{order}"] = bleu.corpus_score(self.preds, [self.tgts]).score / 100
        return results
