"""The values of a run's secrets: where they come from, and how they are kept out of logs."""

import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from dotenv import dotenv_values

from flash.common.text import read_text
from flash.core.errors import InputError

WANDB_KEY = "WANDB_API_KEY"
ENV_FILES = (".env.local", ".env")
LONGEST_VALUE = 2**16
# A shorter value is a placeholder such as `test`, and a shorter line of one, such as `{`, gives nothing away.
SHORTEST_SECRET = 8


def find_secrets(names: Sequence[str], folders: Iterable[Path], key: str = "environment.secrets") -> dict[str, str]:
    """Each name's first value that is not empty: in the shell, then in each folder's `.env.local` and `.env`."""
    files = env_files(folders)
    found = look_up(names, files)
    if missing := _blank(found):
        raise InputError(f"{key}: no value for {', '.join(missing)}; looked in the shell, {', '.join(map(str, files))}")
    _require_usable(found, key)
    return found


def env_files(folders: Iterable[Path]) -> list[Path]:
    """The dotenv files of those folders, in the order in which they are read."""
    return list(dict.fromkeys(folder.resolve() / name for folder in folders for name in ENV_FILES))


def look_up(names: Sequence[str], files: Iterable[Path]) -> dict[str, str]:
    """Empty for a name that has no value."""
    found = {name: os.environ.get(name, "") for name in names}
    for file in files:
        missing = _blank(found)
        if missing and file.is_file():
            values = dotenv_values(stream=io.StringIO(read_text(file, str(file))), interpolate=False)
            found |= {name: values.get(name) or "" for name in missing}
    return found


def require_secrets(names: Sequence[str], values: Mapping[str, str]) -> None:
    """Check the values that come with a submission against the names in its spec."""
    if missing := _blank({name: values.get(name, "") for name in names}):
        raise InputError(f"runtime_secrets: no value for {', '.join(missing)}, which the spec names")
    if extra := len(values.keys() - {*names, WANDB_KEY}):  # Counted, not quoted: a value may have been given as a name.
        raise InputError(f"runtime_secrets: the spec does not name {extra} of them")
    _require_usable(values, "runtime_secrets")


def mask(text: str, values: Iterable[str] | Mapping[str, str]) -> str:
    """Hides each value: as it is, as Python, JSON or a URL would quote it, and line by line."""
    forms = _forms(tuple(values.values() if isinstance(values, Mapping) else values))
    present = [form for form in forms if form in text]
    return re.sub("|".join(map(re.escape, present)), "***", text) if present else text


def without_placeholders(values: Iterable[str]) -> list[str]:
    """Those to mask in prompts and answers, where a short value would match plain words. Logs mask them all."""
    return [value for value in values if len(value.strip()) >= SHORTEST_SECRET]


@lru_cache(maxsize=1)  # For the lines of one report.
def _forms(values: tuple[str, ...]) -> list[str]:
    """Longest first."""
    forms = set()
    for value in values:
        forms |= {value, value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe="")}
        forms |= {line for line in map(str.strip, value.splitlines()) if len(line) >= SHORTEST_SECRET}
    return sorted(filter(None, forms), key=len, reverse=True)


def _blank(values: Mapping[str, str]) -> list[str]:
    return [name for name, value in values.items() if not value.strip()]


def _require_usable(values: Mapping[str, str], key: str) -> None:
    for name, value in values.items():
        if re.search(r"[\x00\ud800-\udfff]", value) or len(value.encode()) > LONGEST_VALUE:
            raise InputError(f"{key}: {name} must be UTF-8 text of at most {LONGEST_VALUE:,} bytes, without NUL")
