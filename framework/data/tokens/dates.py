"""Fixes the day that a chat template takes for today, so that a row has the same tokens on every day of a run."""

import copy
import datetime
import json
from collections.abc import Mapping

from framework.core import Tokenizer

_CLOCK = "strftime_now"
_DIRECTIVES = [f"%{letter}" for letter in "aAbBcdfHIjmMpSuUVwWxXyYzZ"]


def on_day(tokenizer: Tokenizer, day: datetime.date) -> Tokenizer:
    """Return the tokenizer, or if its template asks for the time, a copy for which it is always the start of `day`."""
    template = tokenizer.chat_template
    if _CLOCK not in str(template):
        return tokenizer
    dated = copy.copy(tokenizer)
    if isinstance(template, Mapping):
        dated.chat_template = {name: _clock_at(day) + text for name, text in template.items()}
    else:
        dated.chat_template = template_on_day(template, day)
    return dated


def template_on_day(template: str, day: datetime.date) -> str:
    """Return a chat template for which it is always the start of `day`."""
    return _clock_at(day) + template if _CLOCK in template else template


def _clock_at(day: datetime.date) -> str:
    """Return a macro to take the place of transformers' clock, since a template can be given no function."""
    values = {directive: day.strftime(directive) for directive in _DIRECTIVES}
    # Not every platform's `strftime` knows these.
    values |= {"%-d": str(day.day), "%-m": str(day.month), "%e": f"{day.day:2}", "%F": day.isoformat()}
    values |= {"%D": day.strftime("%m/%d/%y"), "%T": "00:00:00", "%R": "00:00", "%%": "%"}
    filters = "".join(f" | replace({json.dumps(directive)}, {json.dumps(text)})" for directive, text in values.items())
    return f"{{% macro {_CLOCK}(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"
