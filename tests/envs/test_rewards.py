"""The stock rewards. The answers are written in models' styles, and their scores are model-labelled."""

import json
import signal
import subprocess
import sys
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flash.envs import rewards
from flash.envs.rewards import REWARDS, reference_flaw
from tests.support.harness.tasks import write_files

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
MINUS = "\N{MINUS SIGN}"
TIMES = "\N{MULTIPLICATION SIGN}"

# Each row is an answer, a reference that it is right for, and references that it is wrong for.
NUMBERS = [
    (r"\boxed{9{,}500}", 9500, [500, 9]),
    (r"\boxed{\frac{3}{4}}", 0.75, [r"\frac{1}{4}", 4, 3]),
    ("#### Step 2\nDouble 7.\nThe answer is 14.", 14, [2, 7]),
    ("#### Step 2 ... The answer is 14.", 14, [2]),
    (r"\boxed{18} dollars in 7 days", 18, [7]),
    ("0.00001", 0.00001, [-5, 5, 1]),
    ("0.00001", "1e-05", ["1e-06"]),
    ("0.0000001", 1e-7, [2e-7, 0]),
    ("First 12, so $1,250.00.", "12 + 1238\n#### 1,250", [12, 250]),
    ("#### 1. Add the eggs\n3 + 4 = 7\n#### 2. Sell them\nShe earns $14.", 14, [1, 2]),
    ("9 * 2 = <<9*2=18>>18\n#### 18\n\nQuestion: Tom has 5 cats.", 18, [5]),
    ("#### 18 dollars", 18, []),
    ("She makes **$18** every 7 days.", 18, [7]),
    ("**Step 3:** multiply, which gives 42.", 42, [3]),
    ("**Answer:** 42 apples\n\nLet me know if you want 2 more examples!", 42, [2]),
    ("**Answer**: 42", 42, []),
    ("### Final Answer\n\n**72** clips in 2 months", 72, [2]),
    ("### Final Answer\nIn 2 months she sold 72 clips.", 72, [2]),
    ("The answer is 18 dollars in 7 days.", 18, [7]),
    ("The answer is 18 because 36 / 2 = 18, over 2 days.", 18, [2, 36]),
    ("The answer is 9 * 2 = 18.", 18, [9, 2]),
    ("Answer: 5 apples plus 13 apples makes 18 apples.", 18, [5, 13]),
    ("The answer is $40 divided by 2 minus 2 equals $18.", 18, [40, 2]),
    ("Answer: 18 apples plus 2 pears that she is given.", 18, [2]),
    ("The answer is found by adding 3 and 4, which gives 7.", 7, [3]),
    ("Answer: 16 - 3 = 13 eggs are left. At $2 each she makes $26.", 26, [13, 16]),
    ("Answer:\n1. Take 16 eggs.\n2. Sell them for $32.", 32, [1, 16]),
    ("The answer is 12. Wait, I forgot the tax. That makes 15.", 15, [12]),
    (r"\boxed{12}. No, I misread. The final answer is 15.", 15, [12]),
    (r"First \boxed{12}, but that ignores tax, so \boxed{15}.", 15, [12]),
    (r"It is \boxed{15}. I put it in \boxed{} as asked.", 15, []),
    ("Final Answer: The final answer is $72$. I hope it is correct.", 72, []),
    ("<answer>42</answer> after 3 tries", 42, [3]),
    ('{"answer": 42, "confidence": 0.9}', 42, [0.9]),
    ("She has 18 dollars (9 eggs at 2 each).", 18, [2]),
    ("It is 15, not 14.", 15, [14]),
    ("On day 3, 14 are left.", 14, [3]),
    ("It rises from 10 to 15.", 15, [10]),
    ("The area is 25 cm^2.", 25, [2]),
    ("The area is 25 m².", 25, [2]),
    (r"\boxed{25 \text{ cm}^2}", 25, [2]),
    (r"\boxed{\text{18 dollars}}", 18, []),
    (r"\boxed{\mathbf{18}}", 18, []),
    (r"\boxed{\$1,\!250.50}", 1250.5, [250.5]),
    (r"\[ \boxed{1\,000\,000} \]", 10**6, [0]),
    (r"\boxed{90^\circ}", 90, []),
    (r"\boxed{x = 5}", 5, []),
    (r"\boxed{-\dfrac{1}{2}}", -0.5, [0.5]),
    (r"\boxed{\frac{-1}{2}}", "-1/2", [0.5]),
    (r"\boxed{\frac12}", 0.5, [12]),
    (r"\boxed{2\frac{1}{2}}", 2.5, [1, 0.5]),
    ("It takes 2 1/2 hours.", 2.5, [0.5]),
    ("It takes 2½ hours.", 2.5, [2]),
    ("It is 2/4.", "0.5", [4]),
    ("5/7", "10/14", ["1/7"]),
    ("1/3", 1 / 3, [0.33, 0.3]),
    ("0.666667", "2/3", [0.6667]),
    ("about .5", "0.50", [5]),
    (f"It falls to {MINUS}3 degrees.", "#### -3", [3]),
    ("The balance is -$40.", -40, [40]),
    ("The balance is $-40.", -40, [40]),
    ("The answer is negative 4.", -4, [4]),
    ("Totals:\n- 40", 40, [-40]),
    ("It costs €1 250.", 1250, [250]),
    ("It costs Rs. 1,00,000.", 100000, [0]),
    ("It is 3.5 kg of CO2.", 3.5, [2]),
    ("It is a 5-year plan.", 5, []),
    ("That is 25%.", 25, [2500]),
    (r"\boxed{25\%}", 0.25, ["0.25%"]),
    ("0.25", "25%", [25]),
    ("The answer is $1.5 million.", 1_500_000, [1.5]),
    ("6.02e23 atoms", 6.02e23, [23]),
    (r"$6.02 \times 10^{23}$", "6.02e23", [23, 10]),
    (f"3 {TIMES} 10⁻⁴", 0.0003, [4, 3]),
    ("12345678901234567890123456789012", 12345678901234567890123456789012, [12345678901234567890123456789013]),
    ("The answer is 1/2 or 0.5.", 0.5, []),
    ("The answer is 90 minutes or 1.5 hours.", 90, []),
    ("The answer is 14!", 14, []),
    ("42. That is all.", 42, []),
    ("The correct answer is (B) 42.", 42, []),
    ("The answer is ≈ 3.14", 3.14, []),
    ("$18/day", 18, []),
    ("That is $30 + $160 or $190.", 190, [160]),
    ("If the answer is 5, then 2*5 = 10, too small. So x = 7.", 7, [5, 10]),
    ("<think>The answer is 5.</think>It is 7.", 7, [5]),
    ("答案是42。用了3步", 42, [3]),
    ("2", ["2"], [["3"], [1, 2]]),
    ("2", '[\n  "2"\n]', []),
]
NUMBERS_IN_OTHER_FORMS = [
    ("The answer is twenty-one.", 21, [1, 20]),
    ("Twelve.", 12, []),
    ("Es sind 3,5 Liter.", 3.5, [5, 35]),
    ("Das kostet 1.250,50 €.", 1250.5, [50, 1.25]),
]
NO_ONE_NUMBER = [
    "The answer is 14 or 15.",
    "It is either 14 or 15 apples.",
    "14 apples or 15 apples",
    "The answer is 14 (or maybe 15).",
    "It is 14, maybe 15.",
    "The answer is **14** or **15**.",
    "Somewhere between 14 and 15.",
    "The answer is 14 to 15.",
    "14-15",
    "13, 14, 15",
    r"\boxed{14} or \boxed{15}",
    r"$\boxed{14}$, $\boxed{15}$",
    r"\boxed{14, 15}",
    r"\boxed{14 \text{ or } 15}",
    r"\boxed{x = 14 \text{ or } x = 15}",
    "The answer is not 14.",
    "It is more than 14.",
    r"\boxed{14\pi}",
    r"\boxed{14\sqrt{15}}",
    r"\boxed{\sqrt{14}}",
    r"\boxed{14^{15}}",
    r"\boxed{14x + 15}",
    r"\boxed{\frac{x}{15}}",
    r"\boxed{\frac{14}{x}}",
    r"15 is too many, so \boxed{\text{none}}",
    "So we add 14 + 15",
    "At 14:15",
    r"\boxed{14!}",
    r"\boxed{14n}",
    r"\boxed{(14,15)}",
    r"\boxed{14.\overline{15}}",
    r"\boxed{\sqrt[14]{15}}",
    r"\boxed{14 \text{ or more}}",
    r"\boxed{14 \text{ hours and } 15 \text{ minutes}}",
    "14/0",
    "no idea",
    "",
]
FORMULAS = [
    (r"\boxed{6}", r"\$6", [r"\$7"]),
    (r"7\pi", r"7\pi", ["7"]),
    ("7", 7, [r"7\pi"]),
    (r"The area is $7\pi$ square units.", r"\pi \cdot 7", ["7"]),
    ("The area is 7π.", r"7\pi", ["7"]),
    ("The answer is 7*pi", r"7\pi", ["7"]),
    (r"\boxed{2}", ["2"], [["3"], ["2", "3"]]),
    ('["2"]', '["2"]', ["3"]),
    (r"\boxed{\frac{\sqrt2}{2}}", [r"$\frac{1}{\sqrt{2}}$"], [2]),
    (r"$x = \boxed{3}$ or $x = \boxed{2}$", ["2", "3"], [2, 3]),
    ("The solutions are $x = 2$ and $x = 3$.", "2, 3", [3]),
    (r"So it is $\boxed{\frac{2}{4}}$", r"\frac{1}{2}", [2]),
    (r"$\boxed{x + 2}$", "2 + x", ["x + 1", 2]),
    ("The answer is $(x+1)^2$, as we found in step 3.", "x^2 + 2x + 1", [3]),
    ("**Final answer:** x**2 - 1", "(x-1)(x+1)", [1]),
    ("Expanding gives x² + 2x + 1.", "(x+1)^2", [1]),
    ("The answer is 2√3 cm.", r"\sqrt{12}", [2, 3]),
    ("sqrt(12)", r"2\sqrt{3}", [12]),
    (r"\boxed{2\sqrt{3} \text{ cm}}", r"\sqrt{12}", [2]),
    ("The final answer is:\n\\[\n\\frac{\\pi}{2}\n\\]", r"\pi/2", [2]),
    (r"Thus \( y = 2x + 1 \).", "y = 1 + 2x", ["y = 2x"]),
    (r"\boxed{2ab}", "2ba", [2]),
    (r"\boxed{2t}", "t + t", [2]),
    (r"\boxed{x^2 + c}", "c + x^2", ["x^2"]),
    (r"\boxed{2^{10}}", 1024, [10]),
    ("2^10", 1024, [10]),
    (r"\boxed{5!}", 120, [5]),
    (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", [r"\frac{1}{2^{98}}", 0.0]),
    (r"\boxed{1.414214}", r"\sqrt{2}", [r"\sqrt{3}"]),
    (r"\boxed{0.1x + 0.2x}", "0.3x", ["0.4x"]),
    (r"\boxed{3 - 4i}", "-4i + 3", ["3 + 4i", 3]),
    (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"(3,\pi/2)", [r"(\pi/2, 3)"]),
    (r"\boxed{[1, 2]}", [1, 2], ["(1, 2)", 2]),
    (r"\boxed{(-\infty, 3]}", r"x \le 3", [r"(-\infty, 3)"]),
    (r"\boxed{\{3, 1, 2\}}", r"\{1,2,3\}", [r"\{1,2\}"]),
    (r"\boxed{\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", [2]),
    (r"\boxed{\text{Evelyn}}", "evelyn", [r"\text{Carla}"]),
    (r"\boxed{east}", r"\text{east}", ["seat"]),
    ("The answer is Evelyn.", r"\text{Evelyn}", ["Carla"]),
    (r"\boxed{\textbf{(B)}}", "B", ["C"]),
    (r"\boxed{1}", r"Since $\sin^2 x + \cos^2 x = 1$, it is $\boxed{1}$ for all $x$.", ["x"]),
]
PHRASES = [
    ("It is PARIS, of course", "Paris", ["Lyon", "Par", ""]),
    ("We concatenate them.", "concatenate", ["cat"]),
    ("There are 17.", 17, [7, "1"]),
    ("It is 7.5, or -3.", "it is 7.5", [7, 5, 3]),
    ("It is $7,000.00.", 7000, [7, 0]),
    ("It weighs 7kg", 7, []),
    ("The intent is **card_arrival_delay**.", "card_arrival_delay", ["card_arrival", "delay"]),
    (r"card\_arrival", "card_arrival", []),
    ("_Paris_ is the capital", "Paris", []),
    ("New\n**York**", "new york", []),
    (unicodedata.normalize("NFD", "Un café."), "CAFÉ", ["cafe"]),
    ("STRASSE", "Straße", []),
    ("It\N{RIGHT SINGLE QUOTATION MARK}s Paris's", "it's paris", ["s"]),
    ("C'est l'Italie.", "Italie", []),
    ("首都は東京です。", "東京", ["大阪"]),
    ("That is incorrect.", "incorrect", ["correct"]),
    ("It is not Paris but Lyon.", "Lyon", ["Paris"]),
    ("It isn't a cat.", "isn't a cat", ["cat", "isn"]),
    ("Paris", "Paris.", ["Par."]),
    ("It is 7.5 in the U.S", "7.5.", ["7.", "U.S."]),
    ("I would not say positive; negative.", "negative", ["positive"]),
    ("I don't think it is a cat. I would say dog.", "dog", ["cat"]),
    ("Yes or no", "yes or no", ["yes", "no"]),
    ("I think a good choice is (B).", "B", ["A", "I"]),
    ("A is right.", "A", []),
    ("Use C++.", "c++", ["C"]),
    ('So: {"a":1,"b":[2]}', {"a": 1, "b": [2]}, [{"a": 1}]),
]
JSON_VALUES = [
    ('Here:\n```json\n{"b": [1], "a": 2.0}\n```', '{"a": 2, "b": [1]}', ['{"a": 2}']),
    ('```JSON\n{"a": 1}\n```', {"a": 1}, [{"a": True}, {"a": "1"}]),
    ("```javascript\n[1, 2]\n```", [1, 2], [[2, 1]]),
    ('```json\n{"a": 1}', {"a": 1}, []),
    ('Sure! The result is {"a": "}"}, as in [1].', {"a": "}"}, []),
    ('Given {"a": 0}, the update is {"a": 1}.', {"a": 1}, [{"a": 0}]),
    ('```json\n{"a": 0}\n```\nThat was wrong. Fixed:\n```json\n{"a": 1}\n```', {"a": 1}, [{"a": 0}]),
    ('```json\n{"code": "```py```"}\n```', {"code": "```py```"}, []),
    ('<tool_call>{"name": "f"}</tool_call>', {"name": "f"}, []),
    ('It is {"outer": {"a": 1}}.', {"outer": {"a": 1}}, [{"a": 1}]),
    ('{"a": "cafe\\u0301"}', {"a": "café"}, [{"a": "cafe"}]),
    ("[1e999]", "[10e998]", ["[2e999]"]),
    ("The answer is `true`.", True, [1]),
    ("null", "null", [None, 0]),
]
EXACT = [
    (" card_arrival\n", "card_arrival", ["Card_arrival", "card"]),
    ("card_arrival.", "card_arrival.", ["card_arrival"]),
    ("4", 4, ["4.0"]),
    ("7", 7.0, [7.5, "7.0"]),
    ("true", True, [1.0]),
    ("e\u0301", "é", ["e"]),
    ('{"b": [1], "a": "é"}', {"a": "é", "b": [1]}, ['{"a": "é", "b": [1]}']),
]
GRADED = {
    "number": NUMBERS + NUMBERS_IN_OTHER_FORMS,
    "math": NUMBERS + FORMULAS,
    "contains": PHRASES,
    "json": JSON_VALUES,
    "exact": EXACT,
}


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"), [(name, *row) for name, rows in GRADED.items() for row in rows]
)
def test_a_reward_agrees_with_a_careful_grader(name, answer, right, wrong):
    reward = getattr(rewards, name)
    assert repr(reward(answer, right)) == "1.0"
    assert [reference for reference in wrong if reward(answer, reference)] == []


@pytest.mark.parametrize("name", ["number", "math"])
@pytest.mark.parametrize("answer", NO_ONE_NUMBER)
def test_a_hedge_or_a_part_of_a_formula_is_not_the_number(name, answer):
    assert [REWARDS[name](answer, reference) for reference in (14, 15)] == [0, 0]


@pytest.mark.parametrize(
    "answer",
    [
        '{"a": 1} or {"a": 2}',
        '```json\n{"a": 2}\n```\nor\n```json\n{"a": 1}\n```',
        '{"a": 2, "a": 1}',
        '{"outer": {"a": 1}',
        '{outer: {"a": 1}}',
        '[{"a": 1}, {"a": 2}]',
        "{'a': 1}",
        '{"a": 1,}',
    ],
)
def test_hedged_or_broken_json_is_wrong(answer):
    assert [rewards.json(answer, {"a": value}) for value in (1, 2)] == [0, 0]


@pytest.mark.parametrize(
    ("name", "reference", "drop_reason"),
    [
        ("exact", None, "empty output"),
        ("contains", " \n", "empty output"),
        ("contains", "\N{ZERO WIDTH SPACE}", "empty output"),
        ("number", "none", "no number in the output"),
        ("number", r"7\pi", "no number in the output"),
        ("number", "[1, 2]", "no number in the output"),
        ("number", "1e999999999", "no number in the output"),
        ("math", "$$", "no formula in the output"),
        ("json", "{", "output is not JSON"),
        ("json", '{"a": NaN}', "output is not JSON"),
    ],
)
def test_a_reference_that_no_answer_can_match_is_refused(name, reference, drop_reason):
    assert reference_flaw(name, reference) == drop_reason
    assert REWARDS[name](reference or "", reference) == 0


PIECES = [
    *"{}[]()$^e-/,.:=%\\",
    *(r"\boxed{", r"\frac", r"\pi", r"\text{", r"\(", r"\)", "**", "```", "####", "<answer>", "</answer>", "10^"),
    *("1", "0", "250", "x", " ", "\n", '"', "²", "½", "é", "The answer is ", " or ", "not ", " million", "null"),
]
texts = st.text(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
scalars = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
STATEMENTS = [
    "{}",
    "The answer is {}.",
    "It takes 3 steps.\n\n**Answer:** {}\n\nAsk if you want 2 more.",
    "#### Step 1\nAdd 2 and 3.\n#### {}",
    r"So we get $\boxed{{{}}}$ after 7 days.",
    "<answer>{}</answer>",
]


@pytest.mark.parametrize("name", REWARDS)
@settings(SEEDED, max_examples=200)
@given(reference=texts | values)
@example(reference=["2"])
def test_every_accepted_reference_scores_1_against_itself(name, reference):
    text = reference if isinstance(reference, str) else json.dumps(reference)
    is_accepted = reference_flaw(name, text) is None
    assert REWARDS[name](text, text) == is_accepted or not text.strip()


def spellings(value):
    grouped = f"{value:,f}"
    scientific = f"{value:e}"
    mantissa, _, exponent = scientific.partition("e")
    numerator, denominator = value.as_integer_ratio()
    return [
        f"{value:f}",
        grouped.replace(",", "{,}"),
        grouped.replace("-", MINUS),
        rf"\${grouped}",
        f"**{grouped}** dollars",
        rf"{grouped} \text{{ km}}",
        scientific,
        rf"{mantissa} \times 10^{{{int(exponent)}}}",
        f"{numerator}/{denominator}",
        rf"\dfrac{{{numerator}}}{{{denominator}}}",
    ]


@pytest.mark.parametrize("name", ["number", "math"])
@SEEDED
@given(digits=st.integers(-(10**12), 10**12), places=st.integers(0, 9), statement=st.sampled_from(STATEMENTS))
def test_a_number_scores_1_however_it_is_written_and_its_neighbour_0(name, digits, places, statement):
    value = Decimal(digits).scaleb(-places)
    neighbour = Decimal(digits + 1).scaleb(-places)
    for spelling in spellings(value):
        answer = statement.format(spelling)
        for reference in (spelling, float(value), json.dumps([f"{value:f}"])):
            assert REWARDS[name](answer, reference) == 1, answer
        assert REWARDS[name](answer, float(neighbour)) == 0, answer


@SEEDED
@given(
    form=st.sampled_from([r"{}\pi", r"{}\sqrt{{2}}", "x^2 + {}x", r"\frac{{{}}}{{x}}", "({}, 1)", "1 + {}i", "{}ab"]),
    value=st.integers(2, 999),
    statement=st.sampled_from(STATEMENTS),
    delimiters=st.sampled_from(["{}", "${}$", r"\({}\)"]),
)
def test_a_formula_scores_1_however_it_is_stated_and_another_0(form, value, statement, delimiters):
    answer = statement.format(delimiters.format(form.format(value)))
    assert rewards.math(answer, form.format(value)) == 1
    assert rewards.math(answer, form.format(value + 1)) == 0
    assert rewards.math(answer, value) == 0


@SEEDED
@given(
    value=st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=4), values, max_size=3),
    wrapping=st.sampled_from(["{}", "```json\n{}\n```", "Here it is:\n```\n{}\n```\nDone.", "It is {}, I think."]),
    indent=st.sampled_from([None, 2]),
    escaped=st.booleans(),
)
def test_a_json_value_scores_1_however_it_is_written_and_another_0(value, wrapping, indent, escaped):
    answer = wrapping.format(json.dumps(value, indent=indent, ensure_ascii=escaped, sort_keys=True))
    assert [rewards.json(answer, reference) for reference in (value, json.dumps(value), [value])] == [1, 1, 0]


@SEEDED
@given(
    phrase=st.from_regex(r"[a-zéñя]{5,9}( [a-z]{5,9})?|[1-9][0-9]{1,6}", fullmatch=True),
    wrapping=st.sampled_from(["{}", "It is **{}**.", 'The label: "{}"', "- {}\n", r"\boxed{{{}}}"]),
)
def test_a_phrase_is_found_however_it_is_written_and_a_part_of_it_is_not(phrase, wrapping):
    answer = wrapping.format(unicodedata.normalize("NFD", phrase.upper()))
    assert [rewards.contains(answer, reference) for reference in (phrase, phrase[1:], phrase[:-1])] == [1, 0, 0]
    assert [rewards.exact(f" {phrase}\n", reference) for reference in (phrase, phrase[1:])] == [1, 0]


REPEATED = [
    "9",
    ",11",
    "1 ",
    " ",
    "\n",
    "{",
    '["',
    "\\boxed{",
    "answer is ",
    "#### ",
    "$",
    "\\(",
    "```",
    "\u0301\u0323",
]
REFERENCES = {"exact": "8", "contains": "8", "number": 8, "math": 8, "json": {"a": 8}}


@pytest.mark.parametrize("piece", REPEATED)
def test_a_long_repetitive_answer_is_scored_quickly(piece):
    answer = "x" + piece * (100_000 // len(piece))
    started = time.process_time()
    assert [REWARDS[name](answer, reference) for name, reference in REFERENCES.items()] == [0] * 5
    assert time.process_time() - started < 5  # Quadratic time would be minutes.


@pytest.mark.parametrize("answer", ["1e999999999", "1e" + "9" * 5000, "[1e" + "9" * 30 + "]", "\ud800", "\0"], ids=len)
def test_no_answer_raises(answer):
    assert [REWARDS[name](answer, reference) for name, reference in REFERENCES.items()] == [0] * 5


def test_math_works_from_threads_and_outlives_an_answer_that_never_ends():
    answers = [r"\boxed{9^{9^{9^9}}}", "\ud800", *[r"\boxed{2^3}", r"\boxed{2^4}"] * 4]
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda answer: rewards.math(answer, 8), answers))
    assert scores == [0, 0, *[1, 0] * 4]


ENVIRONMENT = """
from flash.envs import EnvironmentSingleTurn, rewards

class Powers(EnvironmentSingleTurn):
    dataset = [{"input": f"What is 2^{n}?", "output": f"2^{n}", "value": 2**n} for n in range(3, 9)]

    def score_response(self, example, response_text):
        return rewards.math(response_text, example.record["value"])

def load_environment():
    return Powers()
"""


def test_an_environment_can_call_a_stock_reward(flash, tmp_path):
    write_files(tmp_path, {"environment.py": ENVIRONMENT})
    report = flash.json("env", "test", tmp_path)
    assert (report["ok"], report["rows"]) == (True, 6)


@pytest.mark.timeout(600, method="signal")
def test_math_leaves_the_callers_alarm_running():
    assert rewards.math("2^3", 8) == 1
    assert signal.getitimer(signal.ITIMER_REAL)[0] > 0


def test_the_rewards_import_only_the_standard_library():
    code = "import sys; before = set(sys.modules); import flash.envs.rewards; print(*set(sys.modules) - before)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"flash"}


@pytest.mark.parametrize(("name", "every"), [("number", 1), ("math", 20)])
def test_gsm8k_references_score_1_against_themselves_and_their_number(public_data, name, every):
    files = [public_data / "gsm8k" / file for file in ("train.jsonl", "test.jsonl")]
    references = [json.loads(line)["answer"] for file in files for line in file.read_bytes().splitlines()]
    assert len(references) == 8792
    for reference in references[::every]:
        value = int(reference.rpartition("#### ")[2].replace(",", ""))
        answers = (reference, f"So it is {value}.", f"So it is {value + 1}.")
        assert [REWARDS[name](answer, reference) for answer in answers] == [1, 1, 0], reference


def test_math_tells_orderings_apart():
    assert [rewards.math(rf"\boxed{{{answer}}}", "ABC") for answer in ("ABC", "ACB")] == [1, 0]
