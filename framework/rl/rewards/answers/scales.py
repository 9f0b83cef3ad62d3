"""The words that multiply the number before them, in the major languages."""

import re
import unicodedata

_WORDS = {
    10: "十 십",
    12: "dozen dozens dutzend douzaine douzaines docena docenas dúzia dúzias dozzine дюжина дюжины дюжин",
    100: "hundred hundreds hundert honderd ratus trăm сотни сотен सौ مئة مائة 百 백 ร้อย",
    10**3: "thousand thousands tausend tsd mille mil mila duizend tusen tusind tuhatta tysiąc tysiące tysięcy tys "
    "tisíc tisíce ezer mii bin ribu nghìn ngàn тысяча тысячи тысячу тысяч тыс тисяча тисячі тисяч тис χιλιάδες "
    "ألف ألفا الف آلاف الاف هزار ہزار אלף אלפים हज़ार हजार হাজার ஆயிரம் 千 천 พัน",
    10**4: "万 萬 만 vạn หมื่น",
    10**5: "lakh lakhs lac lacs लाख লাখ লক্ষ لاکھ லட்சம் แสน",
    10**6: "million millions millionen mio mln millón millon millones milhão milhões milione milioni miljoen miljon "
    "miljoner millioner miljoonaa milion miliony milionów milionů millió milioane milyon juta triệu миллион миллиона "
    "миллионов млн мільйон мільйони мільйонів εκατομμύριο εκατομμύρια مليون ملايين میلیون ملین מיליון मिलियन ล้าน",
    10**7: "crore crores करोड़ करोड कोटी কোটি کروڑ கோடி",
    10**8: "亿 億 억",
    10**9: "billion billions bn milliarde milliarden milliard milliards mrd mld millardo millardos bilhão bilhões "
    "miliardo miliardi miljard miljarder miliard miliardy miliardów milyar miliar tỷ tỉ миллиард миллиарда миллиардов "
    "млрд мільярд мільярди мільярдів مليار مليارات میلیارد ارب מיליארד अरब बिलियन",
    10**12: "trillion trillions billionen billón billones trilhão trilhões trilyon triliun триллион триллиона "
    "триллионов трлн تريليون 兆 조",
}
SCALES = {unicodedata.normalize("NFKC", word): factor for factor, words in _WORDS.items() for word in words.split()}
# Where nothing divides words, these begin others, as in 千米 (kilometre) and 만큼 (as much as).
_ENDS = {"千": "(?![米克瓦卡焦])", "兆": "(?![瓦帕赫字焦])", "만": "(?![큼들약])", "조": "(?![각건합])"}
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\ud7af]")
_LETTER = r"[^\W\d\u3040-\ud7af]|[\u0900-\u0963]"


def one_of(words: dict[str, int]) -> str:
    """Return a pattern for any of these words for numbers, where it is not the start of a longer word."""
    ordered = sorted(words, key=len, reverse=True)
    spaced = "|".join(word for word in ordered if not _UNSPACED.match(word))
    unspaced = "|".join(word + _ENDS.get(word, "") for word in ordered if _UNSPACED.match(word))
    return f"(?i:(?:{spaced})(?!{_LETTER})|{unspaced})"


def is_counted_in(scale: str, question: str) -> bool:
    """Return whether a question uses a word of scale, so that it may ask how many of those there are."""
    if _UNSPACED.match(scale):
        return bool(re.search(rf"(?:[\d(]|多少|几|何|몇|กี่) ?{scale}|{scale}[元円원人]", question))
    return bool(re.search(rf"(?<!\w){scale.removesuffix('s')}(?:s|e[ns])?(?!\w)", question, re.IGNORECASE))
