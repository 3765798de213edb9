"""Faults that other servers have had.

test_serving.py has five more: new weights under a name, a prefix on linear attention, a repetition penalty with
an image, `min_tokens`, and a large image.
"""

import asyncio
import json
import logging
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from safetensors.torch import load_file, save_file

from flash.common.tunnel import MOST_REQUEST_BYTES
from flash.serve.engines.base import Token
from tests.serve.test_serving import write_talker
from tests.support.harness.checkpoints import write_adapter
from tests.support.harness.deployment import HELLO, Site, saying

LONG = {"model": "model", "ignore_eos": True}
PROTOCOLS = {
    "/chat/completions": LONG | {"messages": HELLO, "max_tokens": 4000},
    "/completions": LONG | {"prompt": "Hello", "max_tokens": 4000},
    "/responses": LONG | {"input": HELLO, "max_output_tokens": 4000},
    "/v1/messages": LONG | {"messages": HELLO, "max_tokens": 4000},
}


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    model = write_talker(tmp_path_factory.mktemp("talker"))
    folder = tmp_path_factory.mktemp("site")
    adapter = write_adapter(model, folder / "adapter")
    nested = write_adapter(model, folder / "nested")
    file = nested / "adapter_model.safetensors"
    weights = load_file(file)
    save_file({key.replace(".layers.", ".language_model.layers."): x.clone() for key, x in weights.items()}, file)
    with Site(folder, model) as site:
        site.run = site.trained(adapter, nested, thinking=True)
        assert site.deploy(site.run, step=1, name="model").state == "ready"
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.backend.script = None


@contextmanager
def posting(site, path, body, length=None):
    """Leaving it hangs up."""
    head = f"POST /v1/serve{path} HTTP/1.1\r\nHost: server\r\nX-Api-Key: key\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(site.url).port), 20) as connection:
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
        yield connection


def test_an_adapter_whose_keys_match_no_module_fails_to_load(site):
    failed = site.deploy(site.run, step=2, name="nested")
    assert failed.state == "failed" and "keys match no layer of the model" in failed.message
    answer = site.http.post("/chat/completions", json={"model": "nested", "messages": HELLO})
    assert answer.status_code == 409 and "language_model" in answer.text


@pytest.mark.parametrize("order", ["system developer user assistant user", "system user assistant developer user"])
def test_system_and_developer_messages_become_one_at_the_start(site, order):
    messages = [{"role": role, "content": f"The {role}'s."} for role in order.split()]
    site.openai.chat.completions.create(model="model", messages=messages, max_tokens=1)
    prompt = site.last_prompt
    assert prompt.startswith("<|im_start|>system\nThe system's.\n\nThe developer's.<|im_end|>\n<|im_start|>user\n")
    assert (prompt.count("developer"), prompt.count("<|im_start|>")) == (1, 5)
    site.openai.responses.create(model="model", input=messages, max_output_tokens=1)
    assert site.last_prompt == prompt


def test_a_continued_message_of_a_reasoning_model_goes_on_as_content(site):
    site.backend.script = saying(site.renderer, " is 4.")
    begun = {"role": "assistant", "content": "The sum"}
    (choice,) = site.ask("model", [*HELLO, begun], continue_final_message=True, max_tokens=50)["choices"]
    assert choice["message"] == {"role": "assistant", "content": " is 4."}
    assert site.last_prompt.endswith("assistant\n<think>\n\n</think>\n\nThe sum")
    message = site.anthropic.messages.create(model="model", messages=[*HELLO, begun], max_tokens=50)
    assert [(block.type, block.text) for block in message.content] == [("text", " is 4.")]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ('"repetition_penalty": NaN', "not JSON"),
        ('"repetition_penalty": Infinity', "not JSON"),
        ('"repetition_penalty": 1e999', "repetition_penalty|not JSON"),
        ('"repetition_penalty": "nan"', "repetition_penalty"),
        (f'"logit_bias": {{"{2**64 + 1}": 1}}', "logit_bias"),
        ('"n": 1000000', "n: "),
        (f'"messages": {json.dumps(HELLO * 20_000)}', "messages"),
        (f'"messages": {json.dumps([HELLO] * 2000)}', "messages"),
        (f'"messages": [{{"role": "user", "content": "{"a" * 5000}"}}]', "context is 4,096"),
    ],
    ids=lambda text: text[:30],
)
def test_absurd_values_are_refused_and_the_server_stays_healthy(site, fields, cause):
    body = f'{{"model": "model", "messages": {json.dumps(HELLO)}, {fields}}}'
    answer = site.http.post("/chat/completions", content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == 400 and any(one in answer.text for one in cause.split("|")), answer.text
    assert site.ask("model", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PROTOCOLS)
def test_a_client_that_hangs_up_stops_the_decoding_and_is_logged_as_499(site, caplog, path, stream):
    def statuses():
        fields = (getattr(record, "fields", {}) for record in caplog.records)
        return [one["status"] for one in fields if one.get("path") == f"/v1/serve{path}"]

    caplog.set_level(logging.INFO, "flash.server.requests")
    before = site.backend.tokens
    with posting(site, path, json.dumps(PROTOCOLS[path] | {"stream": stream})) as connection:
        assert not stream or b" 200 " in connection.recv(100)
        site.until(lambda: site.backend.tokens > before)
    site.until(lambda: not site.backend.open and 499 in statuses())  # An earlier test's 200 may be logged this late.
    assert statuses().count(499) == 1 and site.backend.tokens - before < 3000


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_that_fails_cancels_its_siblings_and_usage_is_still_recorded(site, stream):
    async def script(generation):
        yield [Token(70)] * 5
        await asyncio.sleep(0.05 if generation.seed == 1 else 600)
        raise FloatingPointError("the second choice broke")

    site.backend.script = script
    name = f"failing-{stream}"
    site.deploy(site.run, step=1, name=name)
    asked = {"model": name, "messages": HELLO, "n": 3, "seed": 0, "stream": stream}
    answer = site.http.post("/chat/completions", json=asked)
    assert answer.status_code == (200 if stream else 500) and "the second choice broke" in answer.text
    assert not site.backend.open
    site.until(lambda: site.deployment(name).requests)
    counted = site.deployment(name)
    assert (counted.prompt_tokens, counted.completion_tokens) == (len(site.backend.asked[-1].prompt.tokens), 15)


@pytest.mark.parametrize("path", PROTOCOLS)
def test_a_body_over_the_limit_is_refused_before_it_has_been_sent(site, path):
    with posting(site, path, "{", MOST_REQUEST_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413 ")
