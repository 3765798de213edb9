"""As much of a W&B server as the real client needs to send it a run, on loopback."""

import base64
import gzip
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from tests.support.fakes.loopback import Loopback

KEY = "f" * 20 + "0123456789" * 2
HISTORY = "wandb-history.jsonl"
SUMMARY = "wandb-summary.json"


class FakeWandb(Loopback):
    def __init__(self):
        self.is_down = False
        self.takes_tables = True
        self.runs = {}
        self.streams = {}
        self.uploads = {}
        self.exit_codes = []
        self.heard = b""
        super().__init__(_Handler, fake=self)

    def lines(self, run, name=HISTORY):
        return [json.loads(line) for line in self.streams.get((run, name), [])]

    def tables(self, name):
        """Each as a list of rows, by column."""
        found = [json.loads(data) for path, data in self.uploads.items() if f"media/table/{name}" in path]
        return [[dict(zip(one["columns"], row, strict=True)) for row in one["data"]] for one in found]

    def answer(self, method, path, authorization, body):
        self.heard += body
        if self.is_down:
            return 503, {}
        if method == "PUT":
            self.uploads[path] = body
            return 200, {}
        if authorization not in (f"Basic {base64.b64encode(f'api:{KEY}'.encode()).decode()}", f"Bearer {KEY}"):
            return 401, {"errors": [{"message": "user is not logged in"}]}
        asked = json.loads(body or "{}")
        if path.endswith("/file_stream"):
            return 200, self._stream(path.split("/")[-2], asked)
        operation = asked.get("operationName") or re.findall(r"\w+", asked.get("query", "no query"))[1]
        return 200, {"data": self._query(operation, asked.get("variables") or {})}

    def _stream(self, run, asked):
        for name, chunk in asked.get("files", {}).items():
            self.streams.setdefault((run, name), [])[chunk["offset"] :] = chunk["content"]
        self.exit_codes += [asked["exitcode"]] if asked.get("complete") else []
        return {}

    def _query(self, operation, given):
        if operation == "UpsertBucket":
            name = given.get("name") or given["id"]
            run = self.runs.setdefault(name, {})
            run |= {key: value for key, value in given.items() if value is not None}
            project = {"id": "1", "name": run["project"], "entity": {"id": "1", "name": run.get("entity", "me")}}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if operation == "RunResumeStatus" and (name := given["name"]) in self.runs:
            history, summary = (self.streams.get((name, one), []) for one in (HISTORY, SUMMARY))
            bucket = {"id": name, "name": name, "historyLineCount": len(history), "wandbConfig": '{"t": 1}'}
            bucket |= {"historyTail": json.dumps(history[-1:]), "summaryMetrics": summary[-1] if summary else "{}"}
            bucket |= {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "config": "{}"}
            return {"model": {"id": "1", "name": given["project"], "bucket": bucket}}
        if operation == "CreateRunFiles":
            files = [{"name": one, "uploadUrl": f"{self.url}/files/{one}"} for one in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if operation == "ArtifactType" and self.takes_tables:
            return {"project": {"artifact": None}}
        if operation == "CreateArtifact":
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        return {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}, "serverInfo": {"features": []}}


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status, answer = self.fake.answer(self.command, self.path, self.headers.get("Authorization"), body)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            content = json.dumps(answer).encode()
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = _answer

    def log_message(self, *_):
        pass
