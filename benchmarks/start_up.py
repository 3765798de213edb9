"""From a worker's start to the end of its first GRPO step, through `flash train`: cold, and then with the caches."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.random_model import words, write_models
from benchmarks.workloads import WORKLOADS, Workload
from flash.common import caches

ENVIRONMENT = """
import random
from flash.envs import EnvironmentSingleTurn

class Random(EnvironmentSingleTurn):
    dataset = {rows!r}

    def build_prompt_messages(self, example, prompt_text):
        return [{{"role": "user", "content": example.input}}]

    def score_response(self, example, response_text):
        return random.random()

def load_environment():
    return Random()
"""
SPEC = """
model = {model}
algorithm = "grpo"
environment.id = "task"

[train]
max_steps = 1
eval_examples = 0
prompts_per_step = {w.rows}
group_size = {w.group}
max_completion_tokens = {w.longest}
"""


def _flash(*arguments: object) -> Any:
    command = [sys.executable, "-m", "flash", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _write_spec(workload: Workload, model: Path, folder: Path) -> Path:
    rows = [{"input": words(row)} for row in workload.token_rows(0)]
    (folder / "task").mkdir()
    (folder / "task" / "environment.py").write_text(ENVIRONMENT.format(rows=rows))
    (folder / "spec.toml").write_text(SPEC.format(model=json.dumps(str(model)), w=workload))
    return folder / "spec.toml"


def _measure(spec: Path) -> tuple[float, list[str]]:
    """The seconds, and the run's log with the seconds of each line."""
    with subprocess.Popen([sys.executable, "-m", "flash", "train", spec, "--force"], stdout=sys.stderr) as command:
        # The local provider notes its worker's id as soon as it has started it.
        while not (files := list((spec.parent / "data" / "machines").glob("*/pid"))) and command.poll() is None:
            time.sleep(0.02)
        started = time.time()
        assert files, "the worker did not start"
    run = max(_flash("runs", "list"), key=lambda one: one["created_at"])
    log = _flash("runs", "log", run["id"])
    lines = [(datetime.fromisoformat(line["time"]).timestamp() - started, line["text"]) for line in log]
    while files[0].exists():
        time.sleep(0.1)
    return next(at for at, text in lines if text.startswith("step 1/")), [f"{at:5.1f} {text}" for at, text in lines]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_up", description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/models"))
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to check the benchmark itself on a CPU")
    args = parser.parse_args()
    workload = WORKLOADS["reason"].tiny() if args.tiny else WORKLOADS["reason"]
    write_models(workload.shapes, args.models)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in caches.variables(Path()):
        os.environ.pop(name, None)  # Only the cache that the first run stores may help the second.
    with tempfile.TemporaryDirectory() as folder:
        # One step would not repay compiling, but a run of real length does.
        os.environ |= {"FLASH_DATA_DIR": f"{folder}/data", "FLASH_COMPILE": "1"}
        spec = _write_spec(workload, (args.models / workload.model).resolve(), Path(folder))
        try:
            for name in ("cold", "cached"):
                seconds, log = _measure(spec)
                (args.out / f"start-{name}.log").write_text("\n".join(log))
                print(f"{name}: {seconds:.1f} s", flush=True)
        finally:
            _flash("server", "stop")


if __name__ == "__main__":
    main()
