"""How one adapter is spoken to: as in its training, with the same template, thinking mode, date, stops and grammar."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from flash.chat import calls
from flash.chat.alignment import TokenBytes
from flash.chat.controls import Controls
from flash.chat.grammar import Grammar
from flash.chat.renderer import Renderer
from flash.chat.vision import Prompt
from flash.core.deployments import Adapter
from flash.core.errors import InputError
from flash.core.messages import Tool
from flash.core.structured import StructuredOutputs
from flash.engine.stops import Stops
from flash.serve.backend import Backend, Generation
from flash.serve.chat import Chat

# No text has more characters for each token, so a longer one is refused before it is tokenized.
_MOST_CHARACTERS = 64
_GRAMMARS_KEPT = 64
_MARK = "flash_marks_the_text"


class Voice:
    def __init__(self, base: Renderer, adapter: Adapter) -> None:
        self._adapter, self._base, tokenizer = adapter, base, base.tokenizer
        settings = (tokenizer, sorted(base.end_tokens), base.positions, adapter.today)
        self._renderers = {mode: Renderer(*settings, thinking=mode, vision=base.vision) for mode in (False, True)}
        self._controls, self.stops = Controls(tokenizer).pattern, Stops(tokenizer, adapter.stop_sequences)
        # The library's own wrapper takes several times as long, and this runs for every token.
        core = getattr(tokenizer, "backend_tokenizer", None)
        self.decode = partial(core.decode, skip_special_tokens=False) if core else base.as_seen
        self._grammar = lru_cache(_GRAMMARS_KEPT)(self._compile)
        self._bytes: TokenBytes | None = None
        with suppress(InputError):
            self._bytes = TokenBytes(tokenizer)

    def prompt(self, chat: Chat, backend: Backend) -> Prompt:
        if sum(len(message["content"]) for message in chat.messages) > _MOST_CHARACTERS * backend.context:
            raise InputError(f"the prompt is far longer than this model's context of {backend.context:,} tokens")
        renderer, (*earlier, last) = self._renderer(chat), chat.messages
        if not chat.continues:
            return renderer.prompt_with_images(chat.messages, chat.tools)
        if last["role"] != "assistant" or last.get("tool_calls") or not earlier:
            raise InputError("only an assistant's text that follows another message can be continued")
        begun = last["content"]
        if renderer.thinking and "<think>" not in begun and "</think>" not in begun:
            # The reasoning is closed as in a turn that was trained on, so that what follows the text is text too.
            marked = {**last, "content": _MARK}
            turn = renderer.as_seen(renderer.samples([*earlier, marked], len(earlier), chat.tools)[-1].targets)
            begun = turn.partition(_MARK)[0] + begun
        return renderer.prompt_with_images(earlier, chat.tools, begun)

    def generations(self, chat: Chat, backend: Backend) -> list[Generation]:
        """One for each choice."""
        prompt, sampling = self.prompt(chat, backend), chat.sampling
        if (room := backend.context - len(prompt.tokens)) < 1:
            raise InputError(
                f"the prompt has {len(prompt.tokens):,} tokens, and this model's context is {backend.context:,}"
            )
        if sampling.min_tokens > (most := min(chat.max_tokens or room, room)):
            raise InputError(f"min_tokens: the answer has room for {most:,} tokens")
        if any(not 0 <= token < backend.vocabulary for token in sampling.logit_bias):
            raise InputError(f"logit_bias: this model's tokens are 0 to {backend.vocabulary - 1}")
        grammar = self._grammar(form, self.may_reason(chat)) if (form := self._form(chat)) else None
        self.call_parser(chat)  # It refuses a template whose calls cannot be read.
        first = Generation(
            self._adapter.id, prompt, most, self._base.end_tokens, sampling, None, chat.top_logprobs, grammar
        )
        seeds = [None if sampling.seed is None else (sampling.seed + index) % 2**63 for index in range(chat.choices)]
        return [replace(first, seed=seed) for seed in seeds]

    def call_parser(self, chat: Chat) -> calls.Parser | None:
        return self._renderer(chat).call_parser() if chat.tools and chat.may_call and not chat.must_call else None

    def may_reason(self, chat: Chat) -> bool:
        return self._renderer(chat).thinking and not chat.continues

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        return self.decode(list(prompt[-8:])).rstrip().endswith("<think>")

    def without_controls(self, text: str) -> str:
        return self._controls.sub("", text)

    def spell(self, token: int) -> bytes:
        return self._bytes([token])[0] if self._bytes else self.decode([token]).encode()

    def _renderer(self, chat: Chat) -> Renderer:
        return self._renderers[self._adapter.thinking if chat.thinking is None else chat.thinking]

    def _form(self, chat: Chat) -> str | None:
        """As JSON, by which its grammar is kept."""
        asked = _call_form(chat.must_call) if chat.must_call else chat.form
        sampling = chat.sampling
        if chat.continues or sampling.min_tokens or sampling.ignore_eos:
            if asked:
                raise InputError("a form or a forced call goes with no continued message, min_tokens or ignore_eos")
            return None
        is_open = chat.is_free_text or (chat.tools and chat.may_call)
        form = asked or (None if is_open else self._adapter.structured_outputs)
        return form.model_dump_json(exclude_none=True) if form else None

    def _compile(self, form: str, thinking: bool) -> Grammar:
        parsed = StructuredOutputs.model_validate(json.loads(form))
        (grammar := Grammar(parsed, self._base.tokenizer, self._base.end_tokens, thinking)).check()
        return grammar


def _call_form(tools: list[Tool]) -> StructuredOutputs:
    def one(index: int, function: dict[str, Any]) -> dict[str, Any]:
        # With an id of its own, a schema's references still lead to its own definitions.
        arguments = {"type": "object", **(function.get("parameters") or {}), "$id": f"urn:tool:{index}"}
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    return StructuredOutputs.model_validate({"json": {"anyOf": [one(n, x["function"]) for n, x in enumerate(tools)]}})
