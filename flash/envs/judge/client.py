"""Asks a judge for grades, and tells a call that failed from a judge that is down."""

from collections.abc import Sequence
from typing import Any

from flash.common.model_api.chat import GreedyChat
from flash.common.model_api.client import ApiClient, ApiDownError, ApiRejectedError, CallingRun
from flash.common.model_api.endpoint import Endpoint
from flash.core.errors import CapError, ScoringError
from flash.core.messages import Message
from flash.core.reward_parts import LONGEST_REASON
from flash.data.location import SourceLocation
from flash.data.task import Example
from flash.envs.judge.grades import Grade, JudgeRefusedError, NoGradeError, read_grades, response_format
from flash.envs.judge.prompt import judge_prompt
from flash.plan.judge_api import judge_prices, most_written
from flash.spec.schema import JudgeSpec

# How often a call is made, if its replies cannot be read.
MOST_READINGS = 3
SHOWN_CHARACTERS = 200
# What a server's template and the reply's schema may add to a prompt.
TEMPLATE_TOKENS = 200
_QUESTION = "What is the capital of France?"
_PROBE = Example(0, SourceLocation(""), _QUESTION, [{"role": "user", "content": _QUESTION}], [])
_PROBE_ANSWERS = ("Paris.", "I do not know.")


class Judge:
    """The model that `[environment.judge]` names. Threads may share it."""

    def __init__(self, spec: JudgeSpec, key: str | None, caller: CallingRun | None = None) -> None:
        self.spec = spec
        self.api = ApiClient(_endpoint_of(spec), key, caller)
        self._chat = GreedyChat(self.api)
        self._failure: ScoringError | CapError | None = None

    def grade(self, example: Example, answers: Sequence[str]) -> list[Grade]:
        """In one call. Raises NoGradeError if only this one fails, and ScoringError if the judge is down."""
        if self._failure:  # The run is ending, and must not wait for the same retries again.
            raise self._failure
        try:
            return self._grade_unless_down(example, answers)
        except (ScoringError, CapError) as error:
            self._failure = error
            raise

    def probe(self, is_ranking: bool = False) -> None:
        """Has a made-up answer graded, or two. Raises NoGradeError if the replies cannot be read."""
        self._grade(_PROBE, _PROBE_ANSWERS[: 1 + is_ranking])

    def require_up(self) -> None:
        """Raises ScoringError unless it answers a harmless call, in whatever words."""
        self._ask(judge_prompt(self.spec.rubric, _PROBE, _PROBE_ANSWERS[:1]).messages, answers=1)

    def _grade_unless_down(self, example: Example, answers: Sequence[str]) -> list[Grade]:
        try:
            return self._grade(example, answers)
        except (ApiDownError, ApiRejectedError) as error:
            if self.api.is_stopping or (isinstance(error, ApiDownError) and error.is_unreachable):
                raise
            # A content filter or a time limit may fail one answer every time, which must not stop the run for good.
            self.require_up()
            kind = JudgeRefusedError if isinstance(error, ApiRejectedError) else NoGradeError
            raise kind(str(error)) from None

    def _grade(self, example: Example, answers: Sequence[str]) -> list[Grade]:
        for reading in range(MOST_READINGS):
            prompt = judge_prompt(self.spec.rubric, example, answers)
            reply = self._ask(prompt.messages, len(answers), prompt.ids if reading else ())
            if reply is None:
                raise JudgeRefusedError("the call is too long for the judge's context")
            text, is_cut_off = _text_of(reply)
            if is_cut_off:  # What grades it has may be drafts.
                fault = "its reply was cut off; raise environment.judge.max_completion_tokens"
            else:
                try:
                    grades = read_grades(text, prompt.ids)
                    return [grade._replace(reason=self._shown(grade.reason, LONGEST_REASON)) for grade in grades]
                except NoGradeError as error:
                    fault = str(error)
            self.api.caller.on_retry(f"Judge: {fault}")
        last = self._shown(text, SHOWN_CHARACTERS)
        kind = NoGradeError if is_cut_off else JudgeRefusedError  # The reply's limit is not the answer's doing.
        raise kind(f"the judge was asked {MOST_READINGS} times, and {fault}. It said: {last!r}")

    def _ask(self, messages: list[Message], answers: int, required_ids: Sequence[str] = ()) -> dict[str, Any] | None:
        # No token is shorter than a byte, so the cap holds whatever the judge's tokenizer.
        read = TEMPLATE_TOKENS + sum(len(message["content"].encode()) for message in messages)
        request = {"messages": messages, "response_format": response_format(required_ids)}
        return self._chat.ask(request, read, most_written(self.spec, answers))

    def _shown(self, text: str, longest: int) -> str:
        """JSON can spell half of a surrogate pair, which no file could hold."""
        return self.api.masked(text).strip()[:longest].encode(errors="replace").decode()


def _text_of(reply: dict[str, Any]) -> tuple[str, bool]:
    """And whether it was cut off."""
    match reply:
        case {"choices": [{"message": dict(message), **choice}, *_]}:
            content = message.get("content") or message.get("refusal") or ""
            if isinstance(content, list):  # Some reasoning models answer in parts.
                content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
            return str(content), choice.get("finish_reason") == "length"
    return str(reply), False


def _endpoint_of(spec: JudgeSpec) -> Endpoint:
    return Endpoint(
        role="judge",
        keys={
            "url": "environment.judge.url",
            "model": "environment.judge.model",
            "api_key_env": "environment.judge.api_key_env",
            "timeout_seconds": "environment.judge.timeout_seconds",
        },
        url=spec.url,
        model=spec.model,
        prices=judge_prices(spec),
        concurrency=spec.concurrency,
        timeout_seconds=spec.timeout_seconds,
        retries=spec.retries,
    )
