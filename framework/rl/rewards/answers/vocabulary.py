"""The words, in several languages, that mark an answer, deny it or offer another."""

import re


def _any_of(spaced: str, unspaced: str = "") -> str:
    """Return a pattern for whole words, or for words of scripts without spaces. Bars divide both."""
    return rf"(?:(?<![^\W\d_])(?:{spaced})(?![^\W\d_]){'|' * bool(unspaced)}{unspaced})"


def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_IS = _any_of("is|are|was|be|it's|equals|ist|sind|lautet|est|sont|es|son|è|é|هو|هي|это", "是|为|為|は|은|는")
_ANSWER = _any_of(
    "answers?|antwort|ergebnis|réponse|respuesta|risposta|resposta|antwoord|ответ|الجواب|الإجابة|उत्तर",
    "答案|答え|正解|解答|정답|答",
)
_QUALIFIER = _any_of("finale?|correcte|correcta|to (?:the|this|your) (?:question|problem)|would|should|must|النهائية?")
_OR = _any_of("or|oder|ou|oppure|o|u|или|أو|или же", "或者|或是|或|还是|または|あるいは|それとも|か|또는|아니면")
_DOUBT = _any_of(
    "maybe|perhaps|possibly|(?:could|might|may) (?:also )?be|vielleicht|peut-être|quizás?|tal vez|forse|talvez|ربما",
    "也许|或许|也可能|かもしれ",
)
_NOT = _any_of(
    r"not|never|cannot|\w{2,6}n't|(?:is|are) no|neither|nor|nicht|keine?|pas|no es|no son|non è|não é|не|ليست?|"
    "rather than|instead of|other than|anything but|except|(?:less|more|greater|fewer) than",
    r"不是|不等于|不为|并非|不选|\\neq?(?![a-z])|!=",
)
_FILLER = _any_of(
    "it's|it|is|be|the|answer|think|believe|that|equals?|to|exactly|just|about|even|also|rather|option|"
    "tell|know|say|sure|certain|whether|if|es|ist|sind|gleich|bien|هو",
    "是",
)
_WRONG = _any_of(
    r"(?:is|was|would be) (?:wrong|incorrect|false|not (?:the|it|correct|right))|isn't (?:the|it|correct|right)|"
    "ist (?:falsch|nicht)|est (?:faux|fausse|incorrecte?)|n'est pas|es incorrect[ao]|неверно|خطأ",
    "ではな|ではありま|じゃな|不对|不正确|不是(?:正确)?答案|是错|[이가] 아[니닙]",
)
_GAP = r"[\s,;:.()$\\]*+"

COPULA = _compiled(_IS)
MARKER = _compiled(rf"{_ANSWER}(?: {_QUALIFIER}|[\"'])? ?(?:{_IS} ?:?|[:=]|(?=\n))|####(?=[^\n]{{0,200}}+\Z)|故选|应选")
"""What announces the final answer."""
OR = _compiled(rf"{_OR}|{_DOUBT}")
ALTERNATIVE = _compiled(rf"{_OR}(?:{_GAP}(?:{_FILLER}|{_DOUBT}))*+{_GAP}\Z|{_DOUBT}(?:{_GAP}{_FILLER})*+{_GAP}\Z")
"""The end of a text after which another possible answer follows."""
LIST = _compiled(rf"{_GAP}(?:{_any_of('and|to|und|bis|et|à|y|و|и', '和|到|至|と|から|[~/|-]')}{_GAP})?")
"""All that stands between the items of a list, or the ends of a range."""
NEGATION = _compiled(rf"{_NOT}|{_WRONG}")
DENIAL_BEFORE = _compiled(rf"{_NOT}(?: ?{_FILLER})*+[ :$(\\]*+\Z")
DENIAL_AFTER = _compiled(rf"[ $)\\]*+(?:[^\W\d]{{1,12}}? ?)??{_WRONG}")
CORRECTION = _compiled(
    _any_of("wait|actually|correction|mistake|sorry|oops|korrektur|fehler|erreur", "不对|等等|更正|訂正")
)
_NO_SIGN = r"(?<![\d)])(?<![\d)] )(?<!\bau )(?<!\bdu )(?<!\bal )(?<!lo )(?<!\bo )(?<!\bor )(?<!\bou )(?<!плюс-)"
MINUS = _compiled(rf"{_NO_SIGN}{_any_of('minus|negative|moins|menos|meno|минус', '负|負|零下|マイナス|영하')} ?\Z")
"""The end of a text that makes the next number negative. "8 minus", "au moins" and "plus or minus" do not."""
BELOW_ZERO = _compiled(r" ?(?:° ?[CF]? |[^\W\d]++ ){0,2}(?:below zero|unter null|sous zéro|bajo cero|ниже нуля)")
_OFFER = _any_of(
    "(?:please |just )?let me know|feel free|would you like|do you want|if you(?:'d| would)? (?:like|want|need)|"
    "n'hésite[sz]|avísame|sag mir|дайте знать",
    "如果你?您?需要|如需",
)
CLOSING_OFFER = _compiled(rf"(?<=[.!。\n]) ?{_OFFER}[^.!?。\n\\:=]{{0,200}}+[.!?。]?\Z")
"""A last sentence that offers more help, and whose numbers are no answer."""
SENTENCE_END = re.compile(r"[.!?](?!\S)|[。\n]")
DECIMAL_COMMA_LANGUAGE = _compiled(
    _any_of(
        "ist|sind|und|der|das|wie|viele?|antwort|lautet|ergebnis|kostet|beträgt|est|sont|les|une|combien|réponse|"
        r"respuesta|cuánt[oa]s?|risposta|resposta|quant[oaie]s?|het|een|[\u0430-\u044f]{3,}+|berapa|kaç|ile|hur|hvor",
        "[€¿ąęłśżğşřěůőűđơư]",
    )
)
"""A sign of a language that writes a thousand as 1.000."""
_ALL = _any_of(
    "(?:find|list|give|name|enter|determine|what are) (?:all|every)|list (?:the|of)|separated by|json|roots|zeros|"
    "solutions|alle|lösungen|nullstellen|toutes|racines|todas|raíces|raízes|soluciones|корни|решения",
    "所有|すべて|全て|모든|모두",
)
_ONE_OF_ALL = _any_of(
    "sum|product|how many|number of|one of|any|largest|smallest|greatest|least|summe|somme|suma|сумм[ау]",  # noqa: RUF001
    "之和|的和|多少",
)
ASKS_FOR_SEVERAL = _compiled(rf"(?s)\A(?!.*{_ONE_OF_ALL}).*{_ALL}")
"""A question whose answer is a list."""
ASKED_UNIT = _compiled(r"\b(?:how many|wie viele|combien de|cuánt[oa]s|quant[oaie]s?|сколько) (?:more )?(\w+)")
_PREPOSITION = _any_of(
    "from|in|for|per|after|before|with|over|during|across|among|within|at|on|by|each|every|out of|when|if|"
    "für|nach|mit|pro|aus|pour|en|avec|après|par|dans|con|por|para|em|за|после|из"
)
_MODIFIER = r"[a-z]+ing|the|an?|all|her|his|its|their|these|those|only|just|about|first|next|last|other|les|los|den"
CIRCUMSTANCE = _compiled(rf"(?:{_PREPOSITION} (?:(?:{_MODIFIER}) ){{0,3}}|[分每用] ?)\Z")
"""The end of a text after which a number tells when or how, as in "from selling 9 eggs"."""
CONCLUSION = _compiled(_any_of("so|now|thus|therefore|hence|leaving|donc|entonces", "所以|因此|现在|还剩|=|\\\\approx"))
"""What sets the result of a sentence apart from the numbers that lead to it."""
YES_OR_NO = _compiled("yes|no|true|false|ja|nein|oui|non|sí|да|нет|نعم|لا|是的?|不是|否|はい|いいえ")
