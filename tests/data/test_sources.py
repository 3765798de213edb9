import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from flash.core.errors import InputError
from flash.data.sources import data_files
from tests.support.harness.command import Flash, write_spec
from tests.support.paths import ROOT

SHARDS = ["data/train-00000-of-00002-ab12.parquet", "data/train-00001-of-00002-cd34.parquet"]
COMMITS = {"main": "a" * 40, "refs/convert/parquet": "b" * 40}
REPOSITORIES = {
    "me/plain": ["README.md", *SHARDS, "data/test-00000-of-00001.parquet"],
    "me/configs": ["en/train.jsonl", "en/validation.jsonl", "fr/train.jsonl"],
    "me/text": ["train-0.txt", "train-1.txt", "test.txt"],
    "me/gated": ["train.csv"],
}


def folder_of(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return str(tmp_path)


@pytest.mark.parametrize(
    ("wanted", "others", "split"),
    [
        (SHARDS, ["data/test-00000-of-00001.parquet", "README.md"], "train"),
        (["sft_train.jsonl.gz"], ["constraints.csv", ".cache/train.json", "train_test.csv"], "train"),
        (["train/0.csv", "train/1.csv"], ["test/0.csv"], "train"),
        (["part-0.jsonl", "part-1.jsonl"], ["dataset_infos.json", "LICENSE.txt"], "train"),
        (["Validation.csv"], ["train.csv", "test.csv"], "eval"),
        (["Test.csv"], ["train.csv"], "eval"),
        (["dev.tsv"], ["train.tsv"], "eval"),
    ],
)
def test_a_folder_gives_the_shards_of_the_split(tmp_path, wanted, others, split):
    assert data_files(folder_of(tmp_path, wanted + others), split) == [tmp_path / name for name in wanted]


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        (["en/train-0.csv", "en/train-1.csv", "fr/train.csv"], "train", r"several .*: en/train-\*.csv, fr/train.csv"),
        (["train.csv", "train.jsonl"], "train", "several sets"),
        (["train_v1.csv", "train_v2.csv"], "train", "several sets"),
        (["train.csv"], "eval", "no file is named as the eval or validation or test split.*: train.csv"),
        (["rows.csv"], "eval", "no file is named"),
        (["rows.csv", "test.csv"], "train", "no file is named as the train split"),
        (["load.py"], "train", "holds no data file"),
    ],
)
def test_a_folder_that_does_not_say_lists_the_choices(tmp_path, names, split, message):
    with pytest.raises(InputError, match=message):
        data_files(folder_of(tmp_path, names), split)


def test_a_local_file_glob_or_split_folder(tmp_path):
    folder = folder_of(tmp_path, ["a[1].csv", "test/0.csv"])
    assert data_files(f"{folder}/a[1].csv", "eval") == [tmp_path / "a[1].csv"]
    assert data_files(f"{folder}/*/*.csv", "train") == data_files(f"{folder}/test", "eval") == [tmp_path / "test/0.csv"]
    with pytest.raises(InputError, match="does not exist"):
        data_files(f"{folder}/b.csv", "train")


class Hub(BaseHTTPRequestHandler):
    """Serves files by commit only. Each holds the start of its commit and its own name."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        _, _, owner, name, *rest = map(unquote, path.removeprefix("/api").split("/"))
        repo = f"{owner}/{name}"
        if repo not in REPOSITORIES:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            commit = COMMITS.get(rest[1] if rest else "main")
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in REPOSITORIES[repo]]}
            headers = {} if commit else {"X-Error-Code": "RevisionNotFound"}
            self.reply(200 if commit else 404, json.dumps(info).encode(), headers)
        elif name == "gated":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            assert rest[1] in COMMITS.values()
            body = f"{rest[1][0]} {'/'.join(rest[2:])}".encode()
            self.reply(200, body, {"X-Repo-Commit": rest[1], "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


CLIENT = """
import json, sys
from flash.core.errors import FlashError
from flash.data.sources import data_files
for line in sys.stdin:
    try:
        answer = [[path.name, path.read_text()] for path in data_files(*json.loads(line))]
    except FlashError as error:
        answer = str(error)
    print(json.dumps(answer), flush=True)
"""


def client(port, home, **variables):
    """A process of its own, since huggingface_hub reads its settings when it is imported."""
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.Popen(
        [sys.executable, "-c", CLIENT],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], **settings, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(process, reference, split="train"):
    print(json.dumps([reference, split]), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


@pytest.fixture(scope="module")
def port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def hub(port, tmp_path_factory):
    with client(port, tmp_path_factory.mktemp("hub")) as process:
        yield process


def test_a_run_reads_every_shard_from_the_hub(port, tiny_model, tmp_path):
    flash = Flash(tmp_path / "data", HF_ENDPOINT=f"http://127.0.0.1:{port}", HF_HOME=str(tmp_path / "hub"))
    rows = {"dataset": "hf://datasets/me/text", "eval_dataset": "hf://datasets/me/text"}
    report = flash.train(write_spec(tmp_path, tiny_model, "opd", rows, teacher_model=str(tiny_model)), "--dry-run")
    assert (report["rows"], report["eval_rows"]) == (2, 1)
    assert ["a train-0.txt" in report["samples"][0]["text"], "a train-1.txt" in report["samples"][1]["text"]] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("reference", "split", "commit", "names"),
    [
        ("me/plain", "train", "a", SHARDS),
        ("me/plain/data/", "eval", "a", ["data/test-00000-of-00001.parquet"]),
        ("me/plain/data/train-*", "eval", "a", SHARDS),
        ("me/plain@refs/convert/parquet/data", "train", "b", SHARDS),
        ("me/configs@refs%2Fconvert%2Fparquet/fr/train.jsonl", "eval", "b", ["fr/train.jsonl"]),
        ("me/configs/en", "eval", "a", ["en/validation.jsonl"]),
        ("me/configs/**/train.jsonl", "train", "a", ["en/train.jsonl", "fr/train.jsonl"]),
    ],
)
def test_hub_files_come_from_one_commit_under_their_own_names(hub, reference, split, commit, names):
    assert ask(hub, f"hf://datasets/{reference}", split) == [[Path(name).name, f"{commit} {name}"] for name in names]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("me/plain", "write hf://datasets/OWNER/NAME"),
        ("datasets/me/configs", "The choices are: en/train.jsonl, fr/train.jsonl"),
        ("datasets/me/configs/fr/train.json", "did you mean `fr/train.jsonl`"),
        ("datasets/me/plain@v9", "no such branch, tag or commit"),
        ("datasets/me/missing", "the Hub has no dataset me/missing; if it is private, log in"),
        ("datasets/me/gated", "me/gated is gated"),
    ],
)
def test_hub_errors(hub, reference, message):
    assert message in ask(hub, f"hf://{reference}")


def test_no_network(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and not listening.
        with client(closed.getsockname()[1], tmp_path) as process:
            assert "cannot reach the Hub" in ask(process, "hf://datasets/me/plain")


@pytest.mark.parametrize("variables", [{"HF_HUB_OFFLINE": "1"}, {}])
def test_what_was_fetched_once_is_read_without_the_hub(port, tmp_path, variables):
    references = ["hf://datasets/me/plain", "hf://datasets/me/plain@refs/convert/parquet/data"]
    with client(port, tmp_path) as process:
        online = [ask(process, reference) for reference in references]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with client(closed.getsockname()[1], tmp_path, **variables) as process:
            assert [ask(process, reference) for reference in references] == online
            assert "cannot reach the Hub" in ask(process, references[0], "eval")


def test_another_programs_cache_is_read_only_if_it_has_every_shard(port, tmp_path):
    cache = tmp_path / "hub/datasets--me--plain"
    folder_of(cache, ["refs/main", f"snapshots/{COMMITS['main']}/{SHARDS[0]}"])
    (cache / "refs/main").write_text(COMMITS["main"])
    with client(port, tmp_path, HF_HUB_OFFLINE="1") as process:
        assert "lacks some of the shards" in ask(process, "hf://datasets/me/plain")
        folder_of(cache, [f"snapshots/{COMMITS['main']}/{SHARDS[1]}"])
        assert ask(process, "hf://datasets/me/plain") == [[Path(name).name, ""] for name in SHARDS]
