"""`Secret`, and how credentials are kept out of whatever is stored, shown, tracked or compared."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from framework.core import secret_rules as rules

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler

PLACEHOLDER = "<hidden-secret>"
# A shorter secret is not looked for in messages, where it would also match ordinary words.
_SHORTEST_SEARCHED = 8
_PLAIN_HEADERS = {"accept", "accept-encoding", "accept-language", "content-type", "user-agent"}
# The keys of these mappings are the names of data sets, of fields or of a JSON Schema's properties.
_NAMED_FREELY = "val", "columns", "properties"
_HIDDEN_PART = re.compile(rf"(?<=://){PLACEHOLDER}@|(?<=[?&])[\w.-]{{1,64}}={PLACEHOLDER}&?")
_known: set[str] = set()


class Secret(str):
    """Text that is a credential or holds one. It is the real text to whatever uses it, and its `repr` is not.

    Annotate a component's parameter or a field of `extra_keys` with it if the name does not show that it is secret.
    Once a secret exists, it is hidden in every message of the process.

    Attributes:
        shown: What is stored and shown in its place.
    """

    shown: str
    _spans: list[rules.Span]

    def __new__(cls, text: str, spans: Iterable[rules.Span] | None = None) -> "Secret":
        """Make a secret of all of `text`, or of its parts at `spans`."""
        secret = super().__new__(cls, text)
        secret._spans = spans = [(0, len(text))] if spans is None else list(spans)
        secret.shown = _replaced(text, spans, lambda length: PLACEHOLDER)
        for start, end in spans:
            _remember(text[start:end])
        return secret

    def __getnewargs__(self) -> tuple[str, list[rules.Span]]:  # type: ignore[override]
        return str(self), self._spans

    def __repr__(self) -> str:
        return repr(self.shown)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: "GetCoreSchemaHandler") -> object:
        return handler(str)


def marked(value: object, name: str = "", is_declared: bool = False) -> Any:
    """Return a copy of the setting `name` in which each text that is or holds a credential is a `Secret`.

    With `is_declared`, every text in it is one.
    """
    return _mapped(value, name, is_declared, lambda secret: secret)


def hidden(value: object, name: str = "") -> Any:
    """Return a copy of the setting `name`, or of a whole config, with `PLACEHOLDER` for each credential."""
    return _mapped(value, name, False, lambda secret: secret.shown if isinstance(secret, Secret) else PLACEHOLDER)


def without_secrets(value: object, name: str = "") -> Any:
    """Return a copy of a setting that lacks its credentials, be they real or hidden, as if they were never given."""
    return _without_placeholders(hidden(value, name))


def scrubbed(message: str) -> str:
    """Return a message without the secrets that this process has met, and without those that show by their form."""
    for secret in sorted(_known, key=len, reverse=True):
        message = message.replace(secret, PLACEHOLDER)
    return _replaced(message, rules.spans_in_message(message), lambda length: PLACEHOLDER)


def masked(source: str) -> str:
    """Return JSON or YAML that cannot be parsed with a star for each character of what may be a credential."""
    spans = list(rules.spans_in_source(source))
    for start, end in spans:
        _remember(source[start:end].lstrip("*&!"))  # YAML's errors quote an alias, an anchor or a tag without these.
    return _replaced(source, spans, lambda length: "*" * length)


def hidden_arguments(words: Sequence[str]) -> list[str]:
    """Return the words of a command line with their credentials hidden, also inside an override's JSON."""
    shown = [scrubbed(word) for word in hidden(list(words))]
    return [_replaced(word, rules.spans_in_source(word), lambda length: PLACEHOLDER) for word in shown]


def _mapped(value: object, name: str, is_secret: bool, convert: Callable[[object], object]) -> object:
    """Copy `value`, with `convert` of each credential. `is_secret` says that a setting above it is one as a whole."""
    is_secret = is_secret or rules.names_a_credential(name)
    if isinstance(value, Mapping):
        are_headers = rules.words_of(name)[-1:] == ["headers"]
        return {
            key: _mapped(
                item,
                _name_of_entry(value, str(key), name),
                is_secret or (are_headers and str(key).lower() not in _PLAIN_HEADERS),
                convert,
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_mapped(item, _name_of_item(value, at, name), is_secret, convert) for at, item in enumerate(value)]
    if isinstance(value, Secret) and not is_secret:
        return convert(value)
    if isinstance(value, str) and value and value != PLACEHOLDER:
        if is_secret or rules.is_secret(name, value):
            return convert(Secret(value))
        spans = list(rules.spans_in_setting(value))
        return convert(Secret(value, spans)) if spans else value
    return convert(value) if is_secret and type(value) is int else value


def _name_of_entry(mapping: Mapping[str, object], key: str, name: str) -> str:
    if name in _NAMED_FREELY:
        return ""
    # Headers and variables are also written as {"name": "API_KEY", "value": ...}.
    return str(mapping.get("name", key)) if key == "value" else key


def _name_of_item(items: Sequence[object], index: int, name: str) -> str:
    """An item is named by the flag before it, or by the first item of a pair of a header and its value."""
    before = items[index - 1] if index else None
    if isinstance(before, str) and not str(items[index]).startswith("--"):
        is_flag = re.fullmatch(r"--[\w-]+", before)
        if is_flag or (len(items) == 2 and rules.words_of(name)[-1:] == ["headers"]):
            return before
    return name


def _without_placeholders(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_placeholders(item) for key, item in value.items() if not is_all_hidden(item)}
    if isinstance(value, list):
        return [_without_placeholders(item) for item in value if not is_all_hidden(item)]
    if isinstance(value, str) and PLACEHOLDER in value:
        return _HIDDEN_PART.sub("", value).rstrip("?&").replace(PLACEHOLDER, "")
    return value


def is_all_hidden(value: object) -> bool:
    """Return whether a setting that `hidden` has returned was nothing but secrets."""
    if isinstance(value, dict | list):
        return bool(value) and all(map(is_all_hidden, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == PLACEHOLDER


def _replaced(text: str, spans: Iterable[rules.Span], replacement: Callable[[int], str]) -> str:
    """Return `text` with `replacement` of its length for each span. Spans that overlap count as one."""
    merged: list[list[int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    parts = []
    position = 0
    for start, end in merged:
        parts += [text[position:start], replacement(end - start)]
        position = end
    return "".join([*parts, text[position:]])


def _remember(secret: str) -> None:
    """Note a secret for `scrubbed`, with its part after `user:` or `Bearer`, as messages may spell them."""
    for part in (secret, secret.partition(":")[2], secret.removeprefix("Bearer ").removeprefix("Basic ")):
        if len(part) >= _SHORTEST_SEARCHED and part not in PLACEHOLDER:
            _known.update((part, quote(part, safe="", errors="replace"), unquote(part), json.dumps(part)[1:-1]))
