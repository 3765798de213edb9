"""With ALL_PROXY naming a SOCKS proxy, Flash's clients go through it, except to loopback."""

import asyncio
import os
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import BaseRequestHandler, ThreadingTCPServer

import httpx
import pytest
import requests
from websockets.exceptions import InvalidStatus

from flash.client import Client
from flash.common.addresses import align_proxy_variables
from flash.core.errors import FlashError
from flash.serve.tunnel_client import TunnelClient
from flash.server.storage.s3 import S3Store
from tests.support.harness.command import Flash
from tests.support.harness.control_plane import World
from tests.support.harness.http_server import ServedWorld

FAR = "http://plane.test"  # Only the proxy knows this name.


class Socks(BaseRequestHandler):
    """Notes the host that it is asked for, and connects to the test's server whatever that is."""

    def handle(self):
        client = self.request
        client.recv(257)
        client.sendall(b"\x05\x00")
        request = client.recv(262)
        self.server.asked.append(request[5:-2].decode() if request[3] == 3 else socket.inet_ntoa(request[4:8]))
        with socket.create_connection(("127.0.0.1", httpx.URL(self.server.plane).port)) as plane:
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
            while data := (source := select.select([client, plane], [], [])[0][0]).recv(2**16):
                (plane if source is client else client).sendall(data)


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    with ServedWorld(World(tmp_path, shared=True)) as plane, ThreadingTCPServer(("127.0.0.1", 0), Socks) as server:
        server.daemon_threads = True
        server.asked = []
        server.plane = plane.url
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        monkeypatch.setattr(os, "environ", variables | {"ALL_PROXY": f"socks5://127.0.0.1:{server.server_address[1]}"})
        yield server
        server.shutdown()


def test_the_client_takes_the_proxy_but_not_to_loopback(proxy):
    assert Client(proxy.plane, "key").me().operator and not proxy.asked
    assert Client(FAR, "key").me().operator and proxy.asked == ["plane.test"]


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_the_command_takes_it(proxy, tmp_path, scheme):
    address = os.environ["ALL_PROXY"].replace("socks5", scheme)
    flash = Flash(tmp_path / "data", FLASH_API_URL=FAR, FLASH_API_KEY="key", ALL_PROXY=address)
    assert flash.json("runs", "list") == [] and set(proxy.asked) == {"plane.test"}


@pytest.mark.parametrize("library", [httpx, requests])  # The hub's, and W&B's and pip's.
def test_other_libraries_take_it_but_not_to_loopback(proxy, library):
    align_proxy_variables()
    assert library.get(f"{proxy.plane}/v1/health").status_code == 200 and not proxy.asked
    assert library.get(f"{FAR}/v1/health").status_code == 200 and proxy.asked == ["plane.test"]


def test_a_hosts_websocket_takes_it(proxy):
    async def dial():
        await TunnelClient(FAR, "no worker's token", None, print)._connect()

    align_proxy_variables()
    with pytest.raises(InvalidStatus, match=r"40[13]"):  # The server's own answer.
        asyncio.run(dial())
    assert proxy.asked == ["plane.test"]


def test_a_proxy_of_an_unknown_kind_is_a_plain_error(proxy):
    os.environ["ALL_PROXY"] = "gopher://me:hunter2@127.0.0.1:1"
    with pytest.raises(FlashError, match="proxy variable") as raised:
        Client(FAR, "key")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("scheme", "is_taken"), [("socks5", False), ("http", True)])
def test_a_bucket_is_reached_past_a_proxy_that_boto_cannot_speak_to(monkeypatch, scheme, is_taken):
    asked = []

    class Bucket(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "3")
            self.end_headers()

    with ThreadingTCPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        address = f"127.0.0.1:{server.server_address[1]}"
        variables = {"ALL_PROXY": f"{scheme}://{address}", "AWS_ENDPOINT_URL": f"http://{address}"}
        variables |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_EC2_METADATA_DISABLED": "true"}
        monkeypatch.setattr(os, "environ", variables)
        align_proxy_variables()
        del variables["no_proxy"], variables["NO_PROXY"]  # So this server stands for a distant one.
        try:
            assert S3Store("s3://bucket").size("a" * 64) == 3
        finally:
            server.shutdown()
    assert [path.startswith("http://") for path in asked] == [is_taken]
