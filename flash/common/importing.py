"""Large imports without the garbage collector, which would take a fifth of their time to find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or later collections would walk the libraries after all.
        gc.enable()
