"""A real PostgreSQL and a real S3 server on loopback, from `make tools`."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support.harness.command import wait_until
from tests.support.paths import ROOT

BUCKET = "flash"


def program(name):
    """From `make tools`, or from PATH. Its absence skips the test, except in CI."""
    prefixes = [ROOT / ".tools" / prefix for prefix in (".", "llama.cpp", "ollama", "openssh", "uv")]
    folders = [*(str(prefix / "bin") for prefix in prefixes), *os.get_exec_path()]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: run `make tools`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    def __init__(self, durable=False):
        """Unless `durable`, it does not wait for the disk. That loses nothing when only its processes are killed."""
        self._programs = Path(program("postgres")).parent
        self._durable = durable
        self._folder = Path(tempfile.mkdtemp(prefix="flash-postgres-"))
        self.port = free_port()
        self._prefix = []
        self._user = None
        if os.getuid() == 0:  # PostgreSQL refuses root. In a namespace it is another user, who can read the tools.
            if shutil.which("unshare") and not subprocess.run(["unshare", "--user", "true"]).returncode:
                self._prefix = ["unshare", "--user"]
            else:
                self._user = "nobody"
                shutil.chown(self._folder, self._user)
        self._run("initdb", "--auth=trust", "--username=flash", "--encoding=UTF8", "--no-locale", "--no-sync").wait()
        self.start()

    def start(self):
        settings = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        settings |= {"fsync": "on" if self._durable else "off", "timezone": "Asia/Kathmandu"}
        self._process = self._run("postgres", *(f"--{key}={value}" for key, value in settings.items()))
        wait_until(self._is_up, 60)

    def crash(self):
        """It recovers from its log at the next start."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)

    def url(self, database):
        return f"postgresql://flash@127.0.0.1:{self.port}/{database}"

    def create(self, template="template1"):
        """A new database. Returns its name."""
        self.execute(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(6)}')} TEMPLATE {template}")
        return name

    def execute(self, statement, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            connection.execute(statement)

    def _is_up(self):
        import psycopg

        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError):
            self.execute("SELECT 1")
            return True

    def _run(self, name, *arguments):
        command = [*self._prefix, self._programs / name, "-D", self._folder / "data", *arguments]
        with (self._folder / "log").open("a") as log:
            return subprocess.Popen(command, user=self._user, cwd=self._folder, stdout=log, stderr=log)


class S3:
    def __init__(self):
        import boto3

        minio = program("minio")
        user = "flash"
        password = secrets.token_hex(16)
        self._folder = Path(tempfile.mkdtemp(prefix="flash-s3-"))
        url = f"http://127.0.0.1:{free_port()}"
        self.variables = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        own = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        command = [minio, "server", "--quiet", "--address", url.removeprefix("http://"), self._folder / "data"]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, env=own | {"HOME": str(self._folder)}, stdout=log, stderr=log)
        wait_until(lambda: self._is_up(url), 60)
        self.client = boto3.Session(user, password, region_name="us-east-1").client("s3", endpoint_url=url)
        self.client.create_bucket(Bucket=BUCKET)

    def new_url(self):
        """A folder of the bucket that nothing else uses."""
        return f"s3://{BUCKET}/{secrets.token_hex(6)}"

    def close(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def _is_up(self, url):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/minio/health/cluster", trust_env=False).is_success
