"""Finds a phrase in an answer as a reader would: as whole words, and meant."""

import re
import unicodedata
from typing import Literal

_PIECE = re.compile(
    r"""
    .{1,200}
    (?: [^\w\s] | [\u1160-\u11ff\uff9e\uff9f] ){0,30}  # What may combine with the last letter stays with it.
    """,
    re.VERBOSE | re.DOTALL,
)

_CONTEXT = 32  # How many characters on each side of a phrase are looked at.
_TYPOGRAPHY = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
        **dict.fromkeys("\u00ad\u200b\ufeff"),  # They cannot be seen.
    }
)
_MARKUP = re.compile(r"\*\* | ` | \\(?=_)", re.VERBOSE)
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d) (?: , | \{,\} ) (?=\d{3}(?!\d))", re.VERBOSE)
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no space between words, nor does Korean before a particle.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]")
_NUMBER_BEGAN_EARLIER = re.compile(r"(?: \d[.,/:^-] | (?<![\w.])\. | (?<!\w)-\$? ) $", re.VERBOSE)
_NUMBER_GOES_ON = re.compile(r"\d | [,/:^-]\d | \.0*[1-9] | e[+-]?\d | _\w", re.VERBOSE)
_WORD_BEGAN_EARLIER = re.compile(r"(?: [^\W_]_+ | \w' | \bnon- ) $", re.VERBOSE)
_WORD_GOES_ON = re.compile(r"_+[^\W_] | 't\b | \+\+ | \#", re.VERBOSE)
_ELISION = re.compile(r"\b(?: [cdjlmnst] | qu | [dn]ell | all )'$", re.VERBOSE)  # As in "l'Italie".
_DENIED_OR_SECOND_CHOICE = re.compile(
    r"""
    (?: \b(?: not | never | neither | nor | or | or\ maybe | or\ perhaps ) | n't
      | (?: \bnot | \bnever | n't )\ (?: (?: say | think ) (?: \ it's | \ it\ is )? | call\ (?: it | this | that ) )
    )
    \ (?: (?: an? | the )\ )? ["'*(]* $
    """,
    re.VERBOSE,
)
# It ends the reference's sentence, and is no part of the phrase. That of "U.S." is.
_FULL_STOP = re.compile(r"(?<=\w) (?<!\.[^\W\d]) [.。] $", re.VERBOSE)
_FIRST_CHOICE = re.compile(r"""["'*)]*\ or\ (?!so\b)""", re.VERBOSE)
_AFTER_AN_ARTICLE = re.compile(r"\ (?! (?: is | because | and )\b ) \w | '\w", re.VERBOSE)


def holds_phrase(answer: str, phrase: str) -> bool:
    """Whether the answer says the phrase, in any letter case and spacing."""
    text = _folded(answer)
    phrase = _FULL_STOP.sub("", _folded(phrase))
    if not phrase:
        return False
    start = text.find(phrase)
    while start >= 0:
        end = start + len(phrase)
        before = text[max(start - _CONTEXT, 0) : start]
        after = text[end : end + _CONTEXT]
        if _starts_here(phrase, before) and _ends_here(phrase, after) and _is_meant(phrase, before, after):
            return True
        start = text.find(phrase, start + 1)
    return False


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Piece by piece, since `unicodedata` takes quadratic time over a long run of combining marks."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, piece) for piece in _PIECE.findall(text))


def _folded(text: str) -> str:
    text = normalized("NFKC", normalized("NFKC", text.translate(_TYPOGRAPHY)).casefold())
    text = _THOUSANDS_SEPARATOR.sub("", _MARKUP.sub("", text) or text)
    return " ".join(text.split())


def _is_in_a_word(character: str) -> bool:
    if not character or _UNSPACED.match(character):
        return False
    return unicodedata.category(character)[0] in "LMN"


def _starts_here(phrase: str, before: str) -> bool:
    if not _is_in_a_word(phrase[0]):
        return not (phrase[0] in "-." and before[-1:].isdecimal())
    if _is_in_a_word(before[-1:]):
        return False
    if phrase[0].isdecimal() and _NUMBER_BEGAN_EARLIER.search(before):
        return False
    return not _WORD_BEGAN_EARLIER.search(before) or bool(_ELISION.search(before))


def _ends_here(phrase: str, after: str) -> bool:
    if phrase[-1].isdecimal():
        return not _NUMBER_GOES_ON.match(after)  # A unit may follow at once, as in "7kg".
    if not _is_in_a_word(phrase[-1]):
        return True
    return not (_is_in_a_word(after[:1]) or _WORD_GOES_ON.match(after))


def _is_meant(phrase: str, before: str, after: str) -> bool:
    if _DENIED_OR_SECOND_CHOICE.search(before) or _FIRST_CHOICE.match(after):
        return False
    # The choices A and I are also English words.
    return not (phrase in ("a", "i") and _AFTER_AN_ARTICLE.match(after))
