"""Warnings before training about settings that will be ignored, and about what would make the model useless."""

import json
import re
import shlex

from framework.config import Config
from framework.core import suggest, warn
from framework.data import Encoder
from framework.models import ClassifierSource
from framework.objectives import Objective

_MARKER = re.compile(r"<\|[^<>|\s]+\|>|<｜[^<>]+｜>|<(?:start|end)_of_\w+>")  # noqa: RUF001
_TASK_HEAD = re.compile(r"For(Sequence|Token)Classification$|ForQuestionAnswering$|ForMultipleChoice$")
_WARMUP = "train.lr_scheduler.options.warmup"


def warn_of_unlikely_settings(given: Config) -> None:
    """Warn of keys that probably mean something else, in a config that does not have its defaults yet."""
    ratio = given.safe_get(f"{_WARMUP}.warmup_ratio")
    if isinstance(ratio, float) and ratio > 0 and given.safe_get(f"{_WARMUP}.warmup_iters") is None:
        warn(
            f"{_WARMUP}.warmup_ratio: it is the factor on the learning rate at the first step, and not the share of "
            "the run that warms up. Set warmup_iters beside it, to a number of steps or to that share."
        )


def warn_before_training(objective: Objective) -> None:
    """Give the warnings that need the tokenizer, the data and the model's config, but no weights."""
    _warn_of_unused_evaluation(objective)
    _warn_of_dropped_head(objective)
    if isinstance(encoder := objective.data.encoder, Encoder) and encoder.tokenizer.chat_template:
        _warn_of_template_options(objective, encoder)
        _warn_of_markers(objective, encoder)


def _warn_of_unused_evaluation(objective: Objective) -> None:
    if objective.data.val:
        return
    defaults = objective.criterion.default_metrics
    defaults = objective.defaults.metrics if defaults is None else defaults
    if chosen := [section.type for section in objective.cfg.evaluation.metrics if section.type not in defaults]:
        warn(
            f"evaluation.metrics: '{chosen[0]}' will not be measured, since there is no validation set. Set "
            "dataset.val or dataset.val_ratio."
        )


def _warn_of_dropped_head(objective: Objective) -> None:
    source = objective.source
    if (
        source.loaded is None
        and not isinstance(source, ClassifierSource)
        and (heads := list(filter(_TASK_HEAD.search, source.config.architectures or [])))
    ):
        warn(
            f"model.name_or_path: '{source.name}' is a {heads[0]}, as a cross-encoder or a reward model is. "
            f"{objective.cfg.train.type} drops its head, so the export will not give its scores. If you need them, "
            "use reward-trainer or reranker-trainer."
        )


def _warn_of_template_options(objective: Objective, encoder: Encoder) -> None:
    template = str(encoder.tokenizer.chat_template).replace("\\n", " ")
    words = set(re.findall(r"[A-Za-z_]\w*", template))
    texts = re.findall(r"""['"](\w+)\\?['"]""", template)
    for name, value in objective.cfg.preprocessor.chat_template_kwargs.items():
        key = f"preprocessor.chat_template_kwargs.{name}"
        if name not in words:
            hint = suggest(name, words)
            warn(f"{key}: the chat template never reads it. {hint if hint.startswith('Did') else 'Remove it.'}")
        elif isinstance(value, str) and value.lower() in ("false", "no", "off") and value not in texts:
            warn(f'{key}: it is the text "{value}", which a template takes for true. Write false, without quotes.')


def _warn_of_markers(objective: Objective, encoder: Encoder) -> None:
    """A model's own template may begin turns with plain text, which the model has learnt. It must not end them so."""
    around_answer, after_answer = encoder.template.text_around_answer
    is_own = objective.cfg.preprocessor.chat_template is None
    tokens = set(encoder.vocabulary.added_tokens.values())
    markers = [marker for marker in _MARKER.findall(after_answer if is_own else around_answer) if marker not in tokens]
    if markers and len(encoder.vocabulary.ids(markers[0])) > 1:
        warn(
            f"preprocessor.chat_template: the tokenizer splits its marker {markers[0]} into pieces, so the model will "
            "write it as text, and may not stop there. Use a template that was made for this tokenizer, or set "
            f"model.new_tokens={shlex.quote(json.dumps(list(dict.fromkeys(markers)), ensure_ascii=False))}."
        )
