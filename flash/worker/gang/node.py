"""What a node knows of itself, from the variables that its provider has set."""

import os

from flash.common.interfaces import interface_with
from flash.core.gang import NODE_ADDRESS, NODE_RANK

# Between two check-ins. A failure must reach node 0 well within the ranks' ECHO_SECONDS.
CHECK_IN_SECONDS = 1


def node_rank() -> int:
    """0 also for a worker that has no gang."""
    return int(os.environ.get(NODE_RANK, 0))


def node_address() -> str:
    """Where the other nodes reach this one. Raises if the machine no longer has that address."""
    address = os.environ[NODE_ADDRESS]
    interface_with(address)
    return address
