"""A gang: the machines, or nodes, of one attempt. They find each other through the server, and node 0 leads."""

from ipaddress import ip_address
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from flash.core.machines import MOST_NODES
from flash.core.states import Reason

# The variables that a provider gives each node's worker, beside those of the launch.
NODE_RANK = "FLASH_NODE_RANK"
NODE_ADDRESS = "FLASH_NODE_ADDRESS"
MOST_LINES = 50
LONGEST_LINE = 4000


def require_private(address: str) -> str:
    """An IP address in its usual form. Whoever reaches a gang's ports can run code, so a public one is refused."""
    parsed = ip_address(address)
    if parsed.is_global or parsed.is_unspecified or parsed.is_multicast:
        raise ValueError(f"{address} is not a private address, and a gang's ports have no authentication")
    return str(parsed)


Address = Annotated[str, AfterValidator(lambda address: str(ip_address(address)))]
PrivateAddress = Annotated[str, AfterValidator(require_private)]
_Line = Annotated[str, Field(max_length=LONGEST_LINE)]


class StoreEndpoint(BaseModel):
    """Where node 0 has torchrun's store."""

    address: Address
    port: int = Field(ge=1, le=65535)


class NodeFailure(BaseModel):
    """How a node's trainer ended, and the last that it printed."""

    reason: Reason
    message: _Line
    output: list[_Line] = Field(default=[], max_length=MOST_LINES)


class CheckIn(BaseModel):
    """A node has its files, or has failed."""

    node_rank: int = Field(ge=0, lt=MOST_NODES)
    endpoint: StoreEndpoint | None = None
    """From node 0."""
    failure: NodeFailure | None = None
    download: _Line = ""
    """How much of the model it has fetched from the Hub, if more than at its last check-in."""


class GangState(BaseModel):
    """What a gang's nodes have said so far."""

    present: list[int] = []
    endpoint: StoreEndpoint | None = None
    failure: NodeFailure | None = None
    """The first. Later ones follow from it."""
    failed_node: int | None = None
    """The rank of the first that has failed, by its own word or its provider's."""
    download: str = ""
    """The latest news of one."""

    def after(self, check_in: CheckIn) -> "GangState":
        is_first_failure = check_in.failure and self.failed_node is None
        return GangState(
            present=sorted({*self.present, check_in.node_rank}),
            endpoint=self.endpoint or check_in.endpoint,
            failure=self.failure or check_in.failure,
            failed_node=check_in.node_rank if is_first_failure else self.failed_node,
            download=f"node {check_in.node_rank} {check_in.download}" if check_in.download else self.download,
        )


class Rendezvous(BaseModel):
    """What a node's torchrun needs to meet the others."""

    nodes: int
    node_rank: int
    address: Address
    """This node's own."""
    endpoint: StoreEndpoint
