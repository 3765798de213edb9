"""A TCP balancer on loopback. It passes over a replica that is down, and loses some answers on purpose."""

import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import httpx


class Balancer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, replicas, random):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.random = random
        self.ports = [httpx.URL(replica.url).port for replica in replicas]
        self.loss = 0
        self.lost = 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Relay(BaseRequestHandler):
    def handle(self):
        ports = self.server.ports
        for port in self.server.random.sample(ports, len(ports)):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as replica:
                with suppress(OSError):
                    self._pass_on(replica)
                return

    def _pass_on(self, replica):
        others = {self.request: replica, replica: self.request}
        for end in others:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for end in select.select(list(others), [], [])[0]:
                if not (block := end.recv(2**18)):
                    return
                if end is replica and block.startswith(b"HTTP/") and self.server.random.random() < self.server.loss:
                    self.server.lost += 1  # The replica has acted, and its client will never know.
                    return
                others[end].sendall(block)
