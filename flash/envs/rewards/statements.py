"""Finds the words in which a text says "this is my answer": a box, a tag, `####` or "The answer is"."""

import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

# Only the last few of each kind are read, which keeps the time linear in a text that repeats itself.
_MAX_MARKERS = 8
_MAX_UNIT_WORDS = 3
_CONTEXT = 20  # How many characters before a marker are looked at.

_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{) | \\. | (?P<open>\{) | (?P<close>\})", re.VERBOSE)
_BETWEEN_LISTED_BOXES = re.compile(
    r"""
    (?: \\text | \\q?quad | \\[()\[\],;]? | [\s$*{}] )*+
    (?: (?: [^\W\d]++\ ){0,3}? (?: ,\s*+ )? (?P<word> or | and ) (?: \ maybe | \ perhaps )? | , )
    (?: \\text | \\q?quad | \\[()\[\],;]? | [\s$*{}] | [a-z]\ ?= )*+
    """,
    re.VERBOSE,
)
_HASHES = re.compile(r"(?<!\#) \#{4} (?!\#) [ \t]*+ (?! \**+ \d++[.)]\**+\ ++\S )", re.VERBOSE)  # No numbered heading.
_ANSWER_IS = re.compile(
    r"""
    (?: (?P<final>\bfinal\ ) | \b ) answer
    (?:
        (?: \ to\ [^.:\n]{1,60}? )? \**+ \ (?P<verb> is | would\ be | should\ be | must\ be | will\ be )\b \**+ :?
      | \**+ \ ?[:=]
      | \**+ \ *+ (?=\n)  # A heading.
    )
    (?: \*\*(?=\s) )? \s*+
    | (?P<chinese>答案) [是为:\uff1a]++ \s*+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_JSON_MEMBER = re.compile(
    r'"(?:final_)?answer" \ ?:\ ? (?: "(?P<text>[^"]++)" | (?P<number>-?\d[\d.eE+-]*+) )', re.VERBOSE
)
_FIRST_ITEM = re.compile(r"(?<=\n) 1[.)]\ \S", re.VERBOSE)
_SENTENCE = re.compile(
    r"""
    (?: \$\$ [^$]{1,500}+ \$\$ | \\\[ (?: (?!\\\]) [^$] ){1,500}+ \\\]  # Display maths may span lines.
      | [^.\n。] | \.(?!\s|$) | (?<=\bRs)\. | (?<=\bapprox)\.
    )*+
    """,
    re.VERBOSE,
)
_AFTERTHOUGHT = re.compile(
    r"""
      ,?\ (?: because | since | as | which | where | when | given | rather\ than | not )\b
    | ! (?: $ | \ [A-Z] )  # In prose it is no factorial.
    """,
    re.VERBOSE,
)
_RETRACTION = re.compile(
    r"\b(?: wait[,.!] | actually, | correction: | made\ a\ mistake | that(?:'s|\ is)\ wrong )",
    re.VERBOSE | re.IGNORECASE,
)
_SUPPOSITION = re.compile(r"\b(?: if | whether | suppose | assume )\ the\ $", re.VERBOSE | re.IGNORECASE)
_WORD = re.compile(r"(?<![\\a-zA-Z]) [a-zA-Z]{2,}+", re.VERBOSE)
_DIGIT = re.compile(r"\d")


class _Statement(NamedTuple):
    start: int
    text: str


def without_reasoning(text: str) -> str:
    """What follows a `<think>` block, in which any answer is only a try."""
    return text.rpartition("</think>")[2]


def stated_answer(text: str, is_value: Callable[[str], bool]) -> str | None:
    """What the text marks as its answer, if it marks anything.

    `is_value` tells "The answer is 14" from "The answer is found by adding", and `#### 14` from a heading.
    """
    firm = [_last_box(text), _last_tag(text), _last_json_member(text)]
    for hashes in deque(_HASHES.finditer(text), _MAX_MARKERS):
        sentence = _sentence_at(text, hashes.end())
        if is_value(sentence) and not _opens_the_working(text, hashes.end(), sentence):
            firm.append(_Statement(hashes.start(), sentence))
    passing = None
    for marker in deque(_ANSWER_IS.finditer(text), _MAX_MARKERS):
        sentence = _sentence_at(text, marker.end())
        statement = _Statement(marker.start(), _AFTERTHOUGHT.split(sentence, maxsplit=1)[0])
        if not is_value(statement.text) or _FIRST_ITEM.match(text, marker.end()):
            continue
        if _is_supposed(text, marker.start()) or _is_retracted(text[marker.end() :]):
            continue
        if marker["final"]:
            firm.append(statement)
        elif marker["verb"] or not _opens_the_working(text, marker.end(), sentence):
            passing = statement
    last = max(filter(None, firm), default=passing)
    return last.text if last else None


def _sentence_at(text: str, start: int) -> str:
    sentence = _SENTENCE.match(text, start)
    assert sentence  # It may be empty.
    return sentence[0]


def _opens_the_working(text: str, start: int, sentence: str) -> bool:
    """As in "Answer: 16 - 3 = 13 eggs are left. She sells them for..."."""
    is_bare = "=" not in sentence[3:] and len(_WORD.findall(sentence)) <= _MAX_UNIT_WORDS
    return not is_bare and bool(_DIGIT.search(text, start + len(sentence)))


def _is_supposed(text: str, start: int) -> bool:
    return bool(_SUPPOSITION.search(text, max(start - _CONTEXT, 0), start))


def _is_retracted(rest: str) -> bool:
    retraction = _RETRACTION.search(rest)
    return bool(retraction and _DIGIT.search(rest, retraction.end()))


def _last_tag(text: str) -> _Statement | None:
    end = text.rfind("</answer>")
    start = text.rfind("<answer>", 0, max(end, 0))
    if start < 0:
        return None
    return _Statement(start, text[start + len("<answer>") : end])


def _last_json_member(text: str) -> _Statement | None:
    members = deque(_JSON_MEMBER.finditer(text), 1)
    if not members:
        return None
    member = members.pop()
    return _Statement(member.start(), member["number"] or member["text"].replace("\\\\", "\\"))


def _last_box(text: str) -> _Statement | None:
    """With the boxes that are listed beside it: they are all the solutions, or a hedge."""
    boxes = _boxes(text)
    if not boxes:
        return None
    last = boxes.pop()
    content = last.content
    start = last.start
    for box in reversed(boxes):
        between = _BETWEEN_LISTED_BOXES.fullmatch(text, box.end, start)
        if not between:
            break
        if box.content != last.content:
            content = f"{box.content} {between['word'] or 'and'} {content}"
        start = box.start
    return _Statement(last.start, content)


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def _boxes(text: str) -> list[_Box]:
    """The last few that are closed, hold something, and hold no other box."""
    boxes: deque[_Box] = deque(maxlen=_MAX_MARKERS)
    opening = None
    depth = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token["box"]:
            opening = token
            depth = 1
        elif token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
        if opening and depth == 0:
            content = text[opening.end() : token.start()].strip()
            if content:
                boxes.append(_Box(opening.start(), token.end(), content))
            opening = None
    return list(boxes)
