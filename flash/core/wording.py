"""Small pieces of messages."""

HALF_A_PAIR = "the text holds half of a surrogate pair, as a cut-off emoji does"


def counted(number: int, noun: str) -> str:
    """As in `1 row` and `2 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(usd: float) -> str:
    """Half a cent goes up, however the sum was formed. The dashboard's format.js does the same."""
    nudged = usd + 1e-9
    return f"${nudged:,.2f}" if usd == 0 or nudged >= 0.01 else f"${nudged:.4f}"


def duration(seconds: float) -> str:
    """In seconds, minutes or hours."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{round(seconds / 60, 1):g} min" if seconds < 7200 else f"{round(seconds / 3600, 1):,g} h"


def on_machines(nodes: int) -> str:
    """What follows `16 x H100` where they are a gang's."""
    return f" on {nodes} machines" if nodes > 1 else ""
