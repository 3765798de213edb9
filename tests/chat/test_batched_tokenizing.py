"""Tokenizing in batches and windows gives what rendering each turn of each row on its own gives."""

import random
from datetime import date
from importlib.resources import files

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from flash.chat.renderer import Renderer
from flash.chat.templates.chat_template import CompiledTemplate, TemplateRefusedError
from flash.chat.tokenizing import batching, segments
from flash.chat.tokenizing.turns import TokenizeRequest, Turns
from flash.core.messages import tool_call
from tests.support.matrices import by_family
from tests.support.models.templates import MERGES, QWEN, TEMPLATES, WEATHER, chat, renderer_for, template_text
from tests.support.models.tiny import CHATML, byte_tokenizer

WORDS = ["hello", "he", "llo", "sun", "Rückerstattung", "返金", "42", ".", " ", "\n", "\n\n"]
ODD = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "</think>", "<think>a</think>", "<tool_response>x</tool_response>"]
CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time.", "parameters": {}}}
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# What no window can show.
FAR_REACHING = {
    "numbers its turns": "{% for m in messages %}[{{ loop.index }}]" + TURN + "{% endfor %}" + OPENING,
    "keeps the last seven": "{% for m in messages[-7:] %}" + TURN + "{% endfor %}" + OPENING,
    "counts at the top": "{{ messages | length // 5 }}" + CHATML,
    "refuses the ninth": "{% if messages | length > 8 %}{{ raise_exception('too many') }}{% endif %}" + CHATML,
    "has no control token": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
}


def text(rng):
    pieces = rng.choices(WORDS, k=rng.randint(0, 6))
    if rng.random() < 0.03:
        pieces.insert(rng.choice([0, len(pieces)]), rng.choice(ODD))
    return "".join(pieces)


def conversation(rng):
    """A chat or an agent's log, with reasoning, unweighted turns, and now and then two questions in a row."""
    tools = rng.choice([(), [WEATHER], [WEATHER, CLOCK]])
    messages = [{"role": "system", "content": text(rng)}] if rng.random() < 0.4 else []
    reasons = rng.choice([0, 0.5, 1])

    def answer(**more):
        more |= {"reasoning_content": "so" + text(rng)} if rng.random() < reasons else {}
        more |= {"weight": 0} if rng.random() < 0.1 else {}
        return {"role": "assistant", "content": text(rng), **more}

    for _ in range(rng.choice([1, 2, 3, 6, 9])):
        messages += [{"role": "user", "content": text(rng)} for _ in range(1 + (rng.random() < 0.02))]
        for _ in range(rng.choice([0, 0, 1, 4]) if tools else 0):
            call = tool_call("weather", {"city": text(rng)}, f"call{len(messages):05}")
            result = {"role": "tool", "content": text(rng), "name": "weather", "tool_call_id": call["id"]}
            messages += [answer(tool_calls=[call]), result]
        messages.append(answer())
    first = rng.choice([0, 0, 0, len(messages) // 2, len(messages) - 1, None])
    return TokenizeRequest(messages, tools, first, rng.choice([None, len(messages) - 1]))


def plainly(renderer, one):
    messages, tools, first, prompt_length = one
    try:
        prompt = [] if prompt_length is None else renderer.prompt(messages[:prompt_length], tools)
        return prompt, [] if first is None else renderer.samples(messages, first, tools)
    except TemplateRefusedError as error:
        return str(error)


def assert_agrees(renderer, seed, count=25):
    rng = random.Random(seed)
    conversations = [conversation(rng) for _ in range(count)]
    for one, result in zip(conversations, renderer.tokenize(conversations), strict=True):
        if isinstance(result, TemplateRefusedError):
            assert str(result) == plainly(renderer, one)
            continue
        samples = result.turns.samples()
        assert (result.prompt.tokens, samples) == plainly(renderer, one)
        lengths = [len(sample.tokens) for sample in samples]
        trained = sum(len(sample.trained) for sample in samples)
        assert result.turns.measure()[:3] == (sum(lengths), trained, max(lengths, default=0))
        assert Turns.of(samples).samples() == samples


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batching, "BATCH_CHARACTERS", 4000)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_gives_the_plain_tokens(name, thinking):
    assert_agrees(renderer_for(name, thinking), f"{name} {thinking}")


@pytest.mark.parametrize("name", FAR_REACHING)
def test_a_template_that_looks_beyond_a_window_gives_the_plain_tokens(name):
    assert_agrees(Renderer(byte_tokenizer(FAR_REACHING[name], merges=MERGES)), name)


@pytest.mark.parametrize("thinking", by_family([False, True], slow=[True]))
def test_all_of_trls_templates_give_the_plain_tokens(thinking):
    names = sorted(file.name.removesuffix(".jinja") for file in (files("trl") / "chat_templates").iterdir())
    compared = 0
    for name in names:
        if name.endswith((".md", "_training")):
            continue
        tokenizer = byte_tokenizer(template_text(name), merges=MERGES, bos_token=QWEN[1])
        try:
            renderer = Renderer(tokenizer, thinking=thinking)
        except TemplateRefusedError:
            continue
        assert_agrees(renderer, name, count=8)
        compared += 1
    assert compared > 80


@pytest.mark.parametrize("flags", [{}, {"lstrip": True}, {"rstrip": True}, {"normalized": True}, {"single_word": True}])
def test_a_tokenizer_that_opens_a_text_with_a_space_gives_the_plain_tokens(flags):
    pieces = ["<unk>", "▁", *sorted(set("".join(WORDS + ODD) + "abcdefghijklmnopqrstuvwxyz")), "▁h", "▁s"]
    merges = [("▁", "h"), ("▁", "s")]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    controls = [AddedToken(token, special=True, **{"normalized": False} | flags) for token in QWEN]
    core.add_special_tokens(controls)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=controls[0], chat_template=CHATML)
    assert_agrees(Renderer(tokenizer), str(flags))


def test_a_long_message_that_fits_is_not_cut_into_chunks(monkeypatch):
    monkeypatch.setattr(segments, "CHUNK_CHARACTERS", 7)
    assert_agrees(renderer_for("qwen2_5"), 0, count=5)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_compiled_template_writes_what_transformers_does(name):
    tokenizer = renderer_for(name).tokenizer
    settings = {"enable_thinking": True, "strftime_now": date(2025, 1, 2).strftime}
    compiled = CompiledTemplate(tokenizer, settings)
    messages = chat("Hi", "Hello", "And?")
    for tools in ([], [WEATHER]):
        own = tokenizer.apply_chat_template(
            messages, tools or None, tokenize=False, add_generation_prompt=True, **settings
        )
        assert compiled.render(messages, tools, open_turn=True) == own


def test_a_compiled_template_looks_up_attributes_as_transformers_does():
    lookups = ["loop.revindex", "loop._iterable", "m.role", "m.absent", "m.items is callable", "m.pop", "m.__class__"]
    body = "|".join("{{ " + lookup + " }}" for lookup in lookups)
    tokenizer = byte_tokenizer("{% for m in messages %}" + body + "{% endfor %}")
    messages = [message | {"items": "own", "pop": "own", "__class__": "own"} for message in chat("Hi", "Hello")]
    written = CompiledTemplate(tokenizer, {}).render(messages, (), open_turn=False)
    assert written == tokenizer.apply_chat_template(messages, tokenize=False) == "2||user||True||1||assistant||True||"


def test_a_compiled_template_stays_in_its_sandbox():
    compiled = CompiledTemplate(byte_tokenizer("{{ messages.index(messages[0]) }}{{ messages.pop() }}"), {})
    for _ in range(2):
        with pytest.raises(Exception, match="'pop' of 'list' object is unsafe"):
            compiled.render(chat("Hi"), (), open_turn=False)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("is_agent", [False, True])
def test_the_work_and_the_result_grow_with_the_turns_and_not_their_square(name, thinking, is_agent, monkeypatch):
    renderer = renderer_for(name, thinking)
    render = CompiledTemplate.render
    written = []

    def counted(self, messages, *others):
        written.append(len(messages))
        return render(self, messages, *others)

    def cost(turns):
        messages = chat("Go")
        for number in range(turns):
            call = {"tool_calls": [tool_call("weather", {"city": "Bern"}, "call00001")]} if is_agent else {}
            messages.append({"role": "assistant", "content": f"a{number}", "reasoning_content": "hm", **call})
            messages.append({"role": "tool" if is_agent else "user", "content": f"b{number}"})
        written.clear()
        (result,) = renderer.tokenize([TokenizeRequest(messages, [WEATHER] if is_agent else (), 0, None)])
        return sum(written), len(result.turns.tokens)

    monkeypatch.setattr(CompiledTemplate, "render", counted)
    for few, many in zip(cost(20), cost(200), strict=True):
        assert many < 12 * few
