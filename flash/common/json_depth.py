"""How deeply JSON may be nested."""

from typing import Any

# The server refuses a body with more levels.
DEEPEST_JSON = 64


def is_deeper(value: Any, levels: int) -> bool:
    """Whether its lists and objects are nested in more than that many levels."""
    level = [value]
    for _ in range(levels + 1):
        nests = [one for one in level if isinstance(one, dict | list)]
        if not nests:
            return False
        level = [child for one in nests for child in (one.values() if isinstance(one, dict) else one)]
    return True
