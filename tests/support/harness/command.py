"""Runs the `flash` command as a user would."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
SMOL = os.environ.get("FLASH_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


class Flash:
    def __init__(self, data_dir, **variables):
        self.data_dir = data_dir
        self.program = [sys.executable, "-m", "flash"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLASH_")}
        self.variables = inherited | {"FLASH_DATA_DIR": str(data_dir), "FLASH_DEVICE": "cpu"} | variables

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.json("server", "status")["running"]:
            for run in self.json("runs", "list"):
                if run["ended_at"] is None:
                    self("runs", "cancel", run["id"], code=None)
            self("server", "stop")

    def start(self, *arguments):
        command = [*self.program, *map(str, arguments)]
        # A background job, as CI may be, would hand down an ignored Ctrl-C.
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=self.variables, preexec_fn=heed_ctrl_c, **pipes)

    def __call__(self, *arguments, code=0):
        process = self.start(*arguments)
        out, err = process.communicate()
        assert code in (None, process.returncode), f"exit status {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def train(self, spec, *options, code=0, **overrides):
        """`train__epochs=2` stands for `--set train.epochs=2`."""
        sets = [f"--set={key.replace('__', '.')}={value}" for key, value in overrides.items()]
        return self.json("train", spec, *options, *sets, code=code)

    def status(self, run):
        return self.json("runs", "status", run)

    def export(self, reference, folder):
        return Path(self.json("models", "export", reference, "--to", folder, "--no-check")["path"])

    def cases(self, run):
        """Every held-out case of a run's verdict."""
        digest = run["verdict_files"]["cases.jsonl"]
        lines = (self.data_dir / "artifacts" / digest[:2] / digest).read_text().split("\n")
        return [json.loads(line) for line in lines if line]

    def process(self, module):
        """The worker or trainer that this data folder's server has started."""
        for file in (self.data_dir / "machines").glob("*/pid"):
            worker = psutil.Process(int(file.read_text()))
            for process in [worker, *worker.children()]:
                if module in process.cmdline():
                    return process
        raise AssertionError(f"{module} is not running")


def write_spec(folder, model, algorithm="sft", environment=None, **train):
    def table(values):
        return "".join(
            f"{key} = {{ {table(value).strip().replace(chr(10), ', ')} }}\n"
            if isinstance(value, dict)
            else f"{key} = {json.dumps(value)}\n"
            for key, value in values.items()
        )

    head = table({"model": str(model), "algorithm": algorithm})
    path = folder / "spec.toml"
    path.write_text(f"{head}[environment]\n{table(environment or {'dataset': 'rows.jsonl'})}[train]\n{table(train)}")
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return result
