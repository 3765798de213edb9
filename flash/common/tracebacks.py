"""Reads the traceback with which a user's code failed."""

import re

_HEADER = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"^([\w.]+)(?:: .*)?$", re.MULTILINE)
# The paths of the user's own files are relative to their folder, and those of libraries are not.
_OWN_FRAME = re.compile(r'^  File "([^/"<\n][^"\n]*)", line (\d+)', re.MULTILINE)
_OUTAGE = re.compile(
    r"Connect|(Read|Write|Pool)Timeout|RateLimit|HTTP|URLError|API|Server|Service|Overload|Authentication"
    r"|^(httpx|requests|urllib3|aiohttp|openai|anthropic|socket)\."
)
LONGEST_CAUSE = 300


def exception_of(text: str) -> str:
    """The class of the exception that ends the traceback. A time-out and a dead process have none."""
    found = _last_exception(text)
    return found[1] if found else ""


def is_outage(exception: str) -> bool:
    """Whether that class tells of a service that the code calls, and not of the code."""
    return bool(_OUTAGE.search(exception))


def cause_of(text: str) -> str | None:
    """In one line: the exception that ends the traceback, and the last place in the user's own files."""
    found = _last_exception(text)
    if not found:
        return None
    cause = found[0] if len(found[0]) <= LONGEST_CAUSE else f"{found[0][:LONGEST_CAUSE]}..."
    frames = _OWN_FRAME.findall(text)
    if not frames:
        return cause
    file, line = frames[-1]
    return f"{file} line {line}: {cause}"


def _last_exception(text: str) -> re.Match[str] | None:
    _, header, rest = text.rpartition(_HEADER)
    return _EXCEPTION.search(rest) if header else None
