"""The spec's stop sequences."""

from collections.abc import Sequence
from typing import Any


class StopSequences:
    """Tells whether a turn has reached one of them."""

    def __init__(self, tokenizer: Any = None, sequences: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._sequences = sequences
        # A token has a byte at least. One more, since some tokenizers drop the space that opens a text.
        self._window = max((len(text.encode()) for text in sequences), default=0) + 1
        self._may_end: dict[int, bool] = {}

    def reached(self, tokens: list[int]) -> bool:
        """By the last token. It is asked after each, so most are answered without decoding."""
        if not self._sequences:
            return False
        last = tokens[-1]
        if last not in self._may_end:
            own = " " + self._decode([last])
            self._may_end[last] = "\ufffd" in own or any(text[-1] in own for text in self._sequences)
        return self._may_end[last] and any(text in self._decode(tokens[-self._window :]) for text in self._sequences)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


NO_STOPS = StopSequences()
