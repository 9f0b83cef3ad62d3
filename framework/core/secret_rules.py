"""Tells which settings, and which parts of a text, are credentials."""

import re
from collections.abc import Iterator

Span = tuple[int, int]

# A name that ends with one of these words holds a credential, whatever its value looks like.
_CREDENTIALS = {
    *("apikey", "apitoken", "accesskey", "accesstoken", "authtoken", "secretkey", "privatekey", "auth", "bearer"),
    *("authentication", "authorization", "cookie", "cred", "credential", "jwt", "passphrase", "passwd", "password"),
    *("pwd", "secret", "webhook"),
}
# So does a `key` or a `token` after one of these words.
_OF_SERVICES = {
    *("access", "account", "admin", "anthropic", "api", "app", "auth", "aws", "azure", "bearer", "bot", "client"),
    *("encryption", "github", "hf", "hub", "huggingface", "id", "licence", "license", "master", "modelscope", "oauth"),
    *("openai", "private", "refresh", "secret", "security", "service", "session", "signing", "slack", "ssh"),
    *("subscription", "swanlab", "wandb"),
}
# These stand for a password or a personal access token if they come alone, or after a service or one of `_OF_LOGINS`.
_ABBREVIATIONS = {"pass", "pat", "pw"}
_OF_LOGINS = {"", "database", "db", "gitlab", "login", "mail", "mysql", "postgres", "proxy", "redis", "smtp", "user"}
# After one of these, a `key` is the name of a field or a metric, and a `token` is a piece of text.
_OF_DATA = {
    *("answer", "begin", "bos", "cls", "column", "end", "eos", "eot", "extra", "field", "image", "input", "label"),
    *("loss", "mask", "max", "metric", "min", "new", "no", "num", "output", "pad", "prompt", "sep", "solution", "sort"),
    *("special", "start", "stop", "target", "text", "think", "unk", "yes"),
    *("chosen", "completion", "group", "question", "reference", "rejected", "response", "result", "reward", "score"),
}
# These words may follow the one that decides, as in `api_key_2` or `webhook_url`.
_SUFFIX = re.compile(r"\d+|backup|fallback|primary|secondary|string|url|value")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_PART_OF_FIELD = r"[A-Za-z][a-z]{0,14}(?:\d{1,3}[a-z]?)?"
_FIELD_NAME = re.compile(rf"{_PART_OF_FIELD}(?:[_.](?:{_PART_OF_FIELD}|\d{{1,3}}[a-z]?))*(?:@\d+)?")
_PIECE_OF_TEXT = re.compile(r".{0,6}|.*[\s<>\[\]|].*", re.DOTALL)
_ONLY_IN_QUERIES = {"code", "key", "pass", "sig", "signature", "token"}

# People leave a slash or an at sign in a password unescaped. A number before a slash is a port.
_LOGIN_IN_URL = re.compile(
    r'://(?![^\s/@]*:\d+/)([^\s/:@]{0,64}:[^\s?"]{1,256}|'
    r'[^\s/?#"]{1,2048}|[^\s/:@]{0,64}:[^\s@"]{1,256}(?:@[^\s/?#"]{1,256})?)@'
)
# A login as proxies and curl take it, without a scheme.
_BARE_LOGIN = re.compile(
    r"(?<![^\s=])[\w.-]{1,64}:(?!//)([^\s\"']{1,256})@(?!sha256:)(?=[\w-]+[.:])"
    r"|(?<!\S)(?:-u|--user|--proxy-user)[ =]['\"]?[^\s:]{1,64}:([^\s'\"]{1,256})"
)
# The forms that well-known services give their keys.
_KNOWN_FORM = re.compile(
    r"(?<![\w/-])(sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|xox[a-z]-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+)"
    r"|\bBearer ((?=[\w.~+/=-]{0,64}\d)[\w.~+/=-]{8,})"
    r"|(?:hooks\.slack\.com/services|discord\.com/api/webhooks|/bot/v2/hook)/([\w/-]+)"
    r"|/bot(\d+:[\w-]{20,})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([\w\s+/=]+)"
)
_NAME = r"(?<![\w-])([\w-]{1,64})"
# For each kind of text, what leads up to a named value, and the value.
_QUERY = re.compile(r"[?&]([\w.-]{1,64})="), re.compile(r"[^\s&#'\")]{1,4096}")
_ASSIGNMENT = re.compile(rf"{_NAME}=['\"]?"), re.compile(r"[^\s&;'\"]{1,4096}")
_FLAG = re.compile(r"(?<!\S)--([\w-]{1,64}) +(?!-)['\"]?"), re.compile(r"[^\s'\"]{1,4096}")
_HEADER = re.compile(r"^([A-Z][a-z]+|\w+(?:-\w+)+): *"), re.compile(r".{1,4096}$")
_JSON_MEMBER = re.compile(r"['\"]([\w-]{1,64})['\"] *: *['\"]"), re.compile(r"[^'\"]{1,4096}")
_SOURCE = re.compile(rf"{_NAME}['\"]?[\s:=]+['\"]?"), re.compile(r"[^'\"\n]{1,4096}")


def words_of(name: str) -> list[str]:
    """Split a name such as `api_key`, `X-Api-Key` or `apiKey` into its words, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def names_a_credential(name: str) -> bool:
    """Return whether `name` alone shows that its value, and all that is under it, is secret."""
    qualifier, last = _deciding_words(name)
    return last in _CREDENTIALS or (last in ("key", "token") and qualifier in _OF_SERVICES)


def is_secret(name: str, value: str) -> bool:
    """Return whether the text `value` of a setting called `name` is a credential.

    Where the name leaves it open, as `key` or `judge_token` do, it is one unless it looks like a field or a token.
    """
    if names_a_credential(name):
        return True
    qualifier, last = _deciding_words(name)
    if last in _ABBREVIATIONS:
        return qualifier in _OF_LOGINS or qualifier in _OF_SERVICES
    if qualifier in _OF_DATA or last not in ("key", "token"):
        return False
    return not (_FIELD_NAME if last == "key" else _PIECE_OF_TEXT).fullmatch(value)


def spans_in_message(text: str) -> Iterator[Span]:
    """Yield the parts of any text that are credentials: in URLs, or of a well-known form."""
    for pattern in (_LOGIN_IN_URL, _KNOWN_FORM):
        yield from (match.span(match.lastindex or 0) for match in pattern.finditer(text))
    yield from _named_spans(text, *_QUERY)


def spans_in_setting(text: str) -> Iterator[Span]:
    """Yield the credentials in a setting's text, which may also be a command, a header or a connection string."""
    yield from spans_in_message(text)
    if "{%" not in text and "{{" not in text:  # A template assigns to its own variables.
        yield from (match.span(match.lastindex or 0) for match in _BARE_LOGIN.finditer(text))
        for patterns in (_ASSIGNMENT, _FLAG, _HEADER, _JSON_MEMBER):
            yield from _named_spans(text, *patterns)


def spans_in_source(text: str) -> Iterator[Span]:
    """Yield what may be credentials in JSON or YAML that cannot be parsed."""
    yield from spans_in_setting(text)
    yield from _named_spans(text, *_SOURCE)


def _named_spans(text: str, lead: re.Pattern[str], value: re.Pattern[str]) -> Iterator[Span]:
    for named in lead.finditer(text):
        if found := value.match(text, named.end()):
            is_in_query = named[0][0] in "?&" and _deciding_words(named[1])[1] in _ONLY_IN_QUERIES
            if is_in_query or is_secret(named[1], found[0]):
                yield found.span()


def _deciding_words(name: str) -> tuple[str, str]:
    """Return the word of a name that says what it is, in the singular, and before that the one that qualifies it."""
    words = ["", "", *words_of(name)]
    while _SUFFIX.fullmatch(words[-1]):
        words.pop()
    return words[-2], words[-1].removesuffix("s") if words[-1] != "pass" else "pass"
