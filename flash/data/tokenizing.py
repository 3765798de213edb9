"""Tokenizes examples, and counts those that cannot be used."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee
from typing import Protocol

from flash.chat.templates.chat_template import TemplateRefusedError
from flash.chat.tokenizing.documents import TextTokenizer
from flash.chat.tokenizing.turns import Tokenized, TokenizeRequest
from flash.core.wording import counted
from flash.data.location import SourceLocation, first_few
from flash.data.preferences import tokenize_answers
from flash.data.tables.examples import ExampleTable
from flash.data.tables.rows import Row, RowImages, RowTable, Sizes
from flash.data.task import Example
from flash.spec.schema import RunSpec

# For a model whose config states no context, unless the spec gives one.
UNSTATED_CONTEXT = 2**17
_NOTHING = TokenizeRequest((), (), None, None)


class Tokenizing(Protocol):
    """A Renderer, or a TokenEstimator."""

    positions: int | None
    takes_images: bool

    @property
    def raw_text_tokenizer(self) -> TextTokenizer: ...

    def tokenize(self, conversations: Iterable[TokenizeRequest]) -> Iterator[Tokenized | TemplateRefusedError]: ...


def context_limit(spec: RunSpec, positions: int | None) -> int:
    """The most tokens that a row or an episode may have."""
    if "max_context_tokens" in spec.undecided:
        return positions or UNSTATED_CONTEXT
    return min(spec.train.max_context_tokens, positions or spec.train.max_context_tokens)


def limit_name(spec: RunSpec, positions: int | None) -> str:
    """How a warning names the limit that a row is over."""
    context = context_limit(spec, positions)
    name = f"the model's {context} positions" if context == positions else f"train.max_context_tokens = {context}"
    return f"{name}, less {spec.train.max_completion_tokens} for the completion" if spec.has_rollouts else name


def with_limit_name(warnings: list[str], old: str, new: str) -> list[str]:
    """The warnings as they read once the limit has another name, as it has when Flash has chosen the lengths."""
    return [text.replace(f"(over {old})", f"(over {new})") for text in warnings]


class RowEncoder:
    """Makes rows of examples. `dropped` has the source locations of the others, by reason."""

    def __init__(self, spec: RunSpec, renderer: Tokenizing, held_out: bool) -> None:
        self._renderer = renderer
        self._supervised = not spec.has_rollouts
        self._has_preferences = bool(spec.info.preferences)
        self._prompts = held_out or spec.has_rollouts
        self.dropped: dict[str, list[SourceLocation]] = defaultdict(list)
        self.too_long_tokens = 0
        """Those that the rows which are too long would have trained, or for GRPO and OPD their prompts'."""
        self._limit_name = limit_name(spec, renderer.positions)
        self.limit = context_limit(spec, renderer.positions)
        if spec.has_rollouts:
            self.limit -= spec.train.max_completion_tokens
        self._longest_dropped = 0
        self._largest_dropped_image = 0

    def table(self, source: ExampleTable, indices: Sequence[int], limit: int) -> RowTable:
        """The first `limit` usable rows of the examples at `indices`."""
        usable = islice(self._usable(source.at(indices), needs_answer=True), limit)
        return RowTable.build(source, ((indices[index], tokenized, sizes) for index, _, tokenized, sizes in usable))

    def rows(self, examples: Iterable[Example], limit: int, needs_answer: bool = True) -> list[Row]:
        """The first `limit` usable rows of these examples."""
        usable = islice(self._usable(examples, needs_answer), limit)
        return [Row.of(example, tokenized) for _, example, tokenized, _ in usable]

    def drop_warnings(self, noun: str) -> list[str]:
        """A warning for each reason why rows were dropped."""
        lines = []
        for reason, locations in self.dropped.items():
            why = f"too long (over {self._limit_name})" if reason == "too long" else reason
            lines.append(f"{counted(len(locations), noun)} dropped, {why}: {first_few(locations)}")
            if reason == "too long":
                kind = "answers" if self._supervised else "prompts"
                lines[-1] += f"; the longest has {counted(self._longest_dropped, 'token')}"
                lines[-1] += f", and their {kind} have {self.too_long_tokens:,} in all"
                if self._largest_dropped_image:
                    lines[-1] += f"; one image there takes {self._largest_dropped_image:,} tokens"
        return lines

    def _usable(
        self, examples: Iterable[Example], needs_answer: bool
    ) -> Iterator[tuple[int, Example, Tokenized, Sizes]]:
        """Each with its index. The renderer reads ahead, but a dropped row counts only when its turn has come."""
        needs_answer = needs_answer and self._supervised
        ahead, behind = tee(examples)
        if self._has_preferences:
            results = tokenize_answers(self._renderer.tokenize, ahead, self._prompts)
        else:
            results = self._renderer.tokenize(self._request(example, needs_answer) for example in ahead)
        for index, (example, tokenized) in enumerate(zip(behind, results, strict=True)):
            if reason := _drop_reason(example, needs_answer):
                self.dropped[reason].append(example.where)
            elif isinstance(tokenized, TemplateRefusedError):
                self.dropped[str(tokenized)].append(example.where)
            elif needs_answer and not tokenized.turns.bounds:
                self.dropped["nothing to train on"].append(example.where)
            else:
                sizes = Sizes.of(tokenized)
                if sizes.longest <= self.limit:
                    yield index, example, tokenized, sizes
                    continue
                self.dropped["too long"].append(example.where)
                self.too_long_tokens += sizes.trained or sizes.prompt
                self._longest_dropped = max(self._longest_dropped, sizes.longest)
                self._largest_dropped_image = max([self._largest_dropped_image, *RowImages.of(tokenized).lengths()])

    def _request(self, example: Example, needs_answer: bool) -> TokenizeRequest:
        if _drop_reason(example, needs_answer):
            return _NOTHING
        length = len(example.prompt)
        if not self._supervised:
            return TokenizeRequest(example.prompt, example.tools, None, length)
        first = length - example.earlier_turns
        return TokenizeRequest(example.prompt + example.answer, example.tools, first, length if self._prompts else None)


def _drop_reason(example: Example, needs_answer: bool) -> str | None:
    return example.drop_reason or (
        "empty output" if needs_answer and not (example.answer or example.rejected) else None
    )
