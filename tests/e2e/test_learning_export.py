"""The merged tools example scores its verdict outside Flash. -s prints the scores.

Without a GPU, FLASH_TEST_VLLM_PYTHON must name a Python that has a CPU build of vLLM.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from statistics import fmean

import httpx
import openai
import pytest
import torch

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.serve.engines.vllm_engine import VARIABLES, WORKER
from flash.spec.loading import load_spec
from tests.support.harness.command import EXAMPLES, SMOL, Flash, wait_until
from tests.support.harness.export_replay import AT_ONCE, in_transformers, scores_of, through_openai
from tests.support.harness.services import free_port
from tests.support.harness.tasks import load_task

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VLLM_PYTHON = sys.executable if DEVICE == "cuda" else os.environ.get("FLASH_TEST_VLLM_PYTHON")
pytestmark = [pytest.mark.learning, pytest.mark.timeout(3600), pytest.mark.skipif(not VLLM_PYTHON, reason="needs vLLM")]
SPEC = EXAMPLES / "tools" / "spec.toml"
# In 16 bits, two engines may break a near tie differently. Of the example's 40 cases, each would be 2.5 points.
MORE_CASES = ["environment.params.rows=900", "train.eval_examples=400"]
# These only shorten the server's start and leave room on the GPU. The worker's class skips warming up kernels.
QUICK_START = [
    *("--enforce-eager", "--max-model-len=1024", f"--max-num-seqs={AT_ONCE}"),
    *(f"--kv-cache-memory-bytes={2**30}", "--gpu-memory-utilization=0.01"),
    *([f"--worker-cls={WORKER}"] if DEVICE == "cuda" else []),
]


@contextmanager
def vllm_serve(folder, log):
    """Runs the model card's own line. Gives a function that waits for the server, and returns a client of it."""
    line = re.search(r"^vllm (serve .*)$", (folder / "README.md").read_text(), re.MULTILINE)[1]
    port = free_port()
    arguments = [word.replace("PATH", str(folder)) for word in shlex.split(line)]
    command = [VLLM_PYTHON, "-m", "vllm.entrypoints.cli.main", *arguments, *QUICK_START]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        server = subprocess.Popen(command, env=os.environ | VARIABLES, stdout=output, stderr=output, process_group=0)

    def is_ready():
        assert server.poll() is None, "vLLM has ended"
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    def connect():
        wait_until(is_ready, seconds=180)
        return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

    try:
        yield connect
    except BaseException:
        print(log.read_text()[-6000:])
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def mean_of(name, scores, cases):
    gaps = [score - case["after"]["score"] for score, case in zip(scores, cases, strict=True)]
    higher = sum(gap > 0 for gap in gaps)
    lower = sum(gap < 0 for gap in gaps)
    print(f"{name}: {fmean(scores):.4f}; {higher} cases are higher than in the verdict, and {lower} lower")
    return fmean(scores)


def test_the_merged_tools_example_scores_its_verdict_in_transformers_and_in_vllm(tmp_path):
    folder = tmp_path / "merged"
    with Flash(tmp_path / "data", FLASH_DEVICE=DEVICE) as flash:
        run = flash.train(SPEC, *(f"--set={setting}" for setting in MORE_CASES), model=SMOL)
        verdict = run["verdict"]["after"]
        print(f"\nverdict: {verdict:.4f} on {run['verdict']['cases']} cases")
        assert flash.json("models", "export", run["id"], "--merge", "--to", folder)["checked"]
        cases = flash.cases(run)

    spec = load_spec(SPEC, overrides=MORE_CASES)
    most_tokens = spec.train.max_completion_tokens
    prompts = []
    with closing(load_task(spec, tmp_path)) as task, vllm_serve(folder, tmp_path / "vllm.log") as connect:
        plain = mean_of("transformers", scores_of(task, cases, in_transformers(folder, DEVICE, most_tokens)), cases)
        answer_all = through_openai(connect(), str(folder), most_tokens, prompts)
        served = mean_of("vllm serve", scores_of(task, cases, answer_all), cases)

    renderer = Renderer.load(ModelSource(SMOL))
    for messages, tools, tokens in prompts:
        assert tokens == renderer.prompt(messages, tools)
    assert verdict > 0.5, "a model that has learnt nothing shows nothing"
    assert plain == pytest.approx(verdict, abs=0.01)
    assert served == pytest.approx(verdict, abs=0.01)
