"""Brings the many ways to write one answer to one spelling."""

import re
import unicodedata
from collections.abc import Callable

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_FOREIGN_DIGIT = re.compile(r"(?![0-9])\d")
_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}", "-"),
        **dict.fromkeys("\N{ARABIC COMMA}\N{IDEOGRAPHIC COMMA}", ","),
        **dict.fromkeys("\N{RIGHT SINGLE QUOTATION MARK}\N{ARABIC THOUSANDS SEPARATOR}", "'"),
        **dict.fromkeys("\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u2066\u2067\u2068\u2069\ufeff\r"),  # Invisible.
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC PERCENT SIGN}": "%",
        "\N{FRACTION SLASH}": "/",
    }
)
_SYMBOLS = {
    "\N{MULTIPLICATION SIGN}": "times",
    **dict.fromkeys("·⋅", "cdot"),
    **dict(zip("÷π∞±≈≠≤≥", ("div", "pi", "infty", "pm", "approx", "neq", "le", "ge"), strict=True)),
    "\N{UNION}": "cup",
}
_LATEX = str.maketrans({symbol: f" \\{command} " for symbol, command in _SYMBOLS.items()})
_AND_A_HALF = r"(?:and (?:a|one)[ -]half|et demie?|y medi[oa]|e (?:mei[oa]|mezz[oa])|(?:und )?einhalb|\u0441 половиной)"
_PARTS = {"a": 1, "one": 1, "two": 2, "three": 3, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}


def _with_fraction(words: re.Match[str]) -> str:
    _, count, part = words[0].replace("-", " ").removesuffix("s").split()
    return f" {_PARTS[count]}/{_PARTS[part]}"


_REWRITES: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*+>>", ""),  # GSM8K's notes for a calculator.
        (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![A-Za-z])|(?<!\\)\\!", ""),
        (r"(?<!\\)\\(?:[,;: ]|q?quad\b)", " "),
        (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|bf)\s*+\{([^{}]*+)\}", r" \1 "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\{(\w++) ?\\choose ?(\w++)\}", r"\\binom{\1}{\2}"),
        (r"(?<=[\d.])\\(?:bar|overline) ?(?:\{(\d++)\}|(\d))", r"\\overline{\1\2}"),
        (r"(?<=\d) {0,3}([AaPp])\. ?[Mm]\b(?:\.(?! [A-Z]))?", r" \1m"),
        (r"(?<=m) (squared|cubed)\b", lambda power: "^2" if power[1] == "squared" else "^3"),
        (r"\\fbox", r"\\boxed"),
        (r"\{,\}", ","),
        (r"\\%", "%"),
        (r"\^(?:\\circ|\{\\circ\})", "°"),
        (r"√ ?(?:\(([^()]*+)\)|([0-9]++(?:\.[0-9]++)?|[a-z]))", r"\\sqrt{\1\2}"),
        (rf"(?<=\d)((?: [^\W\d]++)??) {_AND_A_HALF}\b", r".5\1"),
        (r"(?<=\d)个半", ".5个"),
        (r"(?<=\d) and (?:a|one|two|three)[ -](?:third|quarter|fourth|fifth)s?\b", _with_fraction),
        (r"(?<![A-Za-z\\])pi(?![A-Za-z])", r"\\pi"),
        (r"[ \t]{2,}|\t", " "),
    )
]
_EMPHASIS = re.compile(r"(?<![A-Za-z0-9)}*_`])(\*{1,3}|_{1,2}|`)(?! )([^*`\n]{1,200}?)(?<! )\1(?![A-Za-z0-9({])")
_FENCE = re.compile(r"^```[a-z]*+$", re.MULTILINE)


def plain_characters(text: str) -> str:
    """Return a text with ASCII for the digits and signs of any script, and for full-width forms."""
    if text.isascii():
        return text.replace("\r", "")
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text)
    text = _SUBSCRIPTS.sub(r"_{\g<0>}", text)
    text = unicodedata.normalize("NFKC", _VULGAR_FRACTION.sub(r" \g<0>", text))
    return _FOREIGN_DIGIT.sub(lambda digit: str(int(digit[0])), text).translate(_CHARACTERS)


def without_emphasis(text: str) -> tuple[str, list[str]]:
    """Return a text without Markdown's marks for emphasis and code, and the phrases that were emphasized."""
    return _EMPHASIS.sub(r"\2", _FENCE.sub("", text)), [match[2] for match in _EMPHASIS.finditer(text)]


def plain_math(text: str) -> str:
    """Return `plain_characters`, with LaTeX for mathematical signs, and without the commands that only set type."""
    text = plain_characters(text).translate(_LATEX)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()
