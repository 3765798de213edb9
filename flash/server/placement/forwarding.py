"""Which machines the server dials by SSH, because their workers cannot call it."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import select

from flash.common.addresses import reach_of
from flash.core.states import AttemptState
from flash.providers.base import LaunchRequest, Machine, SshAddress
from flash.providers.registry import provider_class
from flash.providers.ssh.forwards import ForwardTarget
from flash.providers.ssh.provider import SshProvider
from flash.providers.ssh.rented import RentedTarget, SshKeys, with_sshd
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import OPEN, AttemptRow, MachineRow
from flash.server.storage.encryption import SealedError

# A container that has begun to run may need this long to install its sshd.
SSHD_START = timedelta(minutes=5)


def is_on_this_machine(plane: ControlPlane, provider: str) -> bool:
    """Whether the provider is a stand-in whose API, and so whose machines, are on loopback."""
    return reach_of(getattr(plane.providers.get(provider), "url", "")) == "loopback"


def rents_with_sshd(plane: ControlPlane, provider: str) -> bool:
    """Whether a machine that is rented there now would reach the server through a forward."""
    if plane.settings.public_url or is_on_this_machine(plane, provider):
        return False
    return provider_class(provider).capabilities.exposes_ssh


def add_sshd(plane: ControlPlane, machine: MachineRow, request: LaunchRequest) -> LaunchRequest:
    """The launch with an sshd. Its keys are stored with the machine, so that a restarted server can dial it."""
    request, keys = with_sshd(request)
    machine.ssh_client_key = plane.vault.seal(keys.client_private)
    machine.ssh_host_key = keys.host_public
    return request


def is_forwarded(machine: MachineRow) -> bool:
    """Whether its worker reaches the server only while the server has dialled it."""
    return bool(machine.ssh_host_key) or provider_class(machine.provider).capabilities.is_dialled


def why_never_reached(plane: ControlPlane, attempt: AttemptRow) -> str | None:
    """For a rented machine that has been dialled, and has never answered."""
    status = plane.forwards.statuses.get(attempt.machine.name)
    is_starting = attempt.state is AttemptState.STARTING and attempt.machine.ssh_host_key
    if not is_starting or not status or status.has_been_up or plane.clock() - status.since < SSHD_START:
        return None
    return f"its machine at {attempt.machine.provider} could never be reached by SSH: {status.fault}"


def keep_forwards(plane: ControlPlane, provider_name: str, listed: Sequence[Machine]) -> None:
    """Brings the forwards into line with a provider's listing, which is where addresses come from."""
    provider = plane.providers[provider_name]
    targets: dict[str, ForwardTarget] = {}
    if isinstance(provider, SshProvider):
        for one in listed:
            targets.update(provider.targets_of(one.name))
    elif addresses := _addresses(plane, provider_name, listed):
        keys = select(MachineRow.name, MachineRow.ssh_client_key, MachineRow.ssh_host_key)
        with plane.reads.begin() as session:
            rows = session.execute(keys.where(OPEN, MachineRow.provider == provider_name)).all()
        for name, client_key, host_key in rows:
            if client_key and host_key and name in addresses:
                with suppress(SealedError):  # Then it is lost like any machine that cannot be reached.
                    targets[name] = RentedTarget(addresses[name], SshKeys(plane.vault.open(client_key), host_key))
    plane.forwards.keep(provider_name, targets)


def _addresses(plane: ControlPlane, provider: str, listed: Sequence[Machine]) -> dict[str, SshAddress]:
    """One that a listing leaves out keeps its last, or its worker could not show that it is still there."""
    kept = plane.forwards.targets_of(provider)
    last = {name: target.address for name, target in kept.items() if isinstance(target, RentedTarget)}
    return last | {one.name: one.ssh_address for one in listed if one.ssh_address}
