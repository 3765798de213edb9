"""The server's SSH forwards without a network: a test dials in their place."""

import base64
from concurrent.futures import Future

import asyncssh

from flash.providers.ssh.forwards import Forwards


class FakeForwards(Forwards):
    def __init__(self, clock):
        super().__init__(clock)
        self._checked = set()

    def _start(self, name, target):
        return Future()

    def targets(self):
        return {name: target for kept in self._kept.values() for name, (target, _) in kept.items()}

    def dial(self, machine, is_cut=False):
        """Whether the server reaches that machine of a fake cloud: it must have its address, and keys that fit."""
        target = self.targets().get(machine.name)
        if target is None or target.address != machine.public_ssh:
            return False
        if target not in self._checked:
            host, client = (base64.b64decode(machine.variables[f"FLASH_SSHD_{one}_KEY"]) for one in ("HOST", "CLIENT"))
            assert asyncssh.import_private_key(host).export_public_key().decode() == target.keys.host_public
            assert asyncssh.import_private_key(target.keys.client_private).export_public_key() == client
            self._checked.add(target)
        self._note(machine.name, not is_cut, "the connection was cut" if is_cut else "")
        return not is_cut
