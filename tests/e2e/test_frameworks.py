"""LangChain, LiteLLM and the OpenAI Agents SDK finish tool loops against a deployment. They need the `clients` extra.

A script speaks for the model, in Qwen3.5's form, and says only what the grammar admits. It calls the tool until its
prompt shows a result, and then answers with that result.
"""

import json
import os
import re
import select
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.harness.checkpoints import write_adapter
from tests.support.harness.deployment import Site, saying
from tests.support.harness.frameworks import MODEL, STRAYED
from tests.support.models.templates import template_text
from tests.support.models.tiny import byte_tokenizer, write_model
from tests.support.paths import ROOT

CALL = "<tool_call>\n<function=forecast>\n<parameter=postcode>\n94110\n</parameter>\n</function>\n</tool_call>"
ANSWER = """{"weather":"Sun over '94110'"}"""


def run(framework, url, home):
    """With none of the developer's keys or settings. Its proxy is a trap for native code, which no audit hook sees."""
    command = [sys.executable, "-m", "tests.support.harness.frameworks", framework, url]
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        variables = {"HOME": str(home), "HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
        ended = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=400)
        assert not select.select([trap], [], [], 0)[0], "it asked its proxy for a host that is not loopback"
    return ended


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tokenizer = byte_tokenizer(template_text("qwen3_5_think"))
    model = write_model(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)
    folder = tmp_path_factory.mktemp("site")

    async def script(generation):
        result = re.search(r"<tool_response>\n(.*)\n", site.renderer.as_seen(generation.prompt.tokens))
        text = f'{{"weather":"{result[1]}"}}' if result else CALL
        matcher = generation.grammar and generation.grammar.matcher(generation.prompt.tokens)
        async for (token,) in saying(site.renderer, text)(generation):
            if matcher:
                assert matcher.mask()[token.id // 8] >> token.id % 8 & 1, f"the grammar rules out {text}"
                matcher.consume(token.id)
            yield [token]

    adapter = write_adapter(model, folder / "adapter")
    with Site(folder, model) as site:
        assert site.deploy(site.trained(adapter), name=MODEL).state == "ready"
        site.backend.script = script
        yield site


@pytest.mark.parametrize(
    ("framework", "endings"),
    [
        ("langchain", [ANSWER] * 7 + ["too long"]),
        ("litellm", [ANSWER, ANSWER, "too long"] * 3),
        ("agents", [ANSWER] * 6),
    ],
)
def test_a_framework_finishes_its_tool_loops_and_reaches_nothing_else(site, tmp_path, framework, endings):
    if not (find_spec(framework) or os.environ.get("CI")):
        pytest.skip("needs Flash's `clients` extra")
    ended = run(framework, site.base_url, tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout.splitlines()[-1]) == endings


def test_the_guard_ends_a_client_that_turns_elsewhere(tmp_path):
    ended = run("stray", "", tmp_path)
    assert (ended.returncode, ended.stdout) == (STRAYED, "") and "not loopback" in ended.stderr
