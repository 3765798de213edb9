"""Tokenizes conversations in batches, in time that follows their length. `Renderer.samples` is the plain reference.

A turn is trained after the prompt that the template makes of all before it, which in a long conversation would take the
square of its turns. So only its first and last turns are rendered whole. Each turn between is rendered in a window,
after a stand-in for its history, which shows how it changes the prompt. These changes must add up to the last turn's
whole prompt. Where they do not, the turn in the middle is rendered whole too, and each half is checked in the same way.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from flash.chat.templates.chat_template import ChatTemplate, TemplateRefusedError
from flash.chat.templates.traits import QUESTION
from flash.chat.tokenizing.segments import Segmenter, TextBatch, Ticket
from flash.chat.tokenizing.turns import Tokenized, TokenizeRequest, Turns, trained_turns
from flash.chat.vision import MultimodalPrompt
from flash.core.messages import Message, Tool, images_of
from flash.core.sample import Sample, common_length, join_turns

BATCH_CHARACTERS = 2**19
# Up to here, rendering every turn whole is quicker.
FEW_TURNS = 4


class _Rendered(NamedTuple):
    """One turn, after its own history or a stand-in."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    opening: str
    whole: str
    opening_ticket: Ticket
    whole_ticket: Ticket


class _Step(NamedTuple):
    """From one trained turn to the next: the prompt loses the tokens at its end, and gains others."""

    dropped: list[int]
    added: list[int]
    answer: list[int]


class _Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]


def tokenize(
    template: ChatTemplate, segmenter: Segmenter, conversations: Iterable[TokenizeRequest]
) -> Iterator[Tokenized | TemplateRefusedError]:
    """In order. One batch is rendered while the one before is encoded."""
    waiting: deque[tuple[Future[None], list[_Job]]] = deque()
    with ThreadPoolExecutor(1) as thread:
        batch = TextBatch(segmenter)
        jobs: list[_Job] = []
        for conversation in conversations:
            jobs.append(_Job(template, batch, conversation))
            if batch.characters >= BATCH_CHARACTERS or len(jobs) * 64 >= BATCH_CHARACTERS:
                waiting.append((thread.submit(batch.encode), jobs))
                batch = TextBatch(segmenter)
                jobs = []
            if len(waiting) > 2:
                yield from _finish(*waiting.popleft())
        while waiting:
            yield from _finish(*waiting.popleft())
    batch.encode()
    yield from (job.finish() for job in jobs)


def _finish(encoding: Future[None], jobs: list["_Job"]) -> Iterator[Tokenized | TemplateRefusedError]:
    encoding.result()
    return (job.finish() for job in jobs)


class _Job:
    """One conversation. It is rendered into a batch when it is made, and finished once that is encoded."""

    def __init__(self, template: ChatTemplate, batch: TextBatch, conversation: TokenizeRequest) -> None:
        self._template = template
        self._batch = batch
        self._conversation = _as_turns(template, conversation) if template.traits.loses_later_calls else conversation
        self._refusal: TemplateRefusedError | None = None
        self._prompt: Ticket | None = None
        self._whole: list[_Rendered] = []
        self._windows: list[_Rendered | None] = []
        try:
            self._render()
        except TemplateRefusedError as error:
            self._refusal = error

    def finish(self) -> Tokenized | TemplateRefusedError:
        if self._refusal:
            return self._refusal
        try:
            steps = self._steps()
        except TemplateRefusedError as error:
            return error
        messages = self._conversation.messages
        prompt = MultimodalPrompt([])
        if self._prompt is not None:
            asked = messages[: self._conversation.prompt_length]
            prompt = self._template.expanded(self._batch.tokens(self._prompt), asked)
        if self._template.vision and images_of(messages):
            return Tokenized(prompt, Turns.of(join_turns(self._with_images(steps))))
        return Tokenized(prompt, _compact(steps))

    def _render(self) -> None:
        messages, tools, first, prompt_length = self._conversation
        self._shown = self._template.shown(messages)
        self._shown_tools = self._template.shown_tools(tools)
        if prompt_length is not None:
            prompt = self._template.write(self._shown[:prompt_length], self._shown_tools, open_turn=True)
            self._prompt = self._batch.add(prompt)
        self._trained = [] if first is None else trained_turns(messages, first)
        if len(self._trained) <= FEW_TURNS:
            self._whole = [self._render_whole(index, self._batch) for index in self._trained]
            return
        self._whole = [self._render_whole(self._trained[0], self._batch)]
        self._render_windows(self._batch)
        self._whole.append(self._render_whole(self._trained[-1], self._batch))

    def _render_windows(self, batch: TextBatch) -> None:
        messages, tools, _, _ = self._conversation
        history = [messages[0], QUESTION] if messages[0]["role"] == "system" else [QUESTION]
        shown_history = self._template.shown(history)
        shown_tools = self._shown_tools[:1]
        self._windows = [None] * (len(self._trained) - 1)
        try:
            self._stand_in = batch.add(self._template.write(shown_history, shown_tools, open_turn=True))
        except TemplateRefusedError:
            return
        for number in range(len(self._windows)):
            window = slice(self._trained[number], self._trained[number + 1] + 1)
            shown = shown_history + self._shown[window]
            try:
                opening = self._template.write(shown[:-1], shown_tools, open_turn=True)
                whole = self._template.write(shown, shown_tools, open_turn=False)
            except TemplateRefusedError:
                continue  # Rendering it whole will tell whether the stand-in is to blame.
            turn = [*history, *messages[window]]
            self._windows[number] = _Rendered(turn, tools[:1], opening, whole, batch.add(opening), batch.add(whole))

    def _render_whole(self, index: int, batch: TextBatch) -> _Rendered:
        opening = self._template.write(self._shown[:index], self._shown_tools, open_turn=True)
        whole = self._template.write(self._shown[: index + 1], self._shown_tools, open_turn=False)
        messages, tools, _, _ = self._conversation
        return _Rendered(messages[: index + 1], tools, opening, whole, batch.add(opening), batch.add(whole))

    def _turn(self, rendered: _Rendered, batch: TextBatch) -> _Turn:
        messages, tools, opening, whole, opening_ticket, whole_ticket = rendered
        prompt = batch.tokens(opening_ticket)
        tokens = prompt, batch.tokens(whole_ticket)
        return _Turn(prompt, self._template.answer(messages, tools, (opening, whole), tokens, batch.segmenter.encode))

    def _steps(self) -> list[_Step]:
        turns = [self._turn(rendered, self._batch) for rendered in self._whole]
        if not self._windows:
            steps = []
            before: list[int] = []
            for prompt, answer in turns:
                steps.append(_Step(before, prompt, answer))
                before = prompt
            return steps
        first, last = turns
        stand_in = self._batch.tokens(self._stand_in) if any(self._windows) else []
        guesses = [window and _step(stand_in, self._turn(window, self._batch)) for window in self._windows]
        return [_step([], first), *self._checked(guesses, 0, first, last)]

    def _checked(self, guesses: Sequence[_Step | None], number: int, first: _Turn, last: _Turn) -> list[_Step]:
        """The steps from `first`, which is that number among the trained turns, to `last`."""
        if len(guesses) == 1:
            return [_step(first.prompt, last)]
        steps = [guess for guess in guesses if guess]
        if len(steps) == len(guesses) and _leads_to(first, steps, last):
            return steps
        half = len(guesses) // 2
        batch = TextBatch(self._batch.segmenter)
        rendered = self._render_whole(self._trained[number + half], batch)
        batch.encode()
        middle = self._turn(rendered, batch)
        earlier = self._checked(guesses[:half], number, first, middle)
        return earlier + self._checked(guesses[half:], number + half, middle, last)

    def _with_images(self, steps: list[_Step]) -> Iterator[Sample]:
        short: list[int] = []
        for index, (dropped, added, answer) in zip(self._trained, steps, strict=True):
            short[len(short) - len(dropped) :] = added
            prompt, images = self._template.expanded(short, self._conversation.messages[:index])
            trained = list(range(len(prompt), len(prompt) + len(answer)))
            yield Sample(prompt + answer, trained, [1.0] * len(answer), images=images)


def _as_turns(template: ChatTemplate, conversation: TokenizeRequest) -> TokenizeRequest:
    messages, tools, first, prompt_length = conversation
    if prompt_length is not None:
        prompt_length = len(template.as_turns(messages[:prompt_length]))
    return TokenizeRequest(template.as_turns(messages, first or 0), tools, first, prompt_length)


def _step(before: list[int], turn: _Turn) -> _Step:
    goes_on = turn.prompt[: len(before)] == before  # It mostly does, and that is far quicker to find.
    shared = len(before) if goes_on else common_length(before, turn.prompt)
    return _Step(before[shared:], turn.prompt[shared:], turn.answer)


def _leads_to(first: _Turn, steps: list[_Step], last: _Turn) -> bool:
    prompt = list(first.prompt)
    for dropped, added, _ in steps:
        kept = len(prompt) - len(dropped)
        if kept < 0 or prompt[kept:] != dropped:
            return False
        prompt[kept:] = added
    return prompt == last.prompt and steps[-1].answer == last.answer


def _compact(steps: list[_Step]) -> Turns:
    turns = Turns()
    start = 0
    last_answer: list[int] = []
    for dropped, added, answer in steps:
        kept = start - len(dropped)
        start = kept + len(added)
        since_kept = dropped + last_answer
        if added[: len(since_kept)] == since_kept:  # It goes on from the last turn.
            kept += len(since_kept)
            added = added[len(since_kept) :]
        turns.tokens += added
        turns.tokens += answer
        turns.bounds += kept, start, start + len(answer)
        last_answer = answer
    return turns
