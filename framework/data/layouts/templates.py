"""`dataset.templates`: fields that are written from a row's columns."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError, UndefinedError, meta, nodes

from framework.core import ConfigError, first_line
from framework.data.layouts.template_values import JINJA, template_value
from framework.data.layouts.values import RowError
from framework.data.readers.row import normalize_name

KEY = "dataset.templates"
_SINGLE_BRACES = re.compile(r"(?<![{$])\{\s*([^\W\d][\w -]*?)\s*\}(?!\})")


class FieldTemplates:
    """Writes fields with Jinja templates. A column's own text is never read as a template.

    Args:
        sources: The text of each field's template.

    Attributes:
        columns: The names that the templates read.

    Raises:
        ConfigError: A template does not parse, or has `{name}` where it means `{{ name }}`.
    """

    def __init__(self, sources: Mapping[str, str]) -> None:
        self.sources = dict(sources)
        self.columns: set[str] = set()
        for field, source in self.sources.items():
            try:
                names = _columns_in(JINJA.parse(source))
            except TemplateSyntaxError as error:
                raise ConfigError(
                    f"{KEY}.{field}: it is no Jinja template ({first_line(error)}). Write a column as {{{{ name }}}}, "
                    "with _ for a space in its name."
                ) from None
            if not names and (found := _SINGLE_BRACES.search(source)):
                raise ConfigError(f"{KEY}.{field}: {_needs_double_braces(found[1])}")
            self.columns |= names

    def __getstate__(self) -> dict[str, object]:
        return {"sources": self.sources, "columns": self.columns}  # A compiled template cannot be pickled.

    @cached_property
    def _compiled(self) -> dict[str, Any]:
        return {field: (JINJA.from_string(text), _SINGLE_BRACES.findall(text)) for field, text in self.sources.items()}

    def written(self, columns: Mapping[Any, object]) -> dict[str, str]:
        """Return the fields of a row that has these columns, or raise `RowError`."""
        values = {normalize_name(name): value for name, value in columns.items()} | dict(columns)
        fields = {}
        for field, (template, in_single_braces) in self._compiled.items():
            if mistaken := next((name for name in in_single_braces if name in values), None):
                raise RowError(f"{KEY}.{field}: {_needs_double_braces(mistaken)}")
            try:
                fields[field] = template.render(
                    {name: template_value(values[name]) for name in self.columns & values.keys()}
                )
            except UndefinedError as error:
                present = ", ".join(str(name)[:40] for name in list(columns)[:20])
                raise RowError(
                    f"{KEY}.{field}: {first_line(error)} (the row has: {present}). Correct one of the two."
                ) from None
            except RowError as error:
                raise RowError(f"{KEY}.{field}: {error}. Fill it in, or put it inside {{% if name %}}.") from None
            except (ArithmeticError, LookupError, TemplateError, TypeError, ValueError) as error:
                raise RowError(
                    f"{KEY}.{field}: it fails on this row ({first_line(error)}). Correct one of the two."
                ) from None
        return fields


def _columns_in(template: nodes.Template) -> set[str]:
    """A name of Jinja's own, such as `range`, is a column's unless it is called."""
    called = {call.node.name for call in template.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
    read = {name.name for name in template.find_all(nodes.Name)}
    return meta.find_undeclared_variables(template) | (read & JINJA.globals.keys() - called)


def _needs_double_braces(name: str) -> str:
    return f"{{{name}}} would be trained as it stands. For a column's value, write {{{{ {normalize_name(name)} }}}}."
