"""nginx on loopback in front of some replicas, set up as the manual says, with a self-signed certificate."""

import grp
import os
import pwd
import re
import ssl
import subprocess
from contextlib import suppress

import httpx

from tests.support.harness.command import wait_until
from tests.support.harness.services import ROOT, free_port, program

_REQUEST = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=flash -addext subjectAltName=IP:127.0.0.1"
_TEMP_FOLDERS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class Nginx:
    def __init__(self, folder):
        self._folder = folder
        self._port = free_port()
        self.url = f"https://127.0.0.1:{self._port}"
        self.certificate = folder / "flash.pem"
        self._process = None
        folder.mkdir()

    def start(self, replicas):
        folder = self._folder
        files = ["-keyout", folder / "flash.key", "-out", self.certificate]
        subprocess.run([program("openssl"), *_REQUEST.split(), *files], check=True, capture_output=True)
        (folder / "nginx.conf").write_text(self._settings(replicas))
        self._process = subprocess.Popen([program("nginx"), "-e", folder / "error.log", "-c", folder / "nginx.conf"])
        wait_until(self._is_up, 60)

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _settings(self, replicas):
        site = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/operations/self-hosting.md").read_text(), re.DOTALL)[1]
        addresses = (replica.url.removeprefix("http://") for replica in replicas)
        site, upstreams = re.subn(r"(?<=server )\S+:8080", lambda _: next(addresses), site)
        site, listeners = re.subn(r"listen 443", f"listen 127.0.0.1:{self._port}", site)
        assert (upstreams, listeners) == (len(replicas), 1)
        site = site.replace("/etc/ssl", str(self._folder))
        temp = "".join(f"{name}_temp_path {self._folder / name};\n" for name in _TEMP_FOLDERS)
        user = f"user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};"
        one_process = f"{user} daemon off; master_process off; pid {self._folder / 'pid'};"
        return f"{one_process}\nevents {{}}\nhttp {{\naccess_log {self._folder / 'access.log'};\n{temp}{site}}}\n"

    def _is_up(self):
        assert self._process.poll() is None, (self._folder / "error.log").read_text()
        trusting = ssl.create_default_context(cafile=self.certificate)
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/v1/ready", verify=trusting, trust_env=False).is_success
