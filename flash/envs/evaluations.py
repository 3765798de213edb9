"""The classes of an `evaluations.py`: suites of held-out cases, each with its own way to score them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flash.envs.api import Reward, TaskExample


@dataclass(frozen=True)
class EvalCase:
    """One held-out question, and what its answer should hold."""

    input: str
    expected: Any = None
    id: str | None = None
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True)
class EvalResult:
    """The grade of one case."""

    case_id: str | None
    passed: bool
    score: float
    response: str
    reason: str | None = None
    error: str | None = None


class BaseEvalSuite:
    """Its cases are `EvalCase`s. By default, an answer passes if it contains what is expected."""

    name = "evaluation"
    grades_episodes = False
    """Whether `score` takes a third argument, with the episode's `messages`, `turns` and `response_text`."""

    def cases(self) -> list[EvalCase]:
        raise NotImplementedError(f"{type(self).__name__} does not define cases")

    def score(self, case: EvalCase, response: str) -> EvalResult | bool | float:
        expected = "" if case.expected is None else str(case.expected).strip()
        passed = bool(expected) and expected in response
        return EvalResult(case.id, passed, float(passed), response)


class EvalSuite:
    """Its cases are `TaskExample`s, scored as an environment scores them."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def cases(self) -> list[TaskExample]:
        raise NotImplementedError(f"{type(self).__name__} does not define cases")

    def score(self, case: TaskExample, response_text: str) -> Reward:
        raise NotImplementedError(f"{type(self).__name__} does not define score")


class EnvironmentEvalSuite(EvalSuite):
    """Held-out cases under the environment's own reward."""

    def __init__(self, environment: Any, cases: Sequence[TaskExample], *, name: str | None = None) -> None:
        self._environment = environment
        self._cases = list(cases)
        self._name = name

    @property
    def name(self) -> str:
        return self._name or type(self._environment).__name__

    def cases(self) -> list[TaskExample]:
        return self._cases

    def score(self, case: TaskExample, response_text: str) -> Reward:
        return self._environment.score_response(case, self._environment.normalize_response_text(case, response_text))
