"""SSH to a rented machine: its keys, the sshd that its container starts, and the forward to it."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import asyncssh

from flash.providers.base import SSH_PORT, LaunchRequest, SshAddress
from flash.providers.ssh.forwards import CONNECTION_OPTIONS

# Where the worker finds the server, on its container's loopback.
FORWARD_PORT = 7433
# The script travels in a variable, since Vast leaves no room for it beside the worker's command.
_START = 'eval "$(echo "$FLASH_SSHD" | base64 -d)"'


@dataclass(frozen=True)
class SshKeys:
    """What the server keeps of the two key pairs that it has made for one machine, in OpenSSH's formats."""

    client_private: str = field(repr=False)
    host_public: str


def with_sshd(request: LaunchRequest) -> tuple[LaunchRequest, SshKeys]:
    """The same launch with an sshd beside its worker. The host key is made here, so the first connection is pinned."""
    client = asyncssh.generate_private_key("ssh-ed25519")
    host = asyncssh.generate_private_key("ssh-ed25519")
    files = {
        "FLASH_SSHD": Path(__file__).with_name("start_sshd.sh").read_bytes(),
        "FLASH_SSHD_HOST_KEY": host.export_private_key(),
        "FLASH_SSHD_CLIENT_KEY": client.export_public_key(),
    }
    variables = {
        **request.variables,
        **{name: base64.b64encode(content).decode() for name, content in files.items()},
        "FLASH_SSHD_PORT": str(SSH_PORT),
        "FLASH_API_URL": f"http://127.0.0.1:{FORWARD_PORT}",
    }
    request = replace(request, variables=variables, command=["sh", "-c", _START, "sh", *request.command], has_sshd=True)
    return request, SshKeys(client.export_private_key().decode(), host.export_public_key().decode())


@dataclass(frozen=True)
class RentedTarget:
    """A rented machine's sshd. None of this user's own keys or settings is used for it."""

    address: SshAddress
    keys: SshKeys

    @asynccontextmanager
    async def forward(self, port: int) -> AsyncIterator[asyncssh.SSHClientConnection]:
        async with asyncssh.connect(
            self.address.host,
            self.address.port,
            username="root",
            client_keys=[asyncssh.import_private_key(self.keys.client_private)],
            known_hosts=([asyncssh.import_public_key(self.keys.host_public)], [], []),
            config=None,
            agent_path=None,
            gss_host=None,
            **CONNECTION_OPTIONS,
        ) as connection:
            await connection.forward_remote_port("127.0.0.1", FORWARD_PORT, "127.0.0.1", port)
            yield connection
