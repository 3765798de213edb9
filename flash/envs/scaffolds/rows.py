"""The rows that each scaffold starts with. Every output is a whole reference episode, so SFT can learn from it."""

import random
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from flash.core.messages import Message, tool_call

ROWS = 200


def single_turn(reasoning: bool) -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    for three in chance.sample(list(combinations(range(10, 100), 3)), ROWS):
        numbers = chance.sample(three, 3)
        answer = str(max(numbers))
        turn = _turn(answer, f"In order: {', '.join(map(str, sorted(numbers)))}.")
        question = f"Which is the largest: {numbers[0]}, {numbers[1]} or {numbers[2]}?"
        yield {"input": question, "largest": answer, "output": [turn] if reasoning else answer}


def multi_turn(reasoning: bool) -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    for low in chance.sample(range(1, 400), ROWS):
        high = low + 6
        secret = low + chance.randrange(7)
        row: dict[str, Any] = {"input": f"I think of a number from {low} to {high}.", "secret": secret, "output": []}
        while True:
            guess = (low + high) // 2
            row["output"].append(_turn(str(guess), reasoning and f"It lies between {low} and {high}."))
            if guess == secret:
                break
            row["output"].append({"role": "user", "content": "Higher." if guess < secret else "Lower."})
            low, high = (guess + 1, high) if guess < secret else (low, guess - 1)
        yield row


def tools(reasoning: bool) -> Iterator[dict[str, Any]]:
    for pair in random.Random(0).sample(range(80 * 80), ROWS):
        a, b = (20 + part for part in divmod(pair, 80))
        turns = [
            _turn("", reasoning and "The tool does this.") | {"tool_calls": [tool_call("multiply", {"a": a, "b": b})]},
            {"role": "tool", "content": str(a * b)},
            _turn(f"It is {a * b}.", reasoning and "That is the product."),
        ]
        yield {"input": f"What is {a} times {b}?", "product": a * b, "output": turns}


def _turn(content: str, reasoning: str | bool) -> Message:
    return {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
