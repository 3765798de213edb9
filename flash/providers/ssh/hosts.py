"""A host that the user can log in to, by its name in OpenSSH's config: calls to the agent there, and the forward."""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asyncssh

from flash.providers.base import DeclinedError, ProviderError
from flash.providers.ssh.forwards import CONNECTION_OPTIONS, fault_of

CALL_SECONDS = 150
_COMMAND_NOT_FOUND = 127


class HostUnreachableError(ProviderError):
    """No connection was made, so nothing was done."""


@dataclass(frozen=True)
class SshHost:
    """Its address, user, keys, jump hosts and known hosts are all as the config says."""

    name: str
    config: Path | None = None
    """In place of ~/.ssh/config."""

    async def connect(self) -> asyncssh.SSHClientConnection:
        by_hand = f"`ssh {f'-F {self.config} ' if self.config else ''}{self.name}`"
        config = [self.config] if self.config else ()
        try:
            return await asyncssh.connect(self.name, config=config, ignore_encrypted=True, **CONNECTION_OPTIONS)
        except asyncssh.HostKeyNotVerifiable:
            raise DeclinedError(
                f"{self.name}: its host key is unknown or has changed; check it with {by_hand}"
            ) from None
        except asyncssh.PermissionDenied:
            advice = (
                f"{by_hand} must work with no password, by a key file or by the ssh-agent that the server started with"
            )
            raise DeclinedError(f"{self.name}: the login was refused; {advice}") from None
        except (ValueError, FileNotFoundError) as error:
            raise DeclinedError(f"{self.name}: its SSH config cannot be used: {fault_of(error)}") from None
        except socket.gaierror as error:
            raise HostUnreachableError(
                f"{self.name} has no address ({error.strerror}); check its name with {by_hand}"
            ) from None
        except (OSError, asyncssh.Error) as error:
            raise HostUnreachableError(f"{self.name} cannot be reached: {fault_of(error)}") from None

    async def call(self, connection: asyncssh.SSHClientConnection, action: str, **arguments: object) -> Any:
        """Runs a function of agent.py there. Its arguments go by stdin, where no shell and no other user reads them."""
        source = Path(__file__).with_name("agent.py").read_text(encoding="utf-8")
        script = f"{source}\nmain({json.dumps([action, arguments])!r})\n"
        options: dict[str, Any] = {"request_pty": False, "errors": "replace", "timeout": CALL_SECONDS}
        try:
            result = await connection.run("python3 -I -", input=script, **options)
        except (OSError, asyncssh.Error) as error:
            raise ProviderError(f"{self.name}: {fault_of(error)}") from None
        if result.exit_status == _COMMAND_NOT_FOUND:
            raise DeclinedError(f"{self.name} has no `python3` on the PATH of `ssh {self.name} COMMAND`")
        try:
            if result.exit_status == 0:
                return json.loads(_last_line(result.stdout))  # A login script may print something first.
        except ValueError:
            pass
        raise ProviderError(f"{self.name}: {_last_line(result.stderr)[:300] or 'its Python gave no answer'}")


@dataclass(frozen=True)
class HostTarget:
    """One machine on a host."""

    host: SshHost
    machine: str

    @asynccontextmanager
    async def forward(self, port: int) -> AsyncIterator[asyncssh.SSHClientConnection]:
        async with await self.host.connect() as connection:
            path = await self.host.call(connection, "new_socket", name=self.machine)
            try:
                await connection.forward_remote_path_to_port(path, "127.0.0.1", port)
            except asyncssh.ChannelListenError:
                raise ProviderError(f"the sshd of {self.host.name} does not allow remote forwarding") from None
            yield connection


def _last_line(output: object) -> str:
    return str(output or "").strip().rpartition("\n")[2]
