"""Picks the number that a text gives as its answer, out of all the numbers in it."""

import re
from collections import deque
from fractions import Fraction
from itertools import islice

from flash.envs.rewards.numerals import CURRENCY, NUMERAL, Number, number_of, without_typesetting
from flash.envs.rewards.statements import stated_answer, without_reasoning

_MAX_NUMERALS = 32  # How far back from its end a text is searched.
_CONTEXT = 40  # How many characters before a number are looked at.

_NOT_A_QUANTITY = re.compile(
    r"""
      <<[^<>\n]*+>>  # GSM8K's calculator.
    | \b[sS]tep\ \d++
    | (?<=[a-zA-Z]) \ ?\^ (?: \{-?\d\} | -?\d )  # The power of a unit.
    | (?<=[a-zA-Z]) _ (?: \{\d++\} | \d++ )  # A subscript.
    """,
    re.VERBOSE,
)
_ITEM_NUMBER = re.compile(r"^[\ \#*]*+ (?P<number>\d{1,2}) [.)] \**+ (?=\ \S)", re.VERBOSE | re.MULTILINE)
_ASIDE = re.compile(r"(?<=\ ) \( [^()\n]*+ \) (?!\ ?[-+*/=^\\\u00d7])", re.VERBOSE)
_LEAD_IN = re.compile(
    rf"""
    (?: [\s*_`"'\[({{:≈+$] | {CURRENCY} | [a-z]\ ?=
      | (?: about | approximately | approx\. | around | roughly | exactly | therefore | indeed | either ),?
    )*+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_OPERATOR = r"(?: [+/÷·±^\u00d7] | (?<!\*)\*(?!\*) | \\(?:times|cdot|div|pm) )"
_OPERAND_BEFORE = re.compile(
    rf"""
    (?: [\d)}}] \ ?{_OPERATOR} | [\d)}}](?:-|\ -\ |\ x\ )
      | (?: (?<![a-zA-Z'/])[a-z] | \\pi | π ) \ ?[-+/^]
      | \d[:.,](?!\ )  # A time, a version or a list.
      | [√±<>≤≥] | \\(?: sqrt | frac | pm | log | ln | sin | cos | tan | [lg]eq? | neq? ) | \b(?:sqrt|log|ln)\(
      | [}}\]]\{{  # A command's second argument.
      | \b(?: more | less | fewer | greater )\ than
    ) [\ ({{]*+ $
    """,
    re.VERBOSE,
)
_OPERAND_AFTER = re.compile(
    rf"""
      \ ?(?: {_OPERATOR} | -(?![a-zA-Z]) | x\  ) \ ?(?: [\d({{\\√π] | {CURRENCY}\d | [a-z]\b )
    | \ ?(?: \\(?:pi|sqrt|frac) | [π√] | \^ )
    | [:.,]\d | \.\\overline | \(
    | (?![gmshl])[a-z]\b  # A variable, unless it may be a unit.
    | \ +or\ (?: more | less | fewer )\b
    """,
    re.VERBOSE,
)
_DENIAL = re.compile(r"(?: \bnot | n't | \brather\ than | \binstead\ of )\ \**+$", re.VERBOSE)
_OR = re.compile(
    r"""
    (?P<unit> (?: \ ?(?!or\b)[a-zA-Z]++ ){0,2} ) [\ *$,(]*+
    (?: or | maybe | perhaps | possibly ) (?: \ (?: maybe | perhaps | possibly | it\ is | it's ) )? [\ *$]*+
    """,
    re.VERBOSE,
)
_UNIT = re.compile(r"\ ?[a-zA-Z]++", re.VERBOSE)
_AND = re.compile(r"[\ *$,]*+ and [\ *$]*+", re.VERBOSE)
_UNIT_AND = re.compile(r"\ ?[a-z]++ \ and\ ", re.VERBOSE)  # As in "2 hours and 30 minutes".
_COMMA = re.compile(r"""["*$]*+ [,;] [\s"*$]*+""", re.VERBOSE)
_TO = re.compile(r"\ to\ ", re.VERBOSE)
_EQUALS = re.compile(r"(?<![<>!])=")
# What follows the first number of "5 apples plus 13 apples makes 18", up to the result.
_WORKING_IN_WORDS = re.compile(
    r"""
    (?: (?: \ [a-z]++ ){0,2}? \ (?: plus | minus | times | (?: multiplied | divided )\ by )
        \ \$?\d [\d,]*+ (?: \.\d++ )?
    ){1,8}
    (?: \ [a-z]++ ){0,2}? \ (?: makes? | equals? | gives? | leaves? | is ) \ (?= [*$-]*+ \d )
    """,
    re.VERBOSE,
)
_BOLD = re.compile(r"\*\* (?P<text>[^*\n]++) \*\* (?!:)", re.VERBOSE)

_UNDER_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORDS = {word: value for value, word in enumerate(_UNDER_TWENTY)}
_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS, start=2)}
_IN_WORDS = re.compile(
    rf"""
    [\s*]*+
    (?: (?P<tens>{"|".join(_TENS)}) (?: [-\ ](?P<ones>{"|".join(_UNDER_TWENTY[1:10])}) )?
      | (?P<small>{"|".join(_UNDER_TWENTY)})
    )
    [\s*.!]*+
    """,
    re.VERBOSE,
)


def final_number(text: str) -> Number | None:
    """The number that the text states as its answer, or else the one that it ends on.

    None if there is none, if it is only a part of a formula, or if the text hedges between several.
    """
    text = without_reasoning(text)
    stated = stated_answer(text, is_value=_starts_with_a_number)
    if stated is None:
        return _in_words(text) or concluding_number(text)
    return _in_words(stated) or stated_number(stated)


def stated_number(statement: str) -> Number | None:
    """The first number of a stated answer, or the result of the working in it."""
    result = _EQUALS.split(_without_asides(_quantities(statement)))[-1].strip()
    if "=" in statement and " or " in statement:  # As in "x = 2 or x = 3".
        return None
    if result.startswith("- "):  # LaTeX ignores the space.
        result = "-" + result.removeprefix("- ")
    if not _starts_with_a_number(result):
        return concluding_number(result)
    first = NUMERAL.search(result)
    if first and (working := _WORKING_IN_WORDS.match(result, first.end())):
        result = result[working.end() :]
    numerals = list(islice(NUMERAL.finditer(result), 2))
    if not numerals or _is_hedged(numerals, 0, joints=[_AND, _UNIT_AND, _COMMA, _TO]):
        return None
    if result.startswith("!", numerals[0].end()):  # A factorial: a sentence's exclamation mark has been cut off.
        return None
    return _standing_alone(numerals[0])


def concluding_number(text: str) -> Number | None:
    """On the last line with numbers: the one in bold, or else the last that is neither an aside nor denied."""
    text = _quantities(text)
    numerals = _last_numerals(text)
    if not numerals:
        return None
    line_start = text.rfind("\n", 0, numerals[-1].start()) + 1
    line = _without_asides(text[line_start:])
    on_line = [numeral for numeral in _last_numerals(line) if not _DENIAL.search(_before(numeral))]
    if not on_line:
        return None
    chosen = _in_bold(line, on_line) or on_line[-1]
    # A reference that is a JSON list has an item on each line.
    if _is_listed(numerals) or _is_hedged(on_line, on_line.index(chosen), joints=[_AND]):
        return None
    return _standing_alone(chosen)


def _quantities(text: str) -> str:
    text = without_typesetting(text)
    first_item = _ITEM_NUMBER.search(text)
    if first_item and first_item["number"] == "1":  # A numbered list, unlike "42. That is all."
        text = _ITEM_NUMBER.sub("", text)
    return _NOT_A_QUANTITY.sub("", text)


def _last_numerals(text: str) -> list[re.Match[str]]:
    return list(deque(NUMERAL.finditer(text), _MAX_NUMERALS))


def _without_asides(text: str) -> str:
    """As in "18 dollars (9 eggs at 2 each)". What begins with "or" is a hedge, and stays."""
    shorter = _ASIDE.sub(lambda aside: aside[0] if aside[0].startswith("(or ") else "", text)
    return shorter if NUMERAL.search(shorter) else text


def _starts_with_a_number(statement: str) -> bool:
    text = _quantities(statement)
    first = NUMERAL.search(text)
    if first is None:
        return _in_words(statement) is not None
    return bool(_LEAD_IN.fullmatch(text, 0, first.start()))


def _in_words(text: str) -> Number | None:
    words = _IN_WORDS.fullmatch(text.lower())
    if not words:
        return None
    return Number(Fraction(sum(_WORDS[word] for word in words.groups() if word)))


def _in_bold(line: str, numerals: list[re.Match[str]]) -> re.Match[str] | None:
    """The only number in the last bold text that has any, unless the working goes on after it."""
    for bold in reversed(deque(_BOLD.finditer(line), _MAX_NUMERALS)):
        inside = [numeral for numeral in numerals if bold.start() < numeral.start() < bold.end()]
        if inside:
            is_label = bold["text"].endswith(":")
            return inside[0] if len(inside) == 1 and not is_label and "=" not in line[bold.end() :] else None
    return None


def _before(numeral: re.Match[str]) -> str:
    return numeral.string[max(numeral.start() - _CONTEXT, 0) : numeral.start()]


def _between(first: re.Match[str], second: re.Match[str]) -> str:
    return first.string[first.end() : second.start()]


def _standing_alone(numeral: re.Match[str]) -> Number | None:
    """Its value, unless it is a part of something else, such as 7π or 3 + 4."""
    if _OPERAND_BEFORE.search(_before(numeral)) or _OPERAND_AFTER.match(numeral.string, numeral.end()):
        return None
    return number_of(numeral)


def _is_listed(numerals: list[re.Match[str]]) -> bool:
    """Whether they end in a list. Two with a comma between them may be prose: "On day 3, 14 are left"."""
    if len(numerals) < 2 or not _COMMA.fullmatch(_between(numerals[-2], numerals[-1])):
        return False
    if _before(numerals[-2]).rstrip(' \n"').endswith(("[", "(", "{")):
        return numerals[-1].string.startswith(("[", "(", "{"))
    return len(numerals) > 2 and bool(_COMMA.fullmatch(_between(numerals[-3], numerals[-2])))


def _is_hedged(numerals: list[re.Match[str]], chosen: int, joints: list[re.Pattern[str]]) -> bool:
    """Whether "or", or one of the joints, offers a different number beside the chosen one."""
    for index in range(max(chosen, 1), min(chosen + 2, len(numerals))):
        first = numerals[index - 1]
        second = numerals[index]
        if not (_are_alternatives(first, second) or any(joint.fullmatch(_between(first, second)) for joint in joints)):
            continue
        one = number_of(first)
        other = number_of(second)
        if not (one and other and one.matches(other)):
            return True
    return False


def _are_alternatives(first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether "or" joins them. But "90 minutes or 1.5 hours" is one answer, in two units."""
    joint = _OR.fullmatch(_between(first, second))
    if not joint or _OPERAND_BEFORE.search(_before(first)):  # As in "30 + 160 or 190".
        return False
    unit = _UNIT.match(second.string, second.end())
    return not (joint["unit"] and unit and unit[0].strip() not in joint["unit"].split())
