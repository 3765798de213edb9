"""Picks the expression that a text gives as its answer, and compares two expressions."""

import json
import re
from collections import deque

from flash.envs.rewards.final_number import concluding_number, stated_number
from flash.envs.rewards.numerals import NUMERAL, Number, number_of, plain_characters, without_typesetting
from flash.envs.rewards.statements import stated_answer, without_reasoning
from flash.envs.rewards.verifier import verifier

_MAX_CHARACTERS = 2000  # A longer expression is compared as text only: Math-Verify's parser is not linear.
_DEFAULT_PLACES = 6

_MATH = re.compile(
    r"""
      \$\$ (?P<display>[^$]++) \$\$
    | (?<![\\\d]) \$ (?!\d[\d,.]*+\ [a-z]{2}) (?P<inline> (?: \\. | [^$\\\n] )++ ) \$ (?!\d)  # Not two prices.
    | \\[(\[] (?P<bracketed> (?: \\[^()\[\]] | [^\\] )++ ) \\[)\]]
    """,
    re.VERBOSE,
)
_FUNCTION = r"(?: sqrt | (?:arc)?(?:sin|cos|tan)h? | sec | csc | cot | log | ln | exp | pi | infinity | inf )"
_SHORT_UNIT = r"(?: [ckm]m | [km]g | m[lL] | ft | in | lb | oz | hr | sq )"
_SHORT_WORD = r"(?: [Ii][fnst] | [SsTt]o | [Oo][fn] | [WwHh]e | A[st] | be )"
_TOKEN = re.compile(
    rf"""
      \\(?: text\w*+ | math\w*+ | mbox | operatorname | begin | end ) \ ?\{{ [^{{}}]*+ \}}
    | \\[a-zA-Z]++
    | (?: {_FUNCTION} | or | and )\b
    | (?P<prose> (?<!\S) (?: [a-zA-Z]{{3,}}+ | {_SHORT_WORD} | {_SHORT_UNIT} )
                 (?![\w^+/(=-]) | [\u3040-\u9fff] )
    | [a-zA-Z]++
    """,
    re.VERBOSE,
)
_LEAD_IN = re.compile(
    r"""
    ^(?: [\s*:≈] | about | approximately | exactly | therefore,? | either | simply
       | \(?[A-E]\)(?=\ [\d$\\])  # The letter of a choice, before its value.
    )*+
    """,
    re.VERBOSE,
)
_DELIMITER = re.compile(r"\\?\$ | (?<!\\)\\[()\[\]] | ` | \\displaystyle | \\(?:left|right)(?![a-z])", re.VERBOSE)
_PYTHON_POWER = re.compile(r"(?<=[\w)]) \*\* (?=[\w(])", re.VERBOSE)
_LONG_POWER = re.compile(r"\^ (?P<power> -\d++ | \d{2,}+ )", re.VERBOSE)
_BARE_FUNCTION = re.compile(rf"(?<![\\a-zA-Z{{]) (?!inf|sqrt) (?={_FUNCTION}\b)", re.VERBOSE)
_ROOT = re.compile(r"(?: √ | (?<![\\a-z])sqrt ) (?: (?P<digits>\d++) | \((?P<bracketed>[^()]*+)\) )?", re.VERBOSE)
_SYMBOLS = str.maketrans(
    {
        "π": r"\pi ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "±": r"\pm ",
        "·": r"\cdot ",
        "÷": r"\div ",
        "\u00d7": r"\times ",
        "\u222a": r"\cup ",
        "°": r"^\circ ",
        "\n": " ",
    }
)
_TEXT_UNIT = re.compile(
    r"(?<=[\w})]) (?: \ | \\[,\ ] )? \\(?:text|mbox|mathrm)\{ \ ?(?!or\ )[a-zA-Z][a-zA-Z\ ./]++ \} (?: \^\{?\d\}? )? $",
    re.VERBOSE,
)
_UNITS = re.compile(
    rf"""
    \ ?°? (?: (?<=°)\ ?[CF] )?
    (?: (?: \ ?{_SHORT_UNIT} | \ [mgsL] | \ (?!{_FUNCTION}\b|squared|cubed|factorial)[a-zA-Z]{{3,}}+ )\b
        (?: /[a-z]++ )? (?: (?<!\ [gsL]) \ ?\^\{{?[23]\}}? )?
    ){{0,4}}
    (?: /[a-z]{{3,}}+ )?
    """,
    re.VERBOSE,
)
_SHORT_DECIMAL = re.compile(r"(?<![\d.,^]) (?P<whole>\d{1,2}) \. (?P<decimals>\d{1,3}) (?![\deE.])", re.VERBOSE)
_LIST_COMMA = re.compile(r",\d\d?(?!\d|,\d)|\d, ")
_SPACE = re.compile(r"(?<!\d)\ | \ (?!\d)", re.VERBOSE)
_TEXT = re.compile(r"\\text\w*+\ ?\{ (?P<words>[^{}]*+) \}", re.VERBOSE)
_NAME = re.compile(r"\( (?P<choice>[A-Z]) \) | (?P<words> [^\W\d_]{2,}+ (?:\ [^\W\d_]++)*+ | [A-Z] )", re.VERBOSE)
_NAMED_ANSWER = re.compile(r"[aA]nswer \**+ (?: \ is:? | : ) [\ *]++ (?P<name>[A-Z][a-z]++) [*.\s]*+ $", re.VERBOSE)
_DIGIT = re.compile(r"\d")
_IS_MATH = re.compile(r"[\d\\=^π√∞]")


def final_formula(text: str) -> str:
    """As LaTeX: what the text states as its answer, or else the last expression in it, or else all of it."""
    text = plain_characters(_unlisted(without_reasoning(text)))
    stated = stated_answer(text, is_value=_starts_with_a_formula)
    if stated is not None:
        return _as_latex(_leading_formula(stated))
    if _first_prose(text) is None and "\n" not in text.strip() and len(_MATH.findall(text)) < 2:
        return _as_latex(text)
    return _as_latex(_concluding_formula(text))


def same_formula(answer: str, reference: str) -> bool:
    """Math-Verify is asked only where it is needed: text and plain numbers are compared here, and exactly."""
    if not (answer and reference):
        return False
    if _spelling(answer) == _spelling(reference):
        return True
    given = _plain_number(answer)
    expected = _plain_number(reference)
    if given and expected:
        return given.matches(expected)
    if max(len(answer), len(reference)) > _MAX_CHARACTERS:
        return False
    if _is_word(reference) and _is_word(answer):  # Math-Verify would multiply the letters, and accept an anagram.
        return False
    if (given and _is_prose(reference)) or (expected and _is_prose(answer)):
        return False
    rounded = [number.places for number in (given, expected) if number and number.places]
    return verifier.equal(
        answer=_for_verifier(answer, given),
        reference=_for_verifier(reference, expected),
        places=min(rounded, default=_DEFAULT_PLACES),
    )


def _unlisted(text: str) -> str:
    """A JSON list of formulas is all of them. Two numbers in brackets are left as they are: they are an interval."""
    if not text.lstrip().startswith("["):
        return text
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if len(items) == 1 or any(isinstance(item, str) for item in items):
        return ", ".join(_DELIMITER.sub("", str(item)) for item in items)
    return json.dumps(items)


def _first_prose(text: str) -> int | None:
    """Where the first word is that cannot be part of a formula."""
    return next((token.start() for token in _TOKEN.finditer(text) if token["prose"]), None)


def _is_prose(formula: str) -> bool:
    return _first_prose(formula) is not None and "\\" not in formula


def _starts_with_a_formula(statement: str) -> bool:
    statement = _LEAD_IN.sub("", statement)
    prose = _first_prose(statement)
    if prose is None:
        return bool(statement)
    return bool(_IS_MATH.search(statement, 0, prose))


def _leading_formula(statement: str) -> str:
    """A statement without the prose that follows its formula."""
    statement = _LEAD_IN.sub("", statement)
    prose = _first_prose(statement)
    if prose is None or _plain_number(_as_latex(statement)):
        return statement
    formula = statement[:prose].rstrip(" ,(").removesuffix(" and").rstrip(",")
    if not formula or _plain_number(_as_latex(formula)):
        number = stated_number(statement)  # It knows millions, working and hedges.
        return _number_as_latex(number) if number else statement
    return formula


def _concluding_formula(text: str) -> str:
    """The last delimited maths, with any that is listed beside it, unless a number follows in the prose."""
    if named := _NAMED_ANSWER.search(text):
        return named["name"]
    spans = list(deque(_MATH.finditer(text), 8))
    if spans and not _DIGIT.search(text, spans[-1].end()):
        start = spans[-1].start()
        for span in reversed(spans[:-1]):
            if text[span.end() : start].strip() not in (",", "or", "and", ", or", ", and"):
                break
            start = span.start()
        return text[start : spans[-1].end()]
    if number := concluding_number(text):
        return _number_as_latex(number)
    last_line = text.strip().rpartition("\n")[2]
    words = deque((token for token in _TOKEN.finditer(last_line) if token["prose"]), 1)
    ending = last_line[words[0].end() :] if words else last_line
    if not _IS_MATH.search(ending) or _plain_number(_as_latex(ending)):  # Such a number is denied, or hedged.
        return text
    return ending


def _as_latex(formula: str) -> str:
    formula = _PYTHON_POWER.sub("^", _DELIMITER.sub("", formula)).replace("**", "")
    formula = _ROOT.sub(_root_as_latex, _LONG_POWER.sub(r"^{\g<power>}", formula))
    formula = _BARE_FUNCTION.sub(r"\\", formula).translate(_SYMBOLS)
    return " ".join(formula.split()).lstrip(": ").rstrip(". ")


def _root_as_latex(root: re.Match[str]) -> str:
    radicand = root["digits"] or root["bracketed"]
    return rf"\sqrt{{{radicand}}}" if radicand else r"\sqrt "


def _number_as_latex(number: Number) -> str:
    if number.places:
        whole, decimals = divmod(round(abs(number.value) * 10**number.places), 10**number.places)
        sign = "-" if number.value < 0 else ""
        figure = f"{sign}{whole}.{decimals:0{number.places}}"
    elif number.value.denominator == 1:
        figure = str(number.value)
    else:
        figure = rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"
    return rf"{figure}\%" if number.percent else figure


def _plain_number(formula: str) -> Number | None:
    """Its value, if the formula is one number, perhaps with a unit."""
    text = without_typesetting(formula).strip()
    numeral = NUMERAL.match(text)
    if not numeral or _LIST_COMMA.search(text) or not _UNITS.fullmatch(text, numeral.end()):
        return None
    return number_of(numeral)


def _for_verifier(formula: str, number: Number | None) -> str:
    if number:
        return _number_as_latex(number)
    return _SHORT_DECIMAL.sub(_decimal_as_fraction, _TEXT_UNIT.sub("", formula))


def _decimal_as_fraction(decimal: re.Match[str]) -> str:
    """As floats, 0.1x + 0.2x would differ from 0.3x."""
    return rf"\frac{{{int(decimal['whole'] + decimal['decimals'])}}}{{{10 ** len(decimal['decimals'])}}}"


def _spelling(formula: str) -> str:
    """The same for two formulas that differ only in spacing, and for a name in any typeface or letter case."""
    name = _NAME.fullmatch(_TEXT.sub(r"\g<words>", formula).strip())
    if name:
        return name["choice"] or (name["words"].casefold() if len(name["words"]) > 1 else name["words"])
    return _SPACE.sub("", formula)


def _is_word(formula: str) -> bool:
    spelling = _spelling(formula)
    is_ordering = len(spelling) == 3 and formula.isupper()  # As in ABC, where abc is a product.
    return spelling.isalpha() and (len(spelling) > 3 or is_ordering)
