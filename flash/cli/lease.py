"""`--cancel-on-exit`: a run lasts only as long as the command that follows it."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flash.cli.output import console
from flash.client import Client
from flash.core.errors import ConflictError, FlashError
from flash.core.wire import LEASE_SECONDS
from flash.core.wording import duration

RENEW_SECONDS = 20
# A CI runner kills its job some ten seconds after asking it to stop.
CANCEL_PATIENCE_SECONDS = 3


@contextmanager
def cancelled_on_exit(client: Client, run_id: str) -> Iterator[None]:
    """Renews the run's lease, and cancels it if the block raises. After a `kill -9`, the lease runs out instead."""
    has_left = threading.Event()

    def renew() -> None:
        while not has_left.wait(RENEW_SECONDS):
            with suppress(FlashError):  # The follower reports a server that is away.
                client.renew_lease(run_id)

    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Not under `nohup`.
        signal.signal(signal.SIGHUP, lambda *_: sys.exit(128 + signal.SIGHUP))
    try:
        client.renew_lease(run_id)  # A run that was submitted earlier may have none.
        threading.Thread(target=renew, daemon=True).start()
        yield
    except BaseException:
        _cancel(client, run_id)
        raise
    finally:
        has_left.set()


def _cancel(client: Client, run_id: str) -> None:
    client.patience = CANCEL_PATIENCE_SECONDS
    client.on_outage = lambda _: None
    try:
        client.cancel(run_id)
    except ConflictError:  # It has ended.
        return
    except FlashError as error:
        console.warn(f"{error}. The server cancels {run_id} after {duration(LEASE_SECONDS)} without its follower")
    else:
        console.note(f"\nCancelled {run_id}. To go on with it: flash runs resume {run_id}")
