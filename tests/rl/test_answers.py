"""How `math` and `exact-match` judge answers as models write them. The tables are model-labelled."""
# ruff: noqa: RUF001

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from framework.rl.rewards.answers import formulas
from framework.rl.rewards.base import build_reward

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k_train.jsonl"
PEARS = "A crate holds 6 rows of 7 pears. How many pears is 6 * 7?"

# A solution, the answers that are right, and those that are wrong.
PLAIN = {
    "markdown": (
        "42",
        ["**42**", "*42*", "`42`", "__42__", "**Answer:** 42", "The answer is **42**.", "### Answer\n\n42", "42!"],
        ["**41**", "**420**", "**-42**", "4.2", "", "42x", "I do not know."],
    ),
    "marks": (
        "42",
        [
            r"$\boxed{42}$",
            "\\[\n\\boxed{42}\n\\]",
            r"\boxed{\textbf{42}}",
            r"\boxed{x = 42}",
            r"\boxed{42 \text{ pears}}",
            r"So \(42\) pears.",
            r"<answer>It is \boxed{42}</answer>",
            "<answer> 42 </answer> 7",
            "6 * 7 = 42\n#### 42",
            r"There are \boxed{6} rows, so the crate holds \boxed{42}.",
            r"\boxed{41}. Wait, \boxed{42}.",
            r"\boxed{42}, that is \boxed{42}",
            "```\n42\n```",
        ],
        [r"\boxed{42", r"\boxed{}", r"42, so \boxed{41}", r"\boxed{x > 42}", r"42 \boxed{\text{none}}"],
    ),
    "prose": (
        "42",
        [
            "There are 42 pears in 6 rows.",
            "The answer is 42 because there are 6 rows of 7.",
            "The answer is 6 rows × 7 pears = 42 pears.",
            "The crate holds **42** pears, in 3 layers.",
            "42 pears (3 boxes of 14)",
            "He has 42 pears after the 2nd stop.",
            "Sam knows 40 + 2 = 42 digits of pi.",
            "On day 3, 42 pears remain.",
            "5 * 7 = 35\n35 + 7 = 42",
            "1. Count the rows.\n2. Multiply: 6 x 7 = 42",
            "The answer is 41. Wait, it is 42.",
            "It is 42, not 41.",
            "Not 41 but 42.",
            "42.0 or 42",
            "forty-two",
            "The answer is forty two pears.",
        ],
        ["6 * 7", "6 × 7", "It is 42. No, 41.", "The answer is 42. Wait, it is 41.", "42 million", "forty", "42 = 41"],
    ),
    "hedges": (
        "42",
        [],
        [
            *("41 or 42", "42 or 41", "41, 42", "42, 41", "41 42", "41\n42", "40, 41, 42", "41-42", "41 to 42"),
            *("The answer is 42 or 43.", "It is 42, or maybe 41.", "It is 41. Or perhaps 42.", "between 41 and 42"),
            *("The answer is 42. It could also be 41.", "41 pears or 42 pears", "x = 41 or x = 42", "7 or 42"),
            *(r"\boxed{41} or \boxed{42}", r"\boxed{41} \boxed{42}", r"\boxed{41, 42}", r"\boxed{42} or 41"),
            *(r"\boxed{42 \text{ or } 41}", "<answer>41</answer><answer>42</answer>", "**41** or **42**"),
            *("41或42", "41 oder 42", "41 ou 42", "41か42です", "٤١ أو ٤٢"),
        ],
    ),
    "denials": (
        "42",
        [],
        [
            *("not 42", "The answer is not 42.", "It isn't 42", "I don't think it's 42", "42 is wrong.", "x ≠ 42"),
            *(r"It is not \boxed{42}.", r"\boxed{\text{not } 42}", "6 * 7 = 42. But it is not 42.", "less than 42"),
            *("I can't tell whether it is 42", "I'm not sure if it is 42."),
            *("答案不是42", "42ではありません", "Es ist nicht 42.", "Ce n'est pas 42.", "ليس ٤٢", "not forty-two"),
        ],
    ),
    "scripts": (
        "42",
        [
            *(
                "答案是42。",
                "答案：４２",
                "一共有42个梨。",
                "答案是**42**个",
                "答えは４２個です。",
                "四十二",
                "答案是四十二个",
            ),
            *("Die Antwort lautet 42.", "La réponse est 42 poires.", "الجواب هو ٤٢", "۴۲", "४२", "Ответ: 42", "42개"),
        ],
        ["答案是41。", "٤١", "４２０", "四十", "42万", "4²"],
    ),
    "grouping": (
        "2500",
        ["2,500", "2500.0", "2 500", "2\u202f500", "2'500", r"2{,}500", r"2\,500", "Es sind 2.500 Birnen.", "2.5e3"],
        ["2.500", "2,50", "25,00", "2,5000", "2500.01", "2499.99999"],
    ),
    "a table's float": ("2500.0", ["2500", "2,500", "$2,500.00", "二千五百"], ["250", "25000"]),
    "a table's grouping": ("2,500", ["2500", "2500.0"], ["2.5", "2", "500", "2, 500"]),
    "decimal comma": (3.5, ["3,5", "Es sind 3,5 kg.", "3,50 €", "٣٫٥", "7/2", "3 1/2", "3½", r"3\frac12"], ["35", "3"]),
    "both signs": ("1.234,56", ["1234.56", "1,234.56", "1 234,56"], ["1.23456", "1234.57"]),
    "scales": (35000, ["3.5万", "3万5千", "三万五千", "35 thousand", "thirty-five thousand"], ["3.5", "35"]),
    "signs": (-5, ["-5", "−5", "It is -5 °C.", "-$5", "$-5$", "温度是-5度", "x = -5"], ["5", "+5"]),
    "money": ("$18", ["18", r"\$18.00", "18 dollars", r"\boxed{\$18}", "She had $20 and now has $18."], ["€18", "$19"]),
    "units": ("5 km", ["5", "5km", "5 kilometres", r"\boxed{5\,\mathrm{km}}", "5公里"], ["5 m", "5m", "5 kg", "6 km"]),
    "angle": ("90°", ["90 degrees", "90°", "90"], ["90 radians"]),
    "temperature": ("5°C", ["5 degrees", "5°", "5 degrees Celsius"], ["5°F"]),
    "areas": (12, ["12 m²", "12 cm^2", r"$12 \text{ cm}^2$", r"\boxed{12^\circ}", "It is 12 m/s."], ["2", "12 + x"]),
    "percent": ("25%", ["25", "25 %", "0.25", r"25\%", "25 percent", "1/4", "２５％"], ["0.25%", "2.5", "2500"]),
    "share": (0.25, ["25%", ".25", r"\dfrac{1}{4}"], ["25", "0.2501", "1/0"]),
    "integers": (10**20, [f"{10**20:,}", "1e20"], [str(10**20 + 1), f"{10**20}.5"]),
    "cents": ("123456.78", ["123,456.78", "123456.780"], ["123456.79"]),
    "rounding": ("1/3", ["0.333333", "2/6", "≈ 0.33333333"], ["0.33", "333333/1000000"]),
    "noise": (0.1 + 0.2, ["0.3"], ["0.3001"]),
    "huge": (
        r"About $\boxed{5.2e31}$ grams.",
        [r"\boxed{5.2 \times 10^{31}}", "5.2×10³¹ g", "5.2E+31"],
        ["7", "5.2e30"],
    ),
    "tiny": (3.2e-19, [r"3.2 \cdot 10^{-19} C", "3,2e-19", "It is 3.2 x 10^-19."], [r"9.4 \times 10^{-31}", "0"]),
    "vast": ("1, 2", [], ["21e9999", "9" * 5000]),
    "zero": (0, ["0", "0.0", "-0", "zero"], ["1e-30", ""]),
    "one": (1, ["one"], ["No one knows.", "我不知道一切"]),
    "yes": (
        "yes",
        ["yes", "Yes.", "**Yes**", r"\boxed{\text{Yes}}", "Yes, 7 is a prime.", "The answer is yes."],
        ["no", "sey", "yes or no", "Yes. No.", "Yes, or maybe not.", "not yes", "eyes", r"\boxed{no} \boxed{yes}"],
    ),
    "tea": (
        "tea",
        ["Tea", "The drink is tea.", "She drinks **tea** daily.", "<answer>tea</answer>"],
        ["eat", r"\boxed{eat}", "It is not tea.", "tea, coffee", "It is tea or coffee.", "coffee\ntea", "green tea"],
    ),
    "city": ("东京", ["东京。", "答案是东京", "首都是东京。"], ["京东", "不是东京", "东京或大阪"]),
    "truth": (True, ["true", "Yes."], ["false", "1"]),
    "date": ("2024-01-05", ["The date is 2024-01-05."], ["2024-05-01", "2018"]),
    "time": ("4:30", ["It is 4:30.", "04:30"], ["2:15", "30"]),
    "choice": (
        "B",
        ["B", "b", "(B)", "B) 42", "**B.** Paris", r"\boxed{\text{(B)}}", "I think B is right.", "答案：Ｂ", "故选B"],
        ["A", "A or B", "B, C", "not B", "The answer is C, since B is too small.", "A) 1 B) 2", "Berlin", "AB"],
    ),
    "name": ("CO2", ["It is CO2.", "CO2"], ["O2", "2"]),
    "third": ("1/3", [r"0.\overline{3}", "三分之一", '{"answer": "1/3"}'], [r"0.\overline{31}", "三分之二"]),
    "product": (
        2,
        ["2 N", "Answer: 6/3 = 2.\nSo 2 are left."],
        ["2ab", "2xyz", "abc + 2", "Answer: 1+1 = 2. Add 1: 3."],
    ),
    "object": (
        {"area": 12, "ok": True},
        ['{"ok": true, "area": 12.0}', '```json\n{"area":12,"ok":true}\n```'],
        ["{'area': 12, 'ok': True}", '{"area": 12, "ok": 1}', '{"area": 12}', "12"],
    ),
}
FORMULAS = {
    "root": (r"2\sqrt{3}", [r"\sqrt{12}", "2√3", "3.464102", r"It is $2\sqrt3$ cm.", "2*sqrt(3)"], ["2", "3", "3.46"]),
    "pi": (r"\frac{\pi}{2}", ["π/2", "The answer is pi/2.", r"0.5\pi"], [r"\pi", "2"]),
    "power": (1024, ["2^{10}", "2**10", r"\boxed{4^5}"], ["2^{10} + 10^{-60}", "9^{9^9}", "10^{10^{10}}", "(10^9)!"]),
    "polynomial": ("x^2+2x+1", ["(x+1)^2", "x² + 2x + 1", "It is $(x + 1)^2$."], ["(x-1)^2", "1"]),
    "roots": ("1, -2", ["-2, 1", "x = 1 or x = -2", r"\boxed{1} and \boxed{-2}"], ["1", "-2", "1, -2, 3"]),
    "pair": (r"\left(3, \frac{1}{2}\right)", ["(3, 0.5)", "The point is (3, 1/2)."], ["(0.5, 3)", "3"]),
    "interval": (r"[0, \infty)", [r"\boxed{[0,\infty)}", "[0, ∞)"], [r"(0, \infty)"]),
    "equation": ("y = 2x + 1", ["y = 1 + 2x"], ["y = 2x", "1"]),
    "variable": ("x = 3", ["3", "x=3.0"], ["y = 3"]),
    "tiny root": (r"\sqrt{2} \times 10^{-20}", ["1.414214e-20"], ["2e-20", r"\sqrt{3} \times 10^{-20}", "0"]),
    "tiny pair": ("(1e-9, 2)", ["(0.000000001, 2)"], ["(3e-9, 2)", "(0.000000003, 2)"]),
    "matrix": (
        r"\begin{pmatrix} 1 \\ 1/2 \end{pmatrix}",
        [r"\boxed{\begin{bmatrix} 1 \\ 0.5 \end{bmatrix}}"],
        [r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}"],
    ),
}
EXACT = {
    "word": ("Oslo", ["**Oslo**", "Oslo.", "Ｏｓｌｏ", r"\boxed{Oslo}"], ["oslo", "Oslo or Bergen", "It is Oslo", ""]),
    "typeset": ("Paris", [r"\boxed{\text{Paris}}", r"$\boxed{\textbf{Paris}}$"], [r"\boxed{\text{Lyon}}"]),
    "full stops": ("दिल्ली", ["दिल्ली।"], ["दिल्ली?"]),
    "list as text": ('["Paris", "City of Paris"]', ["Paris"], ["City"]),
    "accent": ("café", ["cafe\u0301"], ["cafe"]),
    "a table's float": ("2500.0", ["2500", "2,500", "٢٥٠٠"], ["2500.5", "25000"]),
    "a table's grouping": ("2,500", ["2500"], ["2.5", "2.500"]),
    "number": (2500, ["2,500", "2500.0", "**2500**"], ["2501", "2500%", "2500 or 1"]),
    "names": (["007", "3.10"], ["007", "3.10"], ["7", "3.1"]),
    "worked": ("48 + 24 = 72\n#### 72", ["72"], ["24"]),
    "object": ({"area": 12, "unit": None}, ['{"area": 12}', '{"unit": null,\n"area": 12}'], ["{'area': 12}", "{}"]),
    "object as text": ('{"a": 1, "b": [2]}', ['{"b":[2],"a":1}'], ['{"a": 1, "b": [3]}']),
    "list": ([{"a": 1}, {"a": 2}], ['[{"a": 1}, {"a": 2}]'], ['{"a": 2}', '[{"a": 2}, {"a": 1}]']),
}


def scores(name, answers, solution, question=PEARS):
    count = len(answers)
    return build_reward({"type": name})(completions=answers, solution=[solution] * count, prompts=[question] * count)


def misjudged(name, solution, right, wrong):
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    given = scores(name, list(expected), solution)
    return {answer: score for answer, score in zip(expected, given, strict=True) if score != expected[answer]}


@pytest.mark.slow_except("markdown", "scripts", "grouping", "yes", "tea", "choice")
@pytest.mark.parametrize("case", PLAIN)
def test_math_reads_answers_as_models_write_them(case):
    assert misjudged("math", *PLAIN[case]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("case", FORMULAS)
def test_math_compares_formulas_by_their_meaning(case):
    assert misjudged("math", *FORMULAS[case]) == {}


@pytest.mark.parametrize("case", EXACT)
def test_exact_match_forgives_only_the_wrapping(case):
    assert misjudged("exact-match", *EXACT[case]) == {}


OPTIONS = "Which? A. 3 B. 4 C. 5 D. 1"
AMC = r"What is 2+3? $\textbf{(A)}\ 4 \qquad\textbf{(B)}\ 5 \qquad\textbf{(C)}\ 6 \qquad\textbf{(D)}\ 7$"
# A question, its solution, the answers that are right, and those that are wrong.
ASKED = [
    *(
        (
            question,
            solution,
            [r"\boxed{B}", r"\boxed{(B)}", r"\boxed{5}", r"\boxed{\textbf{(B)}\ 5}"],
            [r"\boxed{C}", r"\boxed{6}", r"\boxed{\textbf{(C)}\ 5}", r"\boxed{(B) 6}", r"\boxed{B} or \boxed{C}"],
        )
        for question in (AMC, "What is 2+3?\nA. 4\nB. 5\nC. 6\nD. 7")
        for solution in (r"So $\boxed{\textbf{(B)}\ 5}$.", r"$\boxed{\textbf{(B) }5}$", r"\boxed{B: 5}", "5", "B")
    ),
    ("What is 2+3?", r"$\boxed{\textbf{(B)}\ 5}$", [r"\boxed{5}"], [r"\boxed{6}", r"\boxed{(B) 6}"]),
    ("?", r"(-\infty, 2]", [r"\boxed{x \le 2}", r"\boxed{2 \geq x}"], [r"\boxed{x < 2}", r"\boxed{x \ge 2}", "2"]),
    ("Who wins, with what?", r"\boxed{A: 5}", [r"\boxed{A: 5}"], [r"\boxed{A}", r"\boxed{5}", r"\boxed{B: 5}"]),
    ("?", "[2, 5)", [r"\boxed{2 \le x < 5}", r"\boxed{5 > x \ge 2}"], [r"\boxed{2 < x \le 5}", r"\boxed{2 \le x}"]),
    ("?", r"a \geqslant 1", [r"\boxed{[1,+\infty)}"], [r"\boxed{(1,+\infty)}"]),
    ("?", r"(-\infty,1)\cup(3,\infty)", [r"\boxed{x<1 \text{ or } x>3}"], [r"\boxed{x<1}", r"\boxed{1<x<3}"]),
    ("Solve the inequality.", "(1,3)", [r"\boxed{1<x<3}"], [r"\boxed{1<x<4}"]),
    ("Find the point.", "(1,3)", [r"\boxed{(1, 3)}"], [r"\boxed{1<x<3}"]),
    (
        "(1) Find a. (2) Find b.",
        "(1) We get $a=\\boxed{2}$.\n\n(2) Then we get $b=\\boxed{5}$.",
        [r"\boxed{a=2, b=5}", r"\boxed{b=5, a=2}", r"(1) \boxed{2} (2) \boxed{5}"],
        [r"(1) \boxed{9} (2) \boxed{5}", r"\boxed{5}", r"\boxed{a=5, b=2}", r"\boxed{b=2, a=5}", r"\boxed{5, 2}"],
    ),
    (
        "?",
        r"2\sqrt{3}",
        [r"The answer is $2\sqrt{3} \approx 3.46$.", r"\boxed{\sqrt{12} \approx 3.5}"],
        [r"\boxed{2\sqrt{3} \approx 5.20}", r"\boxed{3\sqrt{2} \approx 3.46}", "3.46"],
    ),
    ("?", r"\frac13", [r"\boxed{\frac13 \approx 0.33}"], [r"\boxed{0.33}"]),
    (
        "?",
        "34",
        ["First \\boxed{17}, then double.\n\nAnswer: 34", r"\boxed{34}. If order mattered, the answer is 68."],
        ["First \\boxed{34}. Wait, wrong.\n\nAnswer: 35", r"\boxed{34}. No, that is wrong.", "\\boxed{34}\nAnswer: 35"],
    ),
    ("Find all roots.", "-2,1", [r"\boxed{-2, 1}", r"\boxed{1,-2}", "-2,1"], [r"\boxed{-2.1}", "1"]),
    ("Solve it.", "1,2", [r"\boxed{2,1}", "x = 1 or x = 2"], [r"\boxed{1.2}", "Es ist 1.2", "12"]),
    ("Find all roots.", "1.2", ["1.2"], [r"\boxed{1,2}"]),
    ("Wie viel kostet es?", "1,2", ["1.2", "1,20 €"], ["2,1", "1, 2"]),
    ("Найдите все корни.", "1,2", [r"\boxed{1,2}"], ["1.2", "2, 1"]),
    ("Find all roots.", '["2", "3"]', ["3, 2", '["2","3"]'], ["2", "2.3"]),
    ("Name a prime below 4.", '["2", "3"]', ["2", r"\boxed{3}"], ["1", "2 or 4"]),
    (
        "How many dollars does she make?",
        "18",
        ["She makes $18 from selling 9 eggs.", "She makes $18 in 7 days.", "She sells 9 eggs for 18 dollars."],
        ["She makes $20 from selling 18 eggs.", "She makes $20 in 18 days.", "Ann makes $20 while Bo makes $18."],
    ),
    (
        OPTIONS,
        "B",
        [
            *("**B**\n\nExplanation: A is 3, and C is 5.", "Option B is correct because A is too small.", "Answer: b"),
            *("B\n\nA is too small.", "The correct option is B. Option A is wrong.", "4", r"\boxed{4}", "B. 4"),
        ],
        [
            *("**C**\n\nExplanation: B is 4, which is too small.", "B\n\nC", "B\n\nNo, it is C.", "Answer: b or c"),
            *("A is correct. B is correct.", "B\n\nB is wrong.", "1", "C. 4", "3 or 4", "A or B is correct."),
        ],
    ),
    ("How much?", "18", ["By selling the remaining 9 eggs at $2 each, she makes $18."], ["In all he has 9 to her 18."]),
    (OPTIONS, "A", ["Answer: a"], ["The answer is a prime, so D."]),
    (OPTIONS, "4", ["B", "4", "B. 4"], ["A", "C. 4"]),
    ("多选题", "AC", [r"\boxed{A, C}", "答案是A、C", "答案：AC", "A and C"], ["A", "ABC", "A or C", "A, B, C"]),
    ("?", "12", ["12 miles", "12 bins"], ["12 тысяч", "Son 12 mil.", "12 juta", "12 triệu", "$12M", "12 آلاف"]),
    ("How much milk?", "12", [], ["12 mil"]),
    ("몇 개?", "30000", ["정답은 3만 개입니다.", "30 тыс.", "30 mila", "3 หมื่น"], ["3개"]),
    ("몇 개를 만들까?", "3", ["3개"], ["3만 개"]),
    ("कितने?", "200000", ["उत्तर 2 लाख है।", "2 lakh"], ["2 करोड़"]),
    ("?", r"2\sqrt{3}", ["The answer is 2√3."], ["The answer is 2√3.5."]),
    ("?", "1011_2", [r"\boxed{1011_{2}}", "1011₂"], [r"\boxed{1011_3}", "1010_2"]),
    ("?", r"\frac{1}{2}", ["50%"], [r"\boxed{0.5\%}"]),
    ("What percent?", "0.5", ["0.5%"], []),
    ("?", "5", [], ["The answer is 5 and a half.", "5 hours and a half", "5 et demi", "5 and three quarters"]),
    ("?", "5.5", ["The answer is 5 and a half."], []),
    ("Simplify m + m.", "2m", [r"\boxed{2m}"], ["2", r"\boxed{2}"]),
    ("How many metres?", "2m", ["2", "2 metres"], ["2 km"]),
    ("Which road?", "Route 66", ["It is Route 66.", "route 66"], ["66", "Highway 66"]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("question", "solution", "right", "wrong"), ASKED)
def test_math_reads_an_answer_in_the_light_of_its_question(question, solution, right, wrong):
    answers = right + wrong
    given = scores("math", answers, solution, question)
    assert [answer for answer, score in zip(answers, given, strict=True) if score] == right


def test_exact_match_knows_options_and_turkish_capitals():
    assert scores("exact-match", ["B", "4", "B. 4", "1", "C. 4"], "B", OPTIONS) == [1, 1, 1, 0, 0]
    judge = build_reward({"type": "exact-match", "ignore_case": True})
    assert judge(completions=["izmir", "ısparta", "sik"], solution=["İzmir", "Isparta", "sık"]) == [1, 1, 0]


def test_the_question_tells_the_scale_and_the_language():
    assert scores("math", ["3 million", "4 million"], 3, "How many million people live there?") == [1, 0]
    assert scores("math", ["2.500", "2.400"], 2500, "Wie viele Birnen sind es?") == [1, 0]


def test_plain_numbers_never_wait_for_math_verify(monkeypatch):
    monkeypatch.setattr(formulas, "_WORKER", None)
    assert scores("math", ["So 1,250 it is.", r"\boxed{\frac{2500}{2}}", "1251", "x7", "1 or 2"], 1250) == [
        1,
        1,
        0,
        0,
        0,
    ]


PIECES = [" ", "\n", "9", "9^", "1,", "1 ", "1.", "(", "{", "$", "*", "**a ", "_a", "`", "\\", "\\(", "\\[", "a", "A "]
PIECES += [
    "\\boxed{",
    "\\boxed{1} ",
    "<answer>",
    "<<",
    "\\text{",
    "answer is ",
    "not ",
    "or ",
    "####",
    "十",
    "1 or ",
    "is ",
]


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["math", "exact-match", "json-schema"])
def test_a_hundred_thousand_characters_take_no_time(reward):
    judge = build_reward({"type": reward} | ({"schema": {"type": "object"}} if reward == "json-schema" else {}))
    solutions = {"math": [["42", "tea", "B"]], "exact-match": [["42", 42]]}
    columns = {"solution": solutions[reward]} if reward in solutions else {}
    seconds = {}
    for piece in PIECES:
        started = time.process_time()
        assert judge(completions=["```x" + piece * (100_000 // len(piece)) + "y"], **columns) == [0]
        seconds[piece] = time.process_time() - started
    assert {piece: took for piece, took in seconds.items() if took > 1} == {}


@pytest.mark.slow
def test_math_is_bounded_off_the_main_thread_and_outlives_its_worker():
    answers = [r"\sum_{k=1}^{10^{9}} \sqrt{k^3 + k!}", r"\sqrt{50}", r"\sqrt{51}"]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scores, "math", answers, r"5\sqrt{2}").result(25) == [0, 1, 0]
    formulas._WORKER.process.kill()
    assert scores("math", [r"\sqrt{75}"], r"5\sqrt{3}") == [1]


@pytest.mark.skipif(not GSM8K.exists(), reason="needs shared/data")
def test_every_solution_of_gsm8k_earns_its_own_reward():
    for line in GSM8K.read_text(encoding="utf-8").splitlines():
        *_, question, solution = (message["content"] for message in json.loads(line)["messages"])
        working, number = re.fullmatch(r"(.*)#### ([\d,]+)!*", solution, re.DOTALL).groups()
        other = int(number.replace(",", "")) + 1
        answers = [solution, f"{working}#### {number}", rf"\boxed{{{number}}}", f"{working}#### {other}!!!", str(other)]
        assert scores("math", answers, solution, question) == [1, 1, 1, 0, 0], solution


ITEMS = [{"item": "pen", "n": 2}, {"item": "ink", "n": 1}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("question", "solution", "right", "wrong"),
    [
        (r"Compute \binom{8}{3}", "56", ["56", r"\binom{8}{3} = 56"], [r"\binom{8}{3}", r"\boxed{\dbinom83}"]),
        ("Factor x²−1", "(x-1)(x+1)", ["(x+1)(x-1)", "x^2-1 = (x+1)(x-1)"], ["x^2-1", r"\boxed{-1+x^{2}}"]),
        ("Expand $f(x) = (x+1)^2$.", "x^2+2x+1", ["1+2x+x^2"], ["(x+1)^2", "f(x) = (1+x)^2"]),
        ("Simplify √50.", r"5\sqrt2", ["5√2"], [r"\boxed{\sqrt{50}}"]),
        ("Task 1: simplify 6/8.", r"\frac34", ["3/4", "0.75"], ["6/8", r"\frac{6}{8}"]),
        ("Write 1/3 as a decimal.", r"0.\overline{3}", [r"\boxed{0.\bar{3}}", r"0.\bar3"], ["1/3", r"0.\bar{4}"]),
        ("Which is less, √2/2 or 2/3?", r"\frac{2}{3}", ["2/3"], ["√2/2"]),
        ("Ann has $1,000.00, and Bo as much. How much has Bo?", "1000", ["$1,000.00", "1,000"], []),
        ("Area?", r"36\pi", [r"\boxed{36\pi\text{ cm}^2}", r"It is $36\pi$ cm².", "36π cm²"], [r"36\pi r", "36 cm²"]),
        ("Area?", "5 cm^2", ["5 cm²", "5 cm squared", "5 square cm"], ["5 m²", "5 cm³", "5 cm"]),
        ("Speed?", "75 km/h", ["75 kph", "75 km per hour", "75"], ["75 m/s", "75 km/s", "75 mph"]),
        ("Длина?", "5 км", ["5 km", "5 километров"], ["5 м", "5 кг"]),
        ("Now?", "-5", ["It is minus 5 degrees.", "Il fait moins 5.", "零下5度", "5 °C below zero"], ["not minus 5"]),
        ("Now?", "5", ["Il y en a au moins 5."], ["It is minus 5 degrees.", "negative $5$", "Это минус 5", "是负5"]),
        ("36 less 8?", "28", ["36 minus 8 is 28.", "36 pens minus 8 pens is 28 pens."], ["It is menos 28."]),
        ("Left?", "28", ["He has 28 left. Let me know if you want 2 more!"], ["It is 2. Do you want 28 more?"]),
        ("When?", r"\boxed{4:30 \text{ p.m.}}", ["4:30 PM", "It arrives at 4:30 pm."], ["4:30 a.m.", "4:30 AM"]),
        ("Extract.", ITEMS, [json.dumps(ITEMS)], [json.dumps(ITEMS[0])]),
        ("Extract.", [[1, 2], [], [3]], ["[[1,2],[],[3]]"], ["[1, 2]", "3"]),
    ],
)
def test_copies_units_signs_and_whole_values(question, solution, right, wrong):
    assert scores("math", right + wrong, solution, question) == [1] * len(right) + [0] * len(wrong)
