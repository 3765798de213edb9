"""Messages to tokens through the model's own chat template, and sampled tokens back to text."""

import contextlib
import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError

from flash.chat.source import ModelSource
from flash.core.errors import InputError
from flash.core.sample import Sample

Message = dict[str, str]

# Unicode noncharacters, which are set aside for a program's internal use.
_OPEN, _CLOSE, _ANSWER = "\ufdd0", "\ufdd1", "\ufdd2"
_HIDDEN = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")


class Renderer:
    def __init__(
        self, tokenizer: Any, end_tokens: Sequence[int] = (), positions: int | None = None, today: date | None = None
    ) -> None:
        """Some templates write the date. A run fixes it as `today`, so that its tokens do not change at midnight."""
        if not tokenizer.chat_template:
            raise InputError(f"the model `{tokenizer.name_or_path}` has no chat template; use its instruct version")
        self.tokenizer, self._today = tokenizer, today or date.today()
        self.positions = positions
        """The longest sequence that the model was built for."""
        added = tokenizer.added_tokens_decoder
        self._controls = {token.content: number for number, token in added.items() if token.special}
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, spellings)) or "(?!)") + ")")
        self._spellings = {number: text for text, number in self._controls.items()}
        ends = {*end_tokens, tokenizer.eos_token_id, self._end_of_turn()}
        self.end_tokens = frozenset(token for token in ends if token is not None)

    @classmethod
    def load(cls, source: ModelSource, today: date | None = None) -> "Renderer":
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        config = source.load(AutoConfig).get_text_config()
        if getattr(config, "quantization_config", None):
            raise InputError(f"the model `{source.name}` is quantized; Flash trains on the original weights")
        ends: Any = []
        with contextlib.suppress(OSError):  # The file is optional.
            ends = GenerationConfig.from_pretrained(source.name, revision=source.revision).eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or []
        return cls(source.load(AutoTokenizer), ends, getattr(config, "max_position_embeddings", None), today)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens from which the assistant's next turn is sampled."""
        return self._encode(self._render(messages, open_turn=True))

    def samples(self, messages: Sequence[Message], first: int = 0) -> list[Sample]:
        """Samples that train each assistant turn from index `first` on, after the prompt it would be sampled from.

        That is one Sample, unless the template rewrites earlier turns as the conversation goes on.
        """
        samples: list[Sample] = []
        for index in range(max(first, 1), len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            prompt = self.prompt(messages[:index])
            tokens = prompt + self._answer(messages[:index], prompt, messages[index])
            trained = list(range(len(prompt), len(tokens)))
            if samples and prompt[: len(samples[-1].tokens)] == samples[-1].tokens:
                trained = samples.pop().trained + trained
            samples.append(Sample(tokens, trained, [1.0] * len(trained)))
        return samples

    def answer_text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def as_seen(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def always_reasons(self) -> bool:
        """Whether the template puts reasoning markup into the answer even with thinking turned off."""
        question = {"role": "user", "content": "?"}
        (sample,) = self.samples([question, {"role": "assistant", "content": "yes"}])
        opens_thought = self._render([question], open_turn=True).rstrip().endswith("<think>")
        return opens_thought or self.answer_text(sample.targets).strip() != "yes"

    def _answer(self, context: Sequence[Message], prompt: list[int], answer: Message) -> list[int]:
        whole = self._render([*context, answer])
        # Cut from the whole, because SentencePiece would open a text of its own with a space.
        if (tokens := self._encode(whole))[: len(prompt)] == prompt:
            tokens = tokens[len(prompt) :]
        elif whole.startswith(opening := self._render(context, open_turn=True)):  # One token spans the boundary.
            tokens = self._encode(whole[len(opening) :])
        else:  # The template opens a turn for sampling otherwise than it writes a finished one.
            tokens = self._encode(self._hide(answer["content"]) + self._after_answer(context))
        # What follows the end token, often a line break, is never sampled.
        end = next((index for index, token in enumerate(tokens) if token in self.end_tokens), None)
        return [*tokens, self.tokenizer.eos_token_id] if end is None else tokens[: end + 1]

    def _after_answer(self, context: Sequence[Message]) -> str:
        return self._render([*context, {"role": "assistant", "content": _ANSWER}]).rpartition(_ANSWER)[2]

    def _end_of_turn(self) -> int | None:
        match = self._control.search(self._after_answer([{"role": "user", "content": "?"}]))
        return self._controls[match[0]] if match else None

    def _render(self, messages: Sequence[Message], open_turn: bool = False) -> str:
        hidden = [{**message, "content": self._hide(message["content"])} for message in messages]
        try:
            settings = {"enable_thinking": False, "strftime_now": self._today.strftime}
            return self.tokenizer.apply_chat_template(
                hidden, tokenize=False, add_generation_prompt=open_turn, **settings
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None

    def _hide(self, content: str) -> str:
        """Mask control tokens spelt in a message, so that only the template can write real ones."""
        return self._control.sub(lambda match: f"{_OPEN}{self._controls[match[0]]}{_CLOSE}", content)

    def _encode(self, text: str) -> list[int]:
        # The template writes the start token itself, where the model has one.
        if not _HIDDEN.search(text):
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tokens = []
        for piece in self._control.split(text):
            if piece in self._controls:
                tokens.append(self._controls[piece])
            else:
                plain = _HIDDEN.sub(lambda match: self._spellings.get(int(match[1]), match[0]), piece)
                tokens += self.tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=True)
        return tokens
