"""The real `openai` and `anthropic` clients against a deployment. tests/gpu/test_serving.py runs the same on vLLM.

The models are random. Structured outputs with one choice make them say what a test needs, through the real sampler.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from flash.core.images import ImageData
from flash.core.messages import IMAGE
from tests.support.harness.checkpoints import write_adapter
from tests.support.harness.deployment import HELLO, Oracle, Site
from tests.support.models import vision
from tests.support.models.templates import template_text
from tests.support.models.tiny import END, byte_tokenizer, write_model

DAYS = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"], "additionalProperties": False}
FUNCTION = {"name": "forecast", "description": "The weather.", "parameters": DAYS}
CALL = 'Wait.\n<tool_call>\n{"name": "forecast", "arguments": {"days": 2}}\n</tool_call>'
TEXT = "Grüße, 世界. END of it"


class Mood(BaseModel):
    mood: Literal["glad", "sad"]


def says(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}}


def serve(folder, model, device):
    """Two steps of one run: `first` and `second` are deployed, and have their Oracles."""
    adapters = [write_adapter(model, folder / name, scale) for name, scale in (("first", 1), ("second", -1))]
    with Site(folder, model, device) as site:
        site.run = site.trained(*adapters)
        site.tolerance = 0.05 if device == "cuda" else 1e-4
        site.oracles = SimpleNamespace(**{one.name: Oracle(site.source, one) for one in adapters})
        for step, one in enumerate(adapters, 1):
            deployed = site.deploy(site.run, step=step, name=one.name)
            assert deployed.state == "ready", deployed.message
            print(deployed.message)
        yield site


def write_talker(folder, **sizes):
    return write_model(folder, tokenizer=byte_tokenizer(template_text("qwen3")), **sizes)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("site"), write_talker(tmp_path_factory.mktemp("talker")), "cpu")


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("site"), vision.write_vision_model(tmp_path_factory.mktemp("eyes")), "cpu")


class TestText:
    def test_each_adapter_answers_with_the_trainers_logprobs_also_in_one_batch(self, site):
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda name: site.ask(name, ignore_eos=True), ["first", "second"] * 3))
        for answer in answers:
            own, other = sorted(vars(site.oracles).items(), key=lambda pair: pair[0] != answer["model"])
            assert answer["prompt_token_ids"] == site.renderer.prompt(HELLO)
            assert own[1].gap(answer) < site.tolerance < other[1].gap(answer)

    def test_models_are_listed(self, site):
        assert {"first", "second"} <= {one.id for one in site.openai.models.list()}
        assert site.openai.models.retrieve("first").root == f"{site.run}/step-1"
        with pytest.raises(openai.NotFoundError, match="`third` is not deployed"):
            site.openai.chat.completions.create(model="third", messages=HELLO)
        with pytest.raises(anthropic.AuthenticationError, match="API key"):
            site.anthropic.with_options(api_key="wrong").messages.create(model="first", messages=HELLO, max_tokens=1)

    def test_chat_completions_whole_and_streamed(self, site):
        chat = site.openai.chat.completions
        asked = {"model": "first", "messages": HELLO, **says(TEXT)}
        with chat.stream(**asked, n=2, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
        for answer in (chat.create(**asked, n=2), streamed):
            assert [(one.message.content, one.finish_reason) for one in answer.choices] == [(TEXT, "stop")] * 2
            counts = answer.usage.prompt_tokens, answer.usage.completion_tokens
            assert counts == (len(site.renderer.prompt(HELLO)), 2 * (len(TEXT.encode()) + 1))
        chunks = list(chat.create(**asked, stop=["END", "never"], stream=True))
        assert "".join(one.choices[0].delta.content or "" for one in chunks) == "Grüße, 世界. "
        (short,) = chat.create(**asked, max_completion_tokens=2).choices
        assert (short.message.content, short.finish_reason) == ("Gr", "length")

    def test_sampling_settings_act(self, site):
        def tokens(**fields):
            return [one["token_ids"] for one in site.ask("first", ignore_eos=True, **fields)["choices"]]

        drawn = tokens(temperature=2, seed=1, n=3)
        assert len(set(map(tuple, drawn))) == 3
        assert [one[0] for one in tokens(temperature=2, seed=1, n=3)] == [one[0] for one in drawn]
        assert tokens(logit_bias={"70": 100}) == [[70] * 8]
        for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
            answer = site.ask("first", temperature=2, top_logprobs=3, ignore_eos=True, **narrow)
            for one in answer["choices"][0]["logprobs"]["content"]:
                best = [other["logprob"] for other in one["top_logprobs"]]
                assert (len(best), best[0], best) == (3, one["logprob"], sorted(best, reverse=True))
        penalties = {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 100}
        assert len(set(tokens(**penalties)[0])) == 8

    @pytest.mark.parametrize("least", [0, 1, 5])
    def test_the_end_token_is_allowed_after_exactly_min_tokens(self, site, least):
        (choice,) = site.ask("first", min_tokens=least, logit_bias={str(END): 100})["choices"]
        assert (choice["token_ids"].index(END), choice["finish_reason"]) == (least, "stop")

    def test_structured_outputs_in_each_protocol(self, site):
        asked = {"model": "first", "messages": HELLO, "max_tokens": 200}
        assert isinstance(
            site.openai.chat.completions.parse(**asked, response_format=Mood).choices[0].message.parsed, Mood
        )
        assert isinstance(site.openai.responses.parse(model="first", input="Hi", text_format=Mood).output_parsed, Mood)
        assert isinstance(site.anthropic.messages.parse(**asked, output_format=Mood).parsed_output, Mood)

    def test_chat_completions_call_tools(self, site):
        chat = site.openai.chat.completions
        tools = [{"type": "function", "function": FUNCTION}]
        asked = {"model": "first", "messages": HELLO, "tools": tools}
        with chat.stream(
            **asked | {"tools": [tools[0] | {"function": FUNCTION | {"strict": True}}]}, **says(CALL)
        ) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in (streamed.choices, chat.create(**asked, **says(CALL)).choices):
            (call,) = choice.message.tool_calls
            assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
            assert (call.function.name, json.loads(call.function.arguments)) == ("forecast", {"days": 2})
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
        (forced,) = chat.create(
            **asked | {"messages": [*HELLO, choice.message, result]}, tool_choice="required"
        ).choices
        assert json.loads(forced.message.tool_calls[0].function.arguments)["days"] in (1, 2)
        assert_shows_the_call_and_its_result(site)

    def test_responses(self, site):
        responses = site.openai.responses
        tools = [{"type": "function", **FUNCTION}]
        with responses.stream(model="first", input="Hello", tools=tools, **says(CALL)) as stream:
            told = "".join(one.delta for one in stream if one.type == "response.output_text.delta")
            streamed = stream.get_final_response()
        for answer in (streamed, responses.create(model="first", input="Hello", tools=tools, **says(CALL))):
            call = answer.output[-1]
            assert (told, answer.output_text, answer.status) == ("Wait.", "Wait.", "completed")
            assert (call.name, json.loads(call.arguments)) == ("forecast", {"days": 2})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
        last = responses.create(
            model="first", input=[*HELLO, *answer.output, result], tools=tools, max_output_tokens=2, **says(TEXT)
        )
        assert (last.output_text, last.status, last.usage.output_tokens) == ("Gr", "incomplete", 2)
        assert_shows_the_call_and_its_result(site)
        with pytest.raises(openai.BadRequestError, match="nothing is stored"):
            responses.create(model="first", input="And?", previous_response_id=last.id)

    def test_messages(self, site):
        messages = site.anthropic.messages
        tools = [{"name": "forecast", "input_schema": DAYS}]
        asked = {"model": "first", "messages": HELLO, "tools": tools}
        with messages.stream(**asked, max_tokens=200, **says(CALL)) as stream:
            streamed = stream.get_final_message()
        for answer in (streamed, messages.create(**asked, max_tokens=200, **says(CALL))):
            text, call = answer.content
            assert (text.text, call.name, call.input, answer.stop_reason) == (
                "Wait.",
                "forecast",
                {"days": 2},
                "tool_use",
            )
            assert answer.usage.input_tokens == messages.count_tokens(**asked).input_tokens
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Sun"}]}
        asked["messages"] = [*HELLO, {"role": "assistant", "content": answer.content}, result]
        last = messages.create(**asked, max_tokens=200, stop_sequences=["END"], **says(TEXT))
        assert (last.content[0].text, last.stop_reason, last.stop_sequence) == ("Grüße, 世界. ", "stop_sequence", "END")
        assert_shows_the_call_and_its_result(site)

    @pytest.mark.parametrize("opening", ["<", "{"])
    def test_a_json_format_leaves_room_for_a_call(self, site, opening):
        """As the Agents SDK asks, for an agent that has tools and an `output_type`."""
        schema = {"type": "json_schema", "json_schema": {"name": "days", "schema": DAYS}}
        (token,) = site.renderer.tokenizer.encode(opening)
        asked = {"tools": [{"type": "function", "function": FUNCTION}], "response_format": schema, "max_tokens": 11}
        (choice,) = site.ask("first", logit_bias={str(token): 100}, **asked)["choices"]
        assert choice["raw_text"].startswith("<tool_call>" if opening == "<" else "{")

    def test_new_weights_under_a_name_answer_as_from_a_cold_start_and_no_request_is_dropped(self, site):
        moved = threading.Event()
        answers = []
        long = [{"role": "user", "content": "A prefix that is worth caching. " * 8}]
        site.deploy(site.run, step=1, name="moving")

        def keep_asking():
            while not moved.is_set():
                answers.append(site.ask("moving", long, ignore_eos=True))

        with ThreadPoolExecutor(2) as pool:
            asking = [pool.submit(keep_asking) for _ in range(2)]
            try:
                site.until(lambda: answers or asking[0].done())
                assert site.deploy(site.run, step=2, name="moving").state == "ready"
            finally:
                moved.set()
        assert [one.result() for one in asking] == [None, None]
        assert site.oracles.first.gap(answers[0]) < site.tolerance < site.oracles.second.gap(answers[0])
        assert site.oracles.second.gap(site.ask("moving", long, ignore_eos=True)) < site.tolerance

    def test_a_stream_that_is_closed_stops_the_decoding(self, site):
        asked = {"model": "left", "messages": HELLO, "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        site.deploy(site.run, step=1, name="left")
        with site.openai.chat.completions.create(**asked, stream=True) as stream:
            next(stream)
        site.until(lambda: not site.backend.open and site.deployment("left").requests, 20)
        assert 0 < site.deployment("left").completion_tokens < 3000


def assert_shows_the_call_and_its_result(site):
    prompt = site.renderer.as_seen(site.backend.asked[-1].prompt.tokens)
    assert f"assistant\n{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nSun\n" in prompt


class TestLinearAttentionAndImages:
    """On Qwen3.5."""

    def test_a_conversation_that_diverges_inside_a_prefix_is_answered_as_without_a_cache(self, seeing):
        text = "".join(f"{number} " for number in range(99))
        seeing.ask("first", [{"role": "user", "content": text}])
        chats = [[{"role": "user", "content": f"{text[:length]}?"}] for length in range(70)]
        with ThreadPoolExecutor(10) as pool:
            answers = list(pool.map(lambda one: seeing.ask("first", one, max_tokens=3, ignore_eos=True), chats))
        assert max(map(seeing.oracles.first.gap, answers)) < 3 * seeing.tolerance
        assert sum(map(seeing.oracles.second.gap, answers[:5])) / 5 > seeing.tolerance

    def test_an_image_is_seen_as_in_training_also_with_a_repetition_penalty(self, seeing):
        def shown(data):
            message = {"role": "user", "content": f"What?{IMAGE}", "images": [ImageData.of(data)]}
            return seeing.renderer.prompt_with_images([message])

        red = vision.png("red", (64, 64))
        parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": vision.data_uri(red)}}]
        for penalty in (1, 1.3):
            answer = seeing.ask(
                "first", [{"role": "user", "content": parts}], repetition_penalty=penalty, ignore_eos=True
            )
            assert answer["prompt_token_ids"] == shown(red).tokens
            same, other = (
                seeing.oracles.first.gap(answer, shown(x).images) for x in (red, vision.png("blue", (64, 64)))
            )
            assert same < seeing.tolerance and other > 3 * same

        source = {"type": "base64", "media_type": "image/png", "data": vision.data_uri(red).partition(",")[2]}
        blocks = [parts[0], {"type": "image", "source": source}]
        seeing.anthropic.messages.create(model="first", messages=[{"role": "user", "content": blocks}], max_tokens=1)
        items = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": vision.data_uri(red)}]
        seeing.openai.responses.create(model="first", input=[{"role": "user", "content": items}], max_output_tokens=1)
        assert [one.prompt for one in seeing.backend.asked[-2:]] == [shown(red)] * 2

    def test_a_prompt_is_scored_as_the_trainer_scores_it(self, seeing):
        tokens = seeing.renderer.prompt(HELLO)
        asked = {"model": "first", "prompt": tokens, "echo": True, "logprobs": 2, "max_tokens": 0}
        served = seeing.openai.completions.create(**asked).choices[0].logprobs.token_logprobs[1:]
        own, other = (x.distance(tokens, served) for x in (seeing.oracles.first, seeing.oracles.second))
        assert own < 3 * seeing.tolerance and own < other

    def test_a_large_image_under_the_limit_is_answered(self, seeing):
        url = vision.data_uri(vision.png(size=(1300, 1300)))
        assert len(url) > 6 * 2**20
        answer = seeing.ask(
            "first", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}], max_tokens=1
        )
        assert answer["usage"]["completion_tokens"] == 1
