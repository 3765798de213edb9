"""Reads what servers answer to a completion with `echo` and `logprobs`."""

import re
from typing import Any, NamedTuple

# JSON has no infinity, so servers write this for a token that they rule out. As a weight, it would swamp a step.
RULED_OUT = -9999
LEAST_LOGPROB = -100.0
_BEYOND = re.compile(r"(context|model)[ _-](len|size|window)|too long|too many tokens|out of vocab", re.IGNORECASE)


class Echo(NamedTuple):
    """The prompt as the server read it."""

    logprobs: list[Any]
    texts: list[Any] | None
    ids: list[Any] | None


def is_beyond_it(status: int, text: str) -> bool:
    """Whether a refusal is of this prompt alone: for its length, or for an id that only pads the vocabulary."""
    return status == 413 or (status in (400, 422) and bool(_BEYOND.search(text)))


def usage_of(answer: dict[str, Any]) -> tuple[int, int] | None:
    """The tokens that were read and written."""
    match answer:
        case {"usage": {"prompt_tokens": int(read), **rest}} if 0 < read < 10**7:
            written = rest.get("completion_tokens")
            return read, written if isinstance(written, int) and 0 <= written < 10**7 else 1
    return None


def echo_of(answer: dict[str, Any]) -> Echo | None:
    """None for an answer without the prompt's log-probs."""
    match answer:
        case {"prompt": [{"logprobs": {"token_logprobs": list(logprobs), **rest}}, *_]}:  # Together's form.
            count = len(logprobs)
        case {"choices": [{"logprobs": {"token_logprobs": list(logprobs), **rest}}, *_]}:
            # The written token follows, unless it was an end token and the server leaves those out.
            usage = usage_of(answer)
            count = usage[0] if usage else len(logprobs) - 1
        case _:
            return None
    if not 1 < count <= len(logprobs) <= count + 1:
        return None
    lists = {key: value[:count] for key, value in rest.items() if isinstance(value, list) and value}
    return Echo(logprobs[:count], lists.get("tokens"), lists.get("token_ids"))


def numbers(logprobs: list[Any]) -> list[float] | None:
    """None unless all of them are log-probs."""
    if not all(type(one) in (int, float) and one < 1e-3 for one in logprobs):
        return None
    return [float(one) if one > RULED_OUT else LEAST_LOGPROB for one in logprobs]
