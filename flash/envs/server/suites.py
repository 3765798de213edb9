"""The suites of an `evaluations.py`, of either kind: with `EvalCase`s, or with `TaskExample`s."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flash.core.errors import InputError
from flash.core.messages import Reply
from flash.envs.server.adapter import AdaptedRow, EnvironmentAdapter
from flash.envs.server.episode import EpisodeState
from flash.envs.server.rewards import Scored, Scorer, checked
from flash.envs.server.rows import OwnRows, copied
from flash.envs.server.user_code import call, import_file, parameters_of


class Suite:
    """One of the user's suites, validated."""

    def __init__(self, suite: Any, file: str) -> None:
        self._suite = suite
        self.name = getattr(suite, "name", None)
        self.grades_episodes = bool(getattr(suite, "grades_episodes", False))
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"{file}: every suite needs a `name`, and {suite!r:.100} has none")
        if not all(callable(getattr(suite, method, None)) for method in ("cases", "score")):
            raise InputError(f"{file}: the suite `{self.name}` needs the methods cases() and score()")
        cases = list(call(suite.cases) or ())
        if not cases or not all(hasattr(case, "input") for case in cases):
            raise InputError(f"{file}: cases() of `{self.name}` must return a list of EvalCase or TaskExample")
        self.cases = OwnRows(cases, file, f"suite `{self.name}` case")

    def row(self, adapter: EnvironmentAdapter, case: Any, index: int) -> AdaptedRow:
        """The environment builds a case's prompt, as it does a training row's."""
        if hasattr(case, "record"):
            return AdaptedRow(case, adapter.loader(), suite=self, case=case)
        metadata = getattr(case, "metadata", None) or {}
        fields = {**metadata, "input": case.input, "output": getattr(case, "expected", None), "metadata": metadata}
        row = adapter.row(fields | ({"id": case.id} if getattr(case, "id", None) else {}), index, named=False)
        return AdaptedRow(row.example, row.load, row.columns, suite=self, case=case)

    def score(self, episode: EpisodeState) -> Scored:
        extra = []
        if self.grades_episodes:
            whole = episode.whole()
            state = {"messages": list(whole.messages), "turns": list(whole.turns), "response_text": whole.response_text}
            extra.append(state)
        return checked(call(self._suite.score, episode.row.case, episode.response, *extra), f"the suite `{self.name}`")


class GradedEnvironment:
    """What `load_evaluations` gets: the environment, with `reward` and `grade` for a response to a row."""

    def __init__(self, adapter: EnvironmentAdapter) -> None:
        self._adapter = adapter
        self._scorer = Scorer(adapter)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._adapter.environment)  # The SDK's EnvironmentEvalSuite asks isinstance().

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter.environment, name)

    def reward(self, response: str, row: dict[str, Any]) -> float:
        return self._score(response, row)[0]

    def grade(self, response: str, row: dict[str, Any]) -> bool:
        value, result = self._score(response, row)
        return bool(result.resolved_success()) if hasattr(result, "resolved_success") else value > 0

    def _score(self, response: str, row: dict[str, Any]) -> tuple[float, Any]:
        episode = EpisodeState(self._adapter, self._adapter.row(copied(row), named="input" not in row))
        message = {"role": "assistant", "content": str(response)}
        if thinking := getattr(response, "thinking", ""):
            message["reasoning_content"] = thinking
        episode.step(Reply(message, response), [])
        (result,) = self._scorer.results([episode])
        scored = checked(result, "the environment")
        if scored.value is None:
            raise InputError(str(scored.error))
        return scored.value, result


def load_suites(file: Path, adapter: EnvironmentAdapter) -> list[Suite]:
    """Import an `evaluations.py`, and return its suites."""
    module = import_file(file)
    factory = getattr(module, "load_evaluations", None)
    if callable(factory):
        names, takes_any = parameters_of(factory)
        given = call(
            factory, **({"environment": GradedEnvironment(adapter)} if "environment" in names or takes_any else {})
        )
    else:
        given = getattr(module, "EVALUATIONS", None)
    given = [given] if hasattr(given, "cases") else list(given) if isinstance(given, Iterable) else []
    if not given:
        raise InputError(f"{file.name} must offer a list of suites, from load_evaluations() or as EVALUATIONS")
    suites = [Suite(suite, file.name) for suite in given]
    names = [str(suite.name) for suite in suites]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{file.name}: two suites are named `{twice}`")
    return suites
