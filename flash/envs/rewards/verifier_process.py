"""The program that `verifier` runs. It answers each line of JSON with `true` or `false`, until its input closes."""

import contextlib
import json
import logging
import resource
import signal
import sys
import warnings
from dataclasses import replace
from typing import Any

CPU_SECONDS = 5  # Not wall time, so that a busy machine changes no score.
MEMORY_BYTES = 2 * 1024**3
# Math-Verify takes a difference below its precision for none. At its default of 15 digits, 2^{-99} equals 2^{-98}.
EXACT_PRECISION = 300
FLOAT_PRECISION = 15


def parsed(formula: str) -> list[Any]:
    """The formula as SymPy's object, if it can be read, and as normalised text."""
    from math_verify import LatexExtractionConfig, parse

    # Its removal of units is off, since it also makes 2 of 2ab, and of 2t.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    return parse(
        f"$${formula} $$",
        extraction_config=[LatexExtractionConfig(normalization_config=normalization)],
        extraction_mode="first_match",  # Or else a piece of a formula that it cannot read stands for the whole.
        parsing_timeout=None,
    )


def equal(answer: str, reference: str, places: int) -> bool:
    """Whether Math-Verify finds the two formulas equal."""
    from math_verify import verify

    precision = FLOAT_PRECISION if "." in answer + reference else EXACT_PRECISION
    return verify(
        parsed(reference), parsed(answer), float_rounding=places, numeric_precision=precision, timeout_seconds=None
    )


def main() -> None:
    """Serve comparisons. One that passes its time ends the process, even inside a C function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, whose end closes the input.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.disable()
    warnings.simplefilter("ignore")
    replies = sys.stdout
    sys.stdout = sys.stderr
    equal("x + 1", "1 + x", places=1)  # The imports are not charged to the first answer.
    with contextlib.suppress(ValueError, OSError):  # The limit may be lower already, and macOS refuses any.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        is_equal = equal(**json.loads(line))
        print(json.dumps(bool(is_equal)), file=replies, flush=True)


if __name__ == "__main__":
    main()
