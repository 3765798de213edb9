"""Network namespaces of a test's own, and real sshds. Nothing here changes this computer's network or its files."""

import ctypes
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import asyncssh
import psutil
import pytest

from tests.support.harness.command import wait_until
from tests.support.harness.services import program

_CLONE_NEWNET = 0x40000000


def require_root():
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        pytest.skip("needs root, to make namespaces")


class NetworkNamespace:
    """It has a loopback, and lasts until it is closed."""

    def __init__(self):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && read _"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def close(self):
        self._holder.communicate()

    def run(self, line):
        subprocess.run([*self.prefix, *shlex.split(line)], check=True)

    def socket(self):
        """A socket stays in the namespace of the thread that made it."""

        def make():
            with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return socket.socket()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(make).result()


class PortMapping:
    """Passes each connection to `address` on to `port` of another namespace's loopback, as a cloud's router would."""

    def __init__(self, outside, address, make_socket, port):
        self._listener = outside.socket()
        self._listener.bind(address)
        self._listener.listen()
        threading.Thread(target=self._accept, args=[make_socket, port], daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, make_socket, port):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = make_socket()
                far.connect_ex(("127.0.0.1", port))
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=_copy, args=pair, daemon=True).start()


def _copy(source, sink):
    with suppress(OSError):
        while block := source.recv(2**16):
            sink.sendall(block)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def with_sshds_accounts(home, command):
    """The command in a mount namespace that has the user and the folders which sshd wants, and `home` as root's."""
    (home / "passwd").write_text(f"root:*:0:0::{home}:/bin/sh\nsshd:*:999:65534::/var/empty:/bin/false\n")
    script = """
        mount --bind "$0/passwd" /etc/passwd
        mount -t tmpfs -o mode=755 none /var
        mount -t tmpfs -o mode=755 none /run
        mkdir -m 755 /var/empty /run/sshd
        exec "$@"
    """
    return [shutil.which("unshare"), "--mount", "/bin/sh", "-ec", script, str(home), *map(str, command)]


class LoginHost:
    """A machine of one's own: an sshd on loopback, and the lines of an OpenSSH config that lead to it."""

    def __init__(self, folder, port, variables, prefix=(), options=""):
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        self.folder = folder
        for name in ("host_key", "id"):
            key = asyncssh.generate_private_key("ssh-ed25519")
            (folder / name).touch(0o600)
            key.write_private_key(folder / name)
            key.write_public_key(folder / f"{name}.public")
        given = " ".join(f'"{name}={value}"' for name, value in variables.items())
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/id.public\n"
            f"StrictModes no\nPidFile none\nAuthenticationMethods publickey\nSetEnv {given}\n{options}\n"
        )
        sshd = [program("sshd"), "-D", "-e", "-f", folder / "sshd_config"]
        self._command = [*prefix, *with_sshds_accounts(self.home, sshd)]
        self.start()

    def start(self):
        log = self.folder / "sshd.log"
        with log.open("wb") as output:
            self._sshd = subprocess.Popen(self._command, stderr=output, env={"PATH": os.environ["PATH"]})
        wait_until(lambda: "listening" in log.read_text() or self._sshd.poll() is not None)
        assert self._sshd.poll() is None, log.read_text()

    def stop(self):
        """With its connections. What they have left running goes on."""
        with suppress(psutil.Error):
            first = psutil.Process(self._sshd.pid)
            for process in [*first.children(recursive=True), first]:
                with suppress(psutil.Error):
                    process.kill()
        self._sshd.wait()

    def config(self, name, address, port):
        known = self.folder / "known_hosts"
        known.write_text(f"[{address}]:{port} {(self.folder / 'host_key.public').read_text()}")
        return (
            f"Host {name}\n  HostName {address}\n  Port {port}\n  User root\n  IdentityFile {self.folder}/id\n"
            f"  IdentityAgent none\n  UserKnownHostsFile {known}\n"
        )

    def machines(self):
        return sorted(self.home.glob(".flash/ssh-host/*/machines/*"))

    def end_machines(self):
        """Those that a failed test has left."""
        for folder in self.machines():
            script = f"from flash.providers.ssh.agent import end; end({folder.name!r})"
            subprocess.run([sys.executable, "-c", script], env={"HOME": str(self.home)}, check=True)
