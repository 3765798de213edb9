"""Records every turn of the training episodes. Each checkpoint takes those since the one before it."""

import gzip
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flash.train.episode import Episode


class Journal:
    def __init__(self, file: Path) -> None:
        self._file = file

    def record(self, step: int, episodes: Sequence[Episode]) -> None:
        if episodes:
            with gzip.open(self._file, "at", compresslevel=1, encoding="utf-8") as out:
                out.write("".join(json.dumps({"step": step, **_entry(episode)}) + "\n" for episode in episodes))

    def move_to(self, folder: Path) -> None:
        if self._file.exists():
            self._file.rename(folder / self._file.name)


def _entry(episode: Episode) -> dict[str, Any]:
    return {
        "row": str(episode.row.example.where),
        "input": episode.row.example.input,
        "messages": episode.messages[episode.prompt_length :],
        "turns": [{"tokens": turn.completion.tokens, "cut_off": turn.completion.cut_off} for turn in episode.turns],
        "out_of_room": episode.out_of_room,
        "reward": episode.score.value,
        "turn_rewards": episode.score.turns,
        "error": episode.score.error,
    }
