"""Tells when two units cannot be the same. Nothing is converted, and a word that is not listed contradicts none."""

import re

CURRENCIES = "$€£¥₹₽₩"
_SPELLINGS = (
    "mm millimeter millimetre 毫米",
    "cm centimeter centimetre zentimeter 厘米",
    "m meter metre mètre 米",
    "km kilometer kilometre kilomètre 千米 公里",
    "inch inches",
    "ft foot feet",
    "yd yard",
    "mi mile",
    "mg milligram",
    "g gram gramm gramme 克",
    "kg kilogram kilogramm kilo 千克 公斤",
    "ml milliliter millilitre 毫升",
    "l liter litre 升",
    "s sec second sekunden seconde 秒",
    "min minute minuten 分钟",
    "h hr hour stunden heure 小时 時間",
    "day tage jour 天",
    "week wochen semaine",
    "month monate mois",
    "year jahre",
    "$ dollar usd 美元",
    "cent",
    "€ euro eur 欧元",
    "£ gbp",
    "¥ 元 円 yen yuan",
    "rad radian",
    "° degree",
    "°c celsius",
    "°f fahrenheit",
    "am a.m",
    "pm p.m",
)
_UNITS = {name: spellings for spellings in _SPELLINGS for name in spellings.split()}
UNIT = re.compile(
    r"(?:a\.m|p\.m|° ?[CF]?|[€£¥₹₽₩]|\\\$|[^\W\d_]++(?:/[^\W\d_]++)?)(?: ?\^(?:-?\d|\{-?\d\}))?", re.IGNORECASE
)
"""One word or sign that may follow a number."""


def is_known(unit: str) -> bool:
    """Return whether a word or sign is one of the listed units."""
    return _listed(unit) is not None


def is_named_in(unit: str, text: str) -> bool:
    """Return whether a text has a listed unit in any spelling. One letter counts only after a number and a space."""
    words = re.findall(r"[A-Za-zè]{2,}|(?<=\d )[A-Za-z]\b|[^\W\dA-Za-z]", text)
    return _listed(unit) in set(map(_listed, words)) - {None}


def contradict(first: str, second: str) -> bool:
    """Return whether both units are listed, and differ. A bare degree may be of any scale of temperature."""
    listed = {_listed(first), _listed(second)} - {None}
    may_be_one_scale = _listed("°") in listed and listed & {_listed("°C"), _listed("°F")}
    return len(listed) > 1 and not may_be_one_scale


def _listed(unit: str) -> str | None:
    name = unit.casefold().replace(" ", "").lstrip("\\")
    return _UNITS.get(name) or (_UNITS.get(name.removesuffix("s")) if len(name) > 3 else None)
