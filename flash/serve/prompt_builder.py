"""How one adapter is spoken to: as in its training, with its template, system prompt, thinking mode, date and stops."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from flash.chat import tool_calls
from flash.chat.alignment import TokenBytes
from flash.chat.control_tokens import ControlTokens
from flash.chat.grammar import Grammar
from flash.chat.renderer import Renderer
from flash.chat.template import TemplateRefusedError
from flash.chat.vision import MultimodalPrompt
from flash.common.tunnel import CONTEXT_EXCEEDED
from flash.core.deployments import Adapter
from flash.core.errors import InputError
from flash.core.messages import Message, Tool
from flash.core.prompting import Prompting
from flash.core.structured_outputs import StructuredOutputs
from flash.data.formats.messages import with_system
from flash.engine.sampling.stop_sequences import StopSequences
from flash.serve.chat import Chat
from flash.serve.conversation import taking_turns
from flash.serve.engines.base import Generation, InferenceEngine
from flash.serve.tool_grammars import FormOrCalls, call_form

# No text has more characters for each token, so a longer one is refused before it is tokenized.
_MOST_CHARACTERS = 64
MOST_SCORED_TOKENS = 2**17
_GRAMMARS_KEPT = 64
_MARK = "flash_marks_the_text"


class ContextError(InputError):
    """The prompt leaves no room for an answer."""

    code = CONTEXT_EXCEEDED


class PromptBuilder:
    def __init__(self, base: Renderer, adapter: Adapter, prompting: Prompting) -> None:
        self._prompting = prompting
        self._adapter = adapter
        self._base = base
        tokenizer = base.tokenizer
        settings = (tokenizer, sorted(base.end_tokens), base.positions, adapter.today)
        self._renderers = {mode: Renderer(*settings, thinking=mode, vision=base.vision) for mode in (False, True)}
        self._controls = ControlTokens(tokenizer).pattern
        self.stops = StopSequences(tokenizer, adapter.stop_sequences)
        # The library's own wrapper takes several times as long, and this runs for every token.
        core = getattr(tokenizer, "backend_tokenizer", None)
        self.decode = partial(core.decode, skip_special_tokens=False) if core else base.as_seen
        self._grammar = lru_cache(_GRAMMARS_KEPT)(self._compile)
        self._bytes: TokenBytes | None = None
        with suppress(InputError):
            self._bytes = TokenBytes(tokenizer)

    def prompt(self, chat: Chat, backend: InferenceEngine) -> MultimodalPrompt:
        """Of a request that has messages."""
        _require_short(sum(len(message["content"]) for message in chat.messages), backend.context)
        messages = with_system(chat.messages, self._prompting.system if chat.adds_system_prompt else None)
        tools = [self._as_trained(tool) for tool in chat.tools]
        try:
            return self._render(chat, messages, tools)
        except (
            TemplateRefusedError
        ):  # Only then, since training shows each message as a turn wherever the template can.
            return self._render(chat, taking_turns(messages), tools)

    def _as_trained(self, tool: Tool) -> Tool:
        """Clients reorder a tool's keys and add their own, such as `strict`, and a template would show that."""
        same = (own for own in self._prompting.tools if _declared(own) == _declared(tool))
        return next(same, None) or self._prompting.in_trained_order(tool)

    def _render(self, chat: Chat, messages: list[Message], tools: list[Tool]) -> MultimodalPrompt:
        renderer = self._renderer(chat)
        (*earlier, last) = messages
        if not chat.continues:
            return renderer.prompt_with_images(messages, tools)
        if last["role"] != "assistant" or last.get("tool_calls") or not earlier:
            raise InputError("only an assistant's text that follows another message can be continued")
        begun = last["content"]
        if renderer.thinking and "<think>" not in begun and "</think>" not in begun:
            # The reasoning is closed as in a turn that was trained on, so that what follows the text is text too.
            marked = {**last, "content": _MARK}
            turn = renderer.as_seen(renderer.samples([*earlier, marked], len(earlier), tools)[-1].targets)
            begun = turn.partition(_MARK)[0] + begun
        return renderer.prompt_with_images(earlier, tools, begun)

    def _encode(self, given: str | list[int], chat: Chat, backend: InferenceEngine) -> MultimodalPrompt:
        """A completion's prompt, in which control tokens are the caller's to write."""
        tokenizer = self._base.tokenizer
        if isinstance(given, str):
            _require_short(len(given), backend.context)
            is_begun = bool(tokenizer.bos_token) and given.startswith(tokenizer.bos_token)
            tokens = tokenizer.encode(
                given, add_special_tokens=chat.adds_special_tokens and not is_begun, verbose=False
            )
        else:
            tokens = given
        if not tokens:
            raise InputError("prompt: it is empty")
        _require_known(tokens, "prompt", backend.vocabulary)
        return MultimodalPrompt(tokens)

    def generations(self, chat: Chat, backend: InferenceEngine) -> list[Generation]:
        """One for each choice of each prompt."""
        sampling = chat.sampling
        _require_known(sampling.logit_bias, "logit_bias", backend.vocabulary)
        if chat.prompts:
            firsts = [self._generation(chat, self._encode(one, chat, backend), backend) for one in chat.prompts]
        else:
            firsts = [self._generation(chat, self.prompt(chat, backend), backend)]
        if chat.scores_prompts and chat.choices * sum(len(one.prompt.tokens) for one in firsts) > MOST_SCORED_TOKENS:
            raise InputError(f"echo: an answer may hold the log-probs of {MOST_SCORED_TOKENS:,} tokens of prompts")
        grammar = None
        if form := self._form(chat):
            parser = self.call_parser(chat) if form.choice is None and form.regex is None else None
            grammar = self._grammar(form.model_dump_json(exclude_none=True), self.may_reason(chat), parser)
        self.call_parser(chat)  # It refuses a template whose calls cannot be read.
        seeds = [None if sampling.seed is None else (sampling.seed + index) % 2**63 for index in range(chat.choices)]
        return [replace(first, seed=seed, grammar=grammar) for first in firsts for seed in seeds]

    def _generation(self, chat: Chat, prompt: MultimodalPrompt, backend: InferenceEngine) -> Generation:
        if (room := backend.context - len(prompt.tokens)) < 1:
            raise _too_long(str(len(prompt.tokens)), backend.context)
        if chat.scores_prompts and len(prompt.tokens) > backend.longest_scored:
            raise InputError(
                f"echo: the prompt is too long to score; this model scores {backend.longest_scored:,} tokens"
            )
        most = room if chat.max_tokens is None else min(chat.max_tokens, room)
        if chat.sampling.min_tokens > most:
            raise InputError(f"min_tokens: the answer has room for {most:,} tokens")
        return Generation(self._adapter.id, prompt, most, self._base.end_tokens, chat.sampling, None, chat.top_logprobs)

    def call_parser(self, chat: Chat) -> tool_calls.Parser | None:
        return self._renderer(chat).call_parser() if chat.tools and chat.may_call and not chat.must_call else None

    def may_reason(self, chat: Chat) -> bool:
        return self._renderer(chat).thinking and not (chat.continues or chat.prompts)

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        return self.decode(list(prompt[-8:])).rstrip().endswith("<think>")

    def without_controls(self, text: str) -> str:
        return self._controls.sub("", text)

    def spell(self, token: int) -> bytes:
        return self._bytes([token])[0] if self._bytes else self.decode([token]).encode()

    def _renderer(self, chat: Chat) -> Renderer:
        return self._renderers[self._adapter.thinking if chat.thinking is None else chat.thinking]

    def _form(self, chat: Chat) -> StructuredOutputs | None:
        asked = call_form(chat.must_call) if chat.must_call else chat.form
        sampling = chat.sampling
        if chat.continues or sampling.min_tokens or sampling.ignore_eos:
            if asked:
                raise InputError("a form or a forced call goes with no continued message, min_tokens or ignore_eos")
            return None
        is_open = chat.is_free_text or chat.prompts or (chat.tools and chat.may_call)
        return asked or (None if is_open else self._adapter.structured_outputs)

    def _compile(self, form: str, thinking: bool, parser: tool_calls.Parser | None) -> Grammar:
        """The form is JSON, by which its grammar is kept."""
        parsed = StructuredOutputs.model_validate(json.loads(form))
        grammar = FormOrCalls(parsed, self._base.tokenizer, self._base.end_tokens, thinking, parser)
        grammar.check()
        return grammar


def _too_long(length: str, context: int) -> ContextError:
    """Claude Code and LiteLLM know the error by its first words, which are Anthropic's."""
    return ContextError(
        f"the prompt is too long: {length} tokens > {context - 1} maximum, since this model's context is {context:,}"
    )


def _require_short(characters: int, context: int) -> None:
    if characters > _MOST_CHARACTERS * context:
        raise _too_long(f"over {characters // _MOST_CHARACTERS}", context)


def _require_known(tokens: Iterable[int], field: str, vocabulary: int) -> None:
    if any(not 0 <= token < vocabulary for token in tokens):
        raise InputError(f"{field}: a token is out of vocabulary; this model's are 0 to {vocabulary - 1}")


def _declared(tool: Tool) -> list[Any]:
    return [tool["function"].get(key) or None for key in ("name", "description", "parameters")]
