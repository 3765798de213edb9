"""The ways in which one number is written, and when two numbers are the same."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

# Past these, exact arithmetic would take more than linear time.
_MAX_DIGITS = 1000
_MAX_EXPONENT = 1000
_ROUNDED_DIGITS = 6  # A decimal with this many significant digits may be a fraction that was rounded.

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_VULGAR_FRACTIONS = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅕": "1/5", "⅛": "1/8"}
_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2010\u2011\u2013\uff0d", "-"),
        **dict.fromkeys("\u00a0\u2009\u202f\t\r", " "),
        **{character: f" {fraction}" for character, fraction in _VULGAR_FRACTIONS.items()},
        "\u2044": "/",
        "\uff0e": ".",
        "\uff05": "%",
    }
)
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_SUPERSCRIPT_DIGITS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_LATEX = [
    (re.compile(pattern, re.VERBOSE), replacement)
    for pattern, replacement in [
        (r"\{,\} | ,\\!\ *+", ","),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac \ ?(\d) \ ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\(?: text(?:bf|it|rm)? | math(?:bf|it|rm) | mbox ) \ ?\{ ([^{}]*+) \}", r" \1 "),
        (r"\^ \{? \\circ \}?", "°"),
        (r"\\approx", "≈"),
        (r"\\([$%])", r"\1"),
        (r"\\[,;:!\ ()\[\]] | \\(?: left | right | q?quad | displaystyle )(?![a-z]) | ~", " "),
        (r"\ {2,}+", " "),
    ]
]

CURRENCY = r"(?: [$€£¥₹₩] | \b(?:USD|EUR|GBP|Rs\.?) )"
_DECIMAL = r"""(?>
      [1-9]\d{0,2} (?:\.\d{3})+ ,\d\d?(?![\d)\]]|[.,]\d)  # Points between thousands, as its decimal comma shows.
    | \d{1,3} (?: (?:,\d{3})+ | (?:,\d\d){1,8},\d{3} | (?:\ \d{3})+(?!/) ) (?!\d) (?:\.\d+)?  # In thousands, or lakhs.
    | \d++ (?: \.\d+ | ,\d\d?(?![\d)\]]|,\d) )?  # A point, or a decimal comma where it makes no pair.
    | (?<![\w.]) \.\d+
)"""
NUMERAL = re.compile(
    rf"""
    (?P<minus> (?<![a-zA-Z\d)}}%-]) - | \b[nN]egative\ )?
    (?: {CURRENCY} \ ? (?P<minus_after_currency>-)? | (?<![a-zA-Z\d]) | (?=\\) )
    (?:
        (?: (?P<whole>\d++) \ ? )? \\frac \{{\ ?(?P<top>-?{_DECIMAL})\ ?\}} \ ?\{{\ ?(?P<bottom>-?{_DECIMAL})\ ?\}}
      | (?: (?P<plain_whole>\d++) \ (?=\d++/\d) )? (?P<plain_top>{_DECIMAL}) \ ?/\ ? (?P<plain_bottom>{_DECIMAL})
      | (?: (?P<mantissa>{_DECIMAL}) \ ?(?: \\times | \\cdot | [x*·\u00d7] )\ ? )?
        10\^ (?: [{{(] (?P<bracketed_power>[+-]?\d++) [}})] | (?P<power>[+-]?\d++) )
      | (?P<decimal>{_DECIMAL}) (?: [eE] (?P<exponent>[+-]?\d++) )?
    )
    (?: \$?\ ? (?: (?P<percent> % | per\ ?cent\b ) | (?P<scale>(?i:{"|".join(_SCALES)}))\b ) )?
    """,
    re.VERBOSE,
)
_DECIMAL_COMMA = re.compile(r",(?=\d\d?$)")


@dataclass(frozen=True)
class Number:
    """A number as it was written."""

    value: Fraction
    percent: bool = False
    places: int | None = None
    """Its decimal places, if it has so many digits that it may have been rounded."""

    @property
    def ratio(self) -> Fraction:
        """Its value, with a percentage taken as hundredths."""
        return self.value / 100 if self.percent else self.value

    def matches(self, other: "Number") -> bool:
        """A percentage matches both its figure and its ratio, since references are written either way."""
        if self.value == other.value or self.ratio == other.ratio:
            return True
        return self._is_rounding_of(other) or other._is_rounding_of(self)

    def _is_rounding_of(self, other: "Number") -> bool:
        if self.places is None:
            return False
        denominator = other.value.denominator
        is_recurring = pow(10, denominator.bit_length(), denominator) != 0
        return is_recurring and round(other.value, self.places) == self.value


def plain_characters(text: str) -> str:
    """With ASCII for typographic signs and spaces, and superscripts as powers."""
    text = text.translate(_CHARACTERS)
    return _SUPERSCRIPT.sub(lambda power: f"^{{{power[0].translate(_SUPERSCRIPT_DIGITS)}}}", text)


def without_typesetting(text: str) -> str:
    """The text as `NUMERAL` reads it: without the LaTeX that changes only how a number looks."""
    text = plain_characters(text)
    for pattern, replacement in _LATEX:
        text = pattern.sub(replacement, text)
    return text


def number_of(numeral: re.Match[str]) -> Number | None:
    """The value of a match of `NUMERAL`. None if it divides by zero, or is too large to work with."""
    if len(numeral[0]) > _MAX_DIGITS:
        return None
    exponent = int(numeral["exponent"] or numeral["power"] or numeral["bracketed_power"] or 0)
    divisor = Fraction(_decimal(numeral["bottom"] or numeral["plain_bottom"] or "1"))
    if abs(exponent) > _MAX_EXPONENT or not divisor:
        return None
    digits = _decimal(numeral["top"] or numeral["plain_top"] or numeral["mantissa"] or numeral["decimal"] or "1")
    value = int(numeral["whole"] or numeral["plain_whole"] or 0) + Fraction(digits) / divisor
    value *= Fraction(10) ** exponent * _SCALES.get((numeral["scale"] or "").casefold(), 1)
    if numeral["minus"] or numeral["minus_after_currency"]:
        value = -value
    written = digits.as_tuple()
    places = -int(written.exponent) - exponent
    may_be_rounded = divisor == 1 and places > 0 and len(written.digits) >= _ROUNDED_DIGITS
    return Number(value, percent=bool(numeral["percent"]), places=places if may_be_rounded else None)


def _decimal(text: str) -> Decimal:
    if _DECIMAL_COMMA.search(text):
        text = text.replace(".", "")
    return Decimal(_DECIMAL_COMMA.sub(".", text).replace(",", "").replace(" ", ""))
