"""Refuses a chat template that does not suit the config's options or the tokenizer."""

import json
import re
import shlex
from collections.abc import Mapping

from framework.core import ConfigError, suggest
from framework.data.tokens.template import Template

_MARKER = re.compile(
    r"<\|[^<>|\s]+\|?>|<[^<>|\s]+\|>|<｜[^<>]+｜>|<(?:start|end)_of_\w+>|</s>|<[be]os>"  # noqa: RUF001
)


def option_problem(template: Template, options: Mapping[str, object]) -> tuple[str, str] | None:
    """Return the name of the first option that would not do what it says, and why. Return None if all would."""
    if not options or template.variables is None:
        return None
    for name, value in options.items():
        if value is None:  # A table gives each row the keys of all others.
            continue
        if name not in template.variables:
            hint = suggest(name, template.variables)
            return name, f"the chat template never reads it. {hint if hint.startswith('Did') else 'Remove it.'}"
        is_word_for_false = isinstance(value, str) and value.lower() in ("false", "no", "off")
        if is_word_for_false and not re.search(rf"""['"]{value}\\?['"]""", str(template.tokenizer.chat_template)):
            return name, f'it is the text "{value}", which a template takes for true. Write false, without quotes.'
    return None


def check_template(template: Template, is_models_own: bool, new_tokens: list[str]) -> None:
    """Raise `ConfigError` for an option that the template does not read, or a marker that is not one token.

    A model's own template may begin turns with plain text, which the model has learnt. It must not end them so.

    Args:
        template: The run's template, with the config's options.
        is_models_own: Whether it came with the tokenizer.
        new_tokens: The config's `model.new_tokens`.
    """
    if problem := option_problem(template, template.options):
        raise ConfigError("preprocessor.chat_template_kwargs.{}: {}".format(*problem))
    around_answer, after_answer = template.text_around_answer
    found = dict.fromkeys(_MARKER.findall(after_answer if is_models_own else around_answer))
    added = set(template.vocabulary.added_tokens.values())
    if split := [marker for marker in found if marker not in added and len(template.vocabulary.ids(marker)) > 1]:
        setting = shlex.quote(json.dumps([*new_tokens, *split], ensure_ascii=False))
        raise ConfigError(
            f"preprocessor.chat_template: the tokenizer splits its marker {split[0]} into pieces, so the model would "
            "write it as text, and might not stop there. Use a template that was made for this tokenizer, or set "
            f"model.new_tokens={setting}. If the model is an adapter, merge it first with `espalier export`."
        )
