"""Keeps a fault in one run's rows from stopping the reconciler for all others."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.exc import InterfaceError, OperationalError

from flash.server.metrics import RECONCILER_ERRORS

logger = logging.getLogger(__name__)


@contextmanager
def contained(subject: str) -> Iterator[None]:
    try:
        yield
    except (OperationalError, InterfaceError):  # The database is away for all of them.
        raise
    except Exception:
        RECONCILER_ERRORS.labels(threading.current_thread().name).inc()
        logger.exception("reconciling %s failed; going on with the others", subject)
