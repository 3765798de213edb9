"""A stand-in for Docker's engine, on a Unix socket of its own. Its containers are real processes."""

import json
import re
import shutil
import socketserver
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.fakes.container import Container

VERSION = "1.52"


class FakeEngine:
    """`images` and `registry` give each image's own variables."""

    def __init__(self, folder, images=(), registry=()):
        self.folder = folder
        self.images = dict(images)
        self.registry = dict(registry)
        self.created = {}
        self.processes = {}
        self.pulls = []
        self.may_pull = threading.Event()
        self.has_nvidia_runtime = True
        self.loses_replies = False
        self.may_pull.set()
        self.socket = Path(tempfile.mkdtemp()) / "engine.sock"  # A socket's path must be short.
        self._server = socketserver.ThreadingUnixStreamServer(str(self.socket), _Handler)
        self._server.engine = self
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for process in list(self.processes.values()):
            process.kill()
        shutil.rmtree(self.socket.parent)

    def answer(self, method, path, query, body):
        if path == "/_ping":
            return 200, "OK"
        if not path.startswith(f"/v{VERSION}/"):
            return 400, {"message": "client version is too old"}
        match [method, *path.split("/")[2:]]:
            case ["GET", "containers", "json"]:
                (label,) = json.loads(query["filters"])["label"]
                listed = [self._summary(name) for name, one in list(self.created.items()) if label in one["Labels"]]
                return 200, [one for one in listed if query.get("all") == "1" or one["State"] == "running"]
            case ["GET", "images", *name, "json"]:
                return (200, {}) if _tagged("/".join(name)) in self.images else (404, {"message": "No such image"})
            case ["POST", "images", "create"]:
                return self._pull(query["fromImage"])
            case ["POST", "containers", "create"]:
                return self.create(query["name"], body)
            case [_, "containers", name, *_] if name not in self.created:
                return 404, {"message": f"No such container: {name}"}
            case ["POST", "containers", name, "start"]:
                return self.start(name)
            case ["DELETE", "containers", name]:
                return self._remove(name, query.get("force") == "1")
        return 404, {"message": "page not found"}

    def create(self, name, container):
        if name in self.created:
            return 409, {"message": f'Conflict. The container name "/{name}" is already in use'}
        if _tagged(container["Image"]) not in self.images:
            return 404, {"message": f"No such image: {container['Image']}"}
        self.created[name] = container | {"Created": int(time.time())}
        return 201, {"Id": name.encode().hex(), "Warnings": []}

    def start(self, name):
        container = self.created[name]
        if container["HostConfig"].get("DeviceRequests") and not self.has_nvidia_runtime:
            return 500, {"message": 'could not select device driver "" with capabilities: [[gpu]]'}
        variables = self.images[_tagged(container["Image"])] | dict(one.split("=", 1) for one in container["Env"])
        try:
            self.processes[name] = Container(self.folder / name, container["Entrypoint"], variables)
        except FileNotFoundError as error:
            return 400, {"message": f'exec: "{error.filename}": executable file not found in $PATH'}
        return 204, ""

    def _remove(self, name, force):
        if process := self.processes.get(name):
            if process.status is None and not force:
                return 409, {"message": "cannot remove container: container is running"}
            process.kill()
        del self.created[name]
        return 204, ""

    def _pull(self, image):
        self.pulls.append(image)
        self.may_pull.wait()
        lines = [{"status": f"Pulling from {image}"}]
        if image in self.registry:
            self.images[image] = self.registry[image]
        else:
            lines.append({"errorDetail": {"message": f"manifest for {image} not found"}})
        return 200, "".join(json.dumps(line) + "\r\n" for line in lines)

    def _summary(self, name):
        process = self.processes.get(name)
        container = self.created[name]
        state = "created"
        status = "Created"
        if process:
            state, status = ("running", "Up") if process.status is None else ("exited", f"Exited ({process.status})")
        shown = {key: container[key] for key in ("Image", "Labels", "Created")}
        return shown | {"Id": name.encode().hex(), "Names": [f"/{name}"], "State": state, "Status": status}


def _tagged(image):
    return image if re.search(r":[^/]+$", image) else f"{image}:latest"


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        engine = self.server.engine
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, reply = engine.answer(self.command, unquote(url.path), dict(parse_qsl(url.query)), body)
        if engine.loses_replies and self.command == "POST":
            return
        self.send_response(status)
        self.send_header("Api-Version", VERSION)
        self.end_headers()
        if reply != "":
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST = do_DELETE = _answer

    def log_message(self, *_):
        pass
