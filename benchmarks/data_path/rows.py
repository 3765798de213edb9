"""Chat rows that read like real ones and do not repeat, drawn from the word pairs of three public data sets."""

import csv
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

SYSTEM_PROMPTS = ("You are a support agent of a bank.", "Solve the problem step by step.", "Answer briefly.")
SYSTEM_SHARE = 0.25
# How many exchanges a chat row has, and how often.
EXCHANGES = (1, 2, 3)
EXCHANGE_WEIGHTS = (80, 15, 5)
QUESTION_WORDS = 14
ANSWER_WORDS = 23


class Writer:
    """A Markov chain over words."""

    def __init__(self, public_data: Path) -> None:
        self._chance = random.Random(0)
        self._words = [word for text in _texts(public_data) for word in text.split()]
        self._next: dict[str, list[str]] = defaultdict(list)
        for word, following in pairwise([*self._words, self._words[0]]):
            self._next[word].append(following)

    def text(self, words: int) -> str:
        """Of exactly that many words."""
        chain = [self._chance.choice(self._words)]
        while len(chain) < words:
            chain.append(self._chance.choice(self._next[chain[-1]]))
        return " ".join(chain)

    def chat(self) -> list[dict[str, str]]:
        """About 410 bytes as JSON, with log-normal lengths."""
        messages = []
        if self._chance.random() < SYSTEM_SHARE:
            messages.append({"role": "system", "content": self._chance.choice(SYSTEM_PROMPTS)})
        for _ in range(self._chance.choices(EXCHANGES, EXCHANGE_WEIGHTS)[0]):
            for role, words in (("user", QUESTION_WORDS), ("assistant", ANSWER_WORDS)):
                length = 1 + int(words * self._chance.lognormvariate(0, 0.5))
                messages.append({"role": role, "content": self.text(length)})
        return messages

    def log(self, turns: int, words: int) -> list[dict[str, str]]:
        """Of that many assistant turns, and that many words in each message."""
        return [{"role": role, "content": self.text(words)} for _ in range(turns) for role in ("user", "assistant")]


def write_rows(file: Path, conversations: Iterator[list[dict[str, str]]]) -> None:
    """As JSON lines."""
    with file.open("w", encoding="utf-8") as lines:
        for messages in conversations:
            lines.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def _texts(public_data: Path) -> Iterator[str]:
    with (public_data / "banking77" / "train.csv").open(newline="", encoding="utf-8") as table:
        yield from (row["text"] for row in csv.DictReader(table))
    for line in (public_data / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines():
        yield from json.loads(line).values()
    for row in json.loads((public_data / "glaive" / "glaive_toolcall_en_demo.json").read_bytes()):
        yield from (turn["value"] for turn in row["conversations"] if turn["from"] in ("human", "gpt"))
