"""Tells when two units cannot be the same. Nothing is converted, and a word that is not listed contradicts none."""

# ruff: noqa: RUF001

import re

CURRENCIES = "$€£¥₹₽₩"
_SPELLINGS = (
    "mm millimeter millimetre 毫米 мм",
    "cm centimeter centimetre zentimeter 厘米 см",
    "m meter metre mètre 米 м метр метра метров",
    "km kilometer kilometre kilomètre 千米 公里 км километр километра километров",
    "inch inches",
    "ft foot feet",
    "yd yard",
    "mi mile",
    "mg milligram мг",
    "g gram gramm gramme 克 г грамм грамма граммов",
    "kg kilogram kilogramm kilo 千克 公斤 кг килограмм килограмма килограммов",
    "ml milliliter millilitre 毫升 мл",
    "l liter litre 升 л литр литра литров",
    "s sec second sekunden seconde 秒 с сек секунды секунд",
    "min minute minuten 分钟 мин минуты минут",
    "h hr hour stunden heure 小时 時間 ч час часа часов",
    "day tage jour 天",
    "week wochen semaine",
    "month monate mois",
    "year jahre",
    "$ dollar usd 美元",
    "cent",
    "₽ руб рубль рубля рублей",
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
_RATES = {"mph": "mi/h", "kph": "km/h", "kmh": "km/h", "kmph": "km/h"}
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
    """Return whether two units differ in a part that is listed in both, such as the h of km/h, or in its power."""
    parts = (_RATES.get(unit.casefold(), unit).split("/") for unit in (first, second))
    return any(_differ(*pair) for pair in zip(*parts, strict=False))


def _differ(first: str, second: str) -> bool:
    """A bare degree may be of any scale of temperature."""
    names, _, powers = zip(*(unit.partition("^") for unit in (first, second)), strict=True)
    listed = set(map(_listed, names))
    if None in listed:
        return False
    may_be_one_scale = _listed("°") in listed and listed & {_listed("°C"), _listed("°F")}
    return (len(listed) > 1 and not may_be_one_scale) or powers[0].strip("{}") != powers[1].strip("{}")


def _listed(unit: str) -> str | None:
    name = unit.casefold().replace(" ", "").lstrip("\\")
    return _UNITS.get(name) or (_UNITS.get(name.removesuffix("s")) if len(name) > 3 else None)
