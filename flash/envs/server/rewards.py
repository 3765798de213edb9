"""Scores ended episodes by whichever method or reward functions the environment has."""

import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.core.messages import with_parts
from flash.core.reward_parts import MOST_PARTS, distinct_names
from flash.data.formats.messages import is_conversation
from flash.envs.api import RewardMetric, RewardResult
from flash.envs.server.adapter import BY_EPISODE, BY_RESPONSE, EnvironmentAdapter
from flash.envs.server.episode import EpisodeState
from flash.envs.server.user_code import call, defines, is_freesolo, parameters_of

# Gradients grow with rewards, and their squares must fit float32.
LARGEST_REWARD = 1e12
# How Python objects to a text that is read as messages, and to messages that are read as a text.
_WRONG_FORM = {
    False: "string indices must be|'str' object has no attribute 'get'",
    True: "'list' object has no|got 'list'",
}


class Scored(NamedTuple):
    """The reward, or else why there is none, and what it says besides. Secrets are not yet masked in it."""

    value: float | None
    error: str | None = None
    turns: list[float] | None = None
    parts: Sequence[tuple[str, float | None]] = ()
    reason: str | None = None
    parts_problem: str | None = None
    """Why some of the parts cannot be shown."""
    is_declined: bool = False
    """Whether it returned None, which leaves the episode unscored on purpose."""


class Scorer:
    """Finds the environment's reward, and calls it."""

    def __init__(self, adapter: EnvironmentAdapter) -> None:
        environment = adapter.environment
        self._environment = environment
        order = (*BY_EPISODE, *BY_RESPONSE) if adapter.multi_turn else (*BY_RESPONSE, *BY_EPISODE)
        self._method = next((name for name in order if defines(environment, name)), None)
        # The SDK's score_responses normalizes by itself, and so must a method that replaces it.
        does_its_own = self._method == "score_responses" and is_freesolo(environment)
        self._normalizes = defines(environment, "normalize_response_text") and not does_its_own
        self._functions = _reward_functions(environment)
        if self._method and self._functions:
            raise InputError(f"the environment has both {self._method} and reward_funcs; keep one")
        self.exists = bool(self._method or self._functions)
        self.takes_groups = bool(self._functions) or self._method in ("score_responses", "score_episodes")

    def score(self, episodes: Sequence[EpisodeState]) -> list[Scored]:
        """Score ended episodes of one row."""
        source = self._method or "reward_funcs"
        results = self.results(episodes)
        return [checked(result, source, episode.turns) for result, episode in zip(results, episodes, strict=True)]

    def results(self, episodes: Sequence[EpisodeState]) -> list[Any]:
        """The rewards as the user's code gave them, before they are validated."""
        if self._functions:
            by_function = [function.score(episodes) for function in self._functions]
            return [self._weighted_sum(results) for results in zip(*by_function, strict=True)]
        if not self._method:
            raise InputError("the environment has no reward: define score_response or score_episode")
        method = getattr(self._environment, self._method)
        given = [episode.whole() if self._method in BY_EPISODE else self._response(episode) for episode in episodes]
        if self.takes_groups:
            return _one_each(call(method, episodes[0].row.example, given), len(given), self._method)
        return [call(method, episode.row.example, one) for episode, one in zip(episodes, given, strict=True)]

    def _response(self, episode: EpisodeState) -> str:
        if not self._normalizes:
            return episode.response
        normal = call(self._environment.normalize_response_text, episode.row.example, episode.response)
        if type(normal) is str:  # It keeps its reasoning.
            normal = type(episode.response)(normal)
            vars(normal).update(vars(episode.response))
        return normal

    def _weighted_sum(self, results: Sequence[Any]) -> RewardResult:
        """As in TRL, None means that a function does not apply to the row, and a part is shown without its weight."""
        total: Any = None
        error = None
        own_parts = []
        inner_parts = []
        for function, result in zip(self._functions, results, strict=True):
            if result is None:
                own_parts.append(RewardMetric(function.name))
                continue
            scored = checked(result, function.name)
            shown = math.nan if scored.value is None else scored.value
            own_parts.append(RewardMetric(function.name, shown, reason=scored.reason))
            inner_parts += [RewardMetric(f"{function.name}/{name}", value) for name, value in scored.parts]
            if scored.value is not None:
                total = (total or 0.0) + function.weight * scored.value
            elif function.weight:  # One without weight is only watched.
                error = error or scored.error
        return RewardResult(total, error=error, metrics=own_parts + inner_parts)


class _RewardFunction:
    """In TRL's form: it takes `completions`, and the row's columns as keyword arguments, each as a list."""

    def __init__(self, function: Callable[..., Any], weight: float, name: str) -> None:
        self._function = function
        self.weight = weight
        self.name = name
        self._names, self._takes_any = parameters_of(function)
        self._wants_other_form = False
        # Many catch their own errors and return 0, so failing on a text is not a sign to wait for.
        self._reads_content = _holds_constant(getattr(inspect.unwrap(function), "__code__", None), "content")

    def score(self, episodes: Sequence[EpisodeState]) -> list[Any]:
        row = episodes[0].row
        # TRL gives messages where the prompts are messages, and else text. Flash makes a chat of any row, so a
        # function that was written for the one may well meet the other.
        is_chat = row.columns and is_conversation(row.example.record.get(row.columns.input))
        as_messages = self._reads_content or bool(is_chat)
        if self._wants_other_form:
            return self._call(episodes, not as_messages)
        try:
            return self._call(episodes, as_messages)
        except (TypeError, AttributeError) as error:
            if not re.search(_WRONG_FORM[as_messages], str(error)):
                raise
            try:
                results = self._call(episodes, not as_messages)
            except (TypeError, AttributeError):
                raise error from None
            self._wants_other_form = True
            return results

    def _call(self, episodes: Sequence[EpisodeState], as_messages: bool) -> list[Any]:
        examples = [episode.row.example for episode in episodes]
        given = {str(key): [example.record.get(key) for example in examples] for key in examples[0].record}
        given |= {
            "prompts": [list(map(with_parts, e.prompt)) if as_messages else e.row.example.input for e in episodes],
            "completions": [e.messages[len(e.prompt) :] if as_messages else e.response for e in episodes],
            "completion_ids": [episode.tokens for episode in episodes],
        }
        given = {key: value for key, value in given.items() if self._takes_any or key in self._names}
        return _one_each(call(self._function, **given), len(episodes), self.name)


def checked(result: Any, source: str, turns: int = 0) -> Scored:
    """Validate what a reward returned: a number, or an object with a `score`."""
    details = _details_of(result)
    # In the SDK, `error` only says that the answer is no success; its score stands.
    error = getattr(result, "error", None)
    if error and not is_freesolo(result):
        return details._replace(error=f"{source} reported an error: {error}")
    given = getattr(result, "score", result)
    if given is None:
        return details._replace(error=f"{source} returned None", is_declined=True)
    value = _trainable(given)
    if value is None:
        return details._replace(error=f"{source} returned {given!r:.200}, not a finite number between -1e12 and 1e12")
    metadata = getattr(result, "metadata", None)
    listed = metadata.get("per_turn_rewards") if isinstance(metadata, dict) else None
    each = [_trainable(one) for one in listed] if hasattr(listed, "__iter__") and listed is not None else []
    usable = [one for one in each if one is not None]
    turn_rewards = usable if len(usable) == len(each) == turns else []
    return details._replace(value=value, turns=None if listed is None else turn_rewards)


def _details_of(result: Any) -> Scored:
    """Only the parts and the reason of a number, RewardResult or EvalResult. They are just shown, so nothing raises."""
    try:
        reason = getattr(result, "reason", None)
        reasons = [_text(reason)] if reason else []
    except Exception as error:
        return Scored(None, parts_problem=f"the reward's `reason` cannot be read: {type(error).__name__}")
    parts = []
    problem = None
    try:
        given_metrics = getattr(result, "metrics", None) or ()
        if isinstance(given_metrics, Mapping):
            given_metrics = (RewardMetric(name, score) for name, score in given_metrics.items())
        metrics = list(islice(given_metrics, MOST_PARTS + 1))
        for metric in metrics[:MOST_PARTS]:
            name = _text(metric.name)
            given = _number_of(metric)
            value = _finite(given)
            parts.append((name, value))
            if value is None and given is not None:
                problem = f"a part of the reward is not a finite number, and is left out of its curve: {name}"
            if getattr(metric, "reason", None):
                reasons.append(f"{name}: {_text(metric.reason)}")
        if len(metrics) > MOST_PARTS:
            problem = f"the reward has more than {MOST_PARTS} parts; only the first {MOST_PARTS} are kept"
    except Exception:
        problem = "the reward's `metrics` must be a list of RewardMetric, or a dict of names and numbers"
    return Scored(None, parts=parts, reason="\n".join(reasons) or None, parts_problem=problem)


def _finite(value: Any) -> float | None:
    """None for whatever is not a finite number."""
    if getattr(value, "ndim", None) == 0:  # numpy's and torch's scalars
        value = value.item()
    try:
        return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
    except OverflowError:  # An integer beyond any float.
        return None


def _number_of(metric: Any) -> Any:
    """Its score. Without one, its value if that is a number, or else whether it is a success."""
    if metric.score is not None:
        return metric.score
    value = _finite(getattr(metric, "value", None))
    return getattr(metric, "success", None) if value is None else value


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()  # Half of a surrogate pair could not be sent.


def _trainable(reward: Any) -> float | None:
    value = _finite(reward)
    return value if value is not None and abs(value) <= LARGEST_REWARD else None


def _holds_constant(code: CodeType | None, text: str) -> bool:
    constants = code.co_consts if code else ()
    return any(_holds_constant(one, text) if isinstance(one, CodeType) else one == text for one in constants)


def _one_each(results: Any, count: int, source: str) -> list[Any]:
    results = list(results) if hasattr(results, "__iter__") else results
    if not isinstance(results, list) or len(results) != count:
        raise InputError(f"{source} must return a list of {count} rewards, one for each answer, not {results!r:.200}")
    return results


def _reward_functions(environment: Any) -> list[_RewardFunction]:
    functions = getattr(environment, "reward_funcs", None) or []
    functions = [functions] if callable(functions) else list(functions)
    weights = list(getattr(environment, "reward_weights", None) or [1.0] * len(functions))
    if not all(map(callable, functions)) or len(weights) != len(functions):
        raise InputError("reward_funcs must be a list of functions, and reward_weights must have one number for each")
    names = distinct_names(map(_name_of, functions))
    return list(map(_RewardFunction, functions, map(float, weights), names))


def _name_of(function: Callable[..., Any]) -> str:
    if hasattr(function, "__name__"):
        return str(function.__name__).strip("<>")  # As around `lambda`.
    return _name_of(function.func) if isinstance(function, partial) else type(function).__name__
