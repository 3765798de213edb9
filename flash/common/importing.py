"""Large imports without the garbage collector, which would take a fifth of their time to find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, and keeps it away from what was made meanwhile."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or later collections would walk the libraries after all.
        gc.enable()
