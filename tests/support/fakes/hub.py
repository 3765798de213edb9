"""The part of the Hugging Face Hub's API that an upload uses, on loopback. Weights go by LFS, as they do there."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

TOKEN = "hf_may_write"
COMMIT = "c" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.objects = {}
        self.damages = False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, path, body, token):
        match path.strip("/").split("/"):
            case ["objects", digest]:
                self.objects[digest] = body
                return 200, {}
            case _ if token != f"Bearer {TOKEN}":
                return 401, {"error": "Invalid credentials"}
            case ["api", "validate-yaml"]:
                return 200, {"errors": [], "warnings": []}
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = "{organization}/{name}".format(**asked)
                status = 409 if name in self.repositories else 200
                is_private = asked.get("private", asked.get("visibility") == "private")
                self.repositories.setdefault(name, SimpleNamespace(private=is_private, files={}))
                return status, {"url": f"{self.url}/{name}"}
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                places = [
                    {**one, "actions": {"upload": {"href": f"{self.url}/objects/{one['oid']}"}}} for one in objects
                ]
                return 200, {"transfer": "basic", "objects": places}
            case [owner, name, "resolve", _, file]:
                return 200, self.repositories[f"{owner}/{name}"].files[file]
            case ["api", "models", owner, name, *action] if f"{owner}/{name}" in self.repositories:
                return 200, self._act(f"{owner}/{name}", action[:1], body)
        return 404, {"error": f"no route {path}"}

    def _act(self, name, action, body):
        files = self.repositories[name].files
        if action == ["preupload"]:
            modes = {one["path"]: "lfs" if _is_large(one["path"]) else "regular" for one in json.loads(body)["files"]}
            return {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if action == ["paths-info"]:
            return [_described(path, files[path]) for path in parse_qs(body.decode())["paths"] if path in files]
        if action == ["commit"]:
            for kind, value in (json.loads(line).values() for line in body.splitlines()):
                if kind == "deletedFile":
                    del files[value["path"]]
                elif kind != "header":
                    content = base64.b64decode(value["content"]) if kind == "file" else self.objects[value["oid"]]
                    files[value["path"]] = content[:-1] if self.damages and kind == "lfsFile" else content
            return {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        siblings = [{"rfilename": path} for path in files]
        return {"id": name, "private": self.repositories[name].private, "siblings": siblings, "sha": COMMIT}


def _is_large(path):
    return path.endswith(".safetensors")


def _described(path, content):
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return {"type": "file", "path": path, "size": len(content), "oid": blob, "lfs": lfs if _is_large(path) else None}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(urlsplit(self.path).path, body, self.headers.get("Authorization"))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


def cached_model(folder, name, home):
    """Puts a model's folder into the cache at `home`, and gives the variables under which it is read from there."""
    commit = "a" * 40
    repository = home / "hub" / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}
