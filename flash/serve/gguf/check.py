"""Runs held-out cases through llama.cpp. It must prompt, stop and read tool calls as training did."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from flash.chat.renderer import Renderer
from flash.chat.templates.chat_template import TemplateRefusedError, uses_tools
from flash.chat.templates.traits import QUESTION
from flash.core.errors import InputError
from flash.core.gguf_check import GgufCheck
from flash.core.messages import Message, Tool, answer_of
from flash.core.wording import counted
from flash.data.formats.messages import with_system
from flash.serve.export import TrainedBehaviour, first_difference, probe_conversations
from flash.serve.gguf.llama_server import LlamaRefusedError, LlamaServer

# Of a longer answer only the start is compared.
ANSWER_TOKENS = 128
TURNS_A_CASE = 4


class Replay(BaseModel):
    """A held-out case."""

    prompt: list[Message]
    played: list[Message]
    """What followed under the exported weights, greedily. Empty where the verdict does not have that."""


@dataclass(frozen=True)
class _Turn:
    messages: list[Message]
    tools: list[Tool]
    tokens: list[int]
    """The prompt, as training had it."""
    is_held_out: bool
    expected: str | None


class Checker:
    """One GGUF file's check. A fault raises InputError, and a doubt is added to `warnings`."""

    def __init__(self, renderer: Renderer, training: TrainedBehaviour, cases: Sequence[Replay]) -> None:
        self._renderer = renderer
        self._training = training
        self._turns = list(self._every_turn(cases))
        self._found = GgufCheck(cases=len(cases))
        self._refusals: list[str] = []
        self.warnings: list[str] = []
        # With room for a wrong template's longer prompt, so that the fault is named as that.
        self.context = 2 * max(len(turn.tokens) for turn in self._turns) + ANSWER_TOKENS

    def run(self, server: LlamaServer) -> GgufCheck:
        self._check_prompts(server)
        self._check_stops(server)
        for turn in self._turns:
            if turn.is_held_out:
                self._answer(server, turn)
        found = self._found
        if self._refusals:
            self.warnings.append(
                f"{counted(len(self._refusals), 'turn')} got no answer. The first: {self._refusals[0]}"
            )
        if found.tool_calls and not found.parsed_tool_calls:
            raise InputError(f"llama.cpp parsed none of the model's {found.tool_calls} tool calls")
        if unparsed := found.tool_calls - found.parsed_tool_calls:
            self.warnings.append(f"llama.cpp did not parse {unparsed} of the model's {found.tool_calls} tool calls")
        if found.answers_differ:
            self.warnings.append(
                f"only {found.same_answers} of {found.answers} answers are the verdict's, so its score may not hold. "
                "Rounding changes long answers and small models most, and f16 rounds least"
            )
        return found

    def _every_turn(self, cases: Sequence[Replay]) -> Iterator[_Turn]:
        prompting = self._training.prompting
        has_tools = bool(prompting.tools or prompting.tool_keys)
        asked: list[tuple[list[Message], list[Tool], bool, str | None]] = [
            (messages, tools, False, None)
            for messages, tools in probe_conversations(prompting)
            if has_tools or not uses_tools(messages, tools)
        ]
        for case in cases:
            places = [at for at, message in enumerate(case.played) if message["role"] == "assistant"]
            # A verdict does not record tools that differ from row to row, and without them the answers are others.
            if not places or (has_tools and not prompting.tools):
                asked.append((case.prompt, prompting.tools, True, None))
                continue
            for at in places[:TURNS_A_CASE]:
                asked.append(([*case.prompt, *case.played[:at]], prompting.tools, True, answer_of(case.played[at])))
        for messages, tools, is_held_out, expected in asked:
            try:
                tokens = self._renderer.prompt(with_system(messages, prompting.system), tools)
            except TemplateRefusedError:  # Training had no such conversation.
                continue
            yield _Turn(messages, tools, tokens, is_held_out, expected)

    def _check_prompts(self, server: LlamaServer) -> None:
        """Its tokenizers are ports, which may split a rare text otherwise. Only many such prompts are a fault."""
        renderer = self._renderer
        different = []
        for turn in self._turns:
            given = server.prompt(turn.messages, turn.tools)
            if renderer.as_seen(given) != renderer.as_seen(turn.tokens):
                raise InputError(f"in llama.cpp, {first_difference(given, turn.tokens, renderer)}")
            if given != turn.tokens:
                different.append(turn)
        self._found.prompts = len(self._turns)
        self._found.same_prompts = len(self._turns) - len(different)
        why = f"llama.cpp splits {len(different)} of {len(self._turns)} prompts into other tokens than training did"
        if 2 * len(different) > len(self._turns):
            raise InputError(why)
        if different:
            self.warnings.append(why)

    def _check_stops(self, server: LlamaServer) -> None:
        renderer = self._renderer
        prompt = renderer.prompt([QUESTION])
        for token in sorted(renderer.end_tokens):
            if server.stops_at(prompt, token):
                continue
            why = f"llama.cpp does not stop at {renderer.as_seen([token])!r}"
            if token == renderer.template.end_of_turn:
                raise InputError(f"{why}, where a turn ended in training")
            self.warnings.append(f"{why}, one of the model's other end tokens")

    def _answer(self, server: LlamaServer, turn: _Turn) -> None:
        renderer = self._renderer
        try:
            tokens = server.complete(turn.tokens, ANSWER_TOKENS, self._training.stop_sequences)
        except LlamaRefusedError as error:  # As it does when the model writes bytes that are not UTF-8.
            self._refusals.append(str(error))
            self._found.answers += turn.expected is not None
            return
        message = renderer.reply(turn.tokens, tokens, turn.tools).message
        if message.get("tool_calls"):
            self._found.tool_calls += 1
            try:
                parsed = server.chat(turn.messages, turn.tools, ANSWER_TOKENS)
            except LlamaRefusedError:  # As it does when its parser fails.
                parsed = {"content": ""}
            self._found.parsed_tool_calls += bool(parsed.get("tool_calls"))
            message = parsed
        answer = answer_of(message).strip()
        is_cut_off = len(tokens) >= ANSWER_TOKENS
        if turn.expected is None or (is_cut_off and not answer):  # It was still reasoning.
            return
        expected = turn.expected.strip()
        self._found.answers += 1
        self._found.same_answers += expected.startswith(answer) if is_cut_off else answer == expected
