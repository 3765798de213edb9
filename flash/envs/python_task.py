"""An `environment.py`, run in an environment server with time limits, and with no secrets but those it is given."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, cast

from flash.core.audit_record import short_digest
from flash.core.errors import InputError
from flash.core.messages import Tool
from flash.core.reward_parts import LONGEST_REASON, distinct_names
from flash.data.formats.columns import ColumnFinder
from flash.data.formats.images import restore_images
from flash.data.location import LocatedError, SourceLocation
from flash.data.readers import detect_encodings, read_records
from flash.data.task import OTHER_ROWS, ROWS_AT_ONCE, EpisodeSession, Example, Score, Task, TriedAnswer
from flash.envs.client.process import DiedError, HungError, ServerProcess
from flash.envs.client.requirements import install
from flash.envs.client.supervisor import RemoteSession, ServerSupervisor
from flash.envs.conventions import find_files
from flash.spec.schema import EnvironmentSpec

# Loading may import large libraries and read every row, so it gets longer than other calls.
LOAD_SECONDS = 600
ROWS_COMPARED = 500
# A check loads an environment that makes its own rows a second time, unless that takes much memory or time.
ROWS_LOADED_TWICE = 50_000
SECONDS_LOADED_TWICE = 20


class _OtherRowsError(InputError):
    """A second load gave other rows than the first."""


class PythonTask(Task):
    """Examples, episodes and rewards from a user's code, which runs in an environment server."""

    def __init__(
        self,
        spec: EnvironmentSpec,
        entry: Path,
        train: Sequence[Path] = (),
        eval: Sequence[Path] = (),
        secrets: Mapping[str, str] = {},
        needs_answers: bool = True,
    ) -> None:
        super().__init__(entry.name)
        self._spec = spec
        self._entry = entry
        self._secrets = secrets
        self._keys = count()
        code = [file.read_bytes() for file in sorted(entry.parent.rglob("*.py"))]
        self.scorer = short_digest(repr([code, sorted(spec.params.items(), key=str)]).encode())
        self._packages = install(spec.pip, entry.parent)
        found = find_files(entry.parent, spec.params)
        self._hints = ColumnFinder(spec.input, spec.output).likely_names
        chosen = list(train) or ([found.chosen] if found.chosen else [])
        offered = {"dataset_path": next(iter(chosen), found.default), "contract_path": found.contract}
        self._settings: dict[str, Any] = {
            "entry": str(entry),
            "params": spec.params,
            "columns": [spec.input, spec.output],
            "encodings": {} if spec.encoding else detect_encodings(entry.parent),
            "default_encoding": spec.encoding or "utf-8",
            "prompt_text": spec.system or found.prompt_text,
            "offered": {name: str(file) for name, file in offered.items() if file},
            "rows_chosen": bool(chosen),
            "held_out_chosen": bool(eval),
            "needs_answers": needs_answers,
        }
        beside = found.held_out if not (eval or train) else None
        held_out = list(eval) or ([beside] if beside else [])
        if beside and found.default:
            firsts = islice(read_records(found.default, columns=self._hints, encoding=spec.encoding), ROWS_COMPARED)
            self._settings["file_rows"] = [record.fields for record in firsts]
        self._files = {"train": chosen or ([found.default] if found.default else []), "held_out": held_out}
        self._spools = tempfile.TemporaryDirectory(prefix="flash-rows-", dir=entry.parent.parent)
        self._info: dict[str, Any] = {}
        started = time.monotonic()
        first = self._launch()
        self._load_seconds = time.monotonic() - started
        self.has_reward = self._info["has_reward"]
        self.multi_turn = self._info["multi_turn"]
        self.scores_groups = self._info["scores_groups"]
        self.concurrency = self._info["concurrency"]
        if beside and "held_out" not in self._info["wants_files"]:
            why = "the environment prepares its own rows (see `eval_dataset`)"
            self._note(SourceLocation(beside.name), f"not used: {why}")
        self.unread_parameters = self._info["unread_parameters"]
        self.image_observations = self._info["image_observations"]
        # That many turns and that many scorings, unless the environment must have one call at a time.
        self._supervisor = ServerSupervisor(self._launch, 2 * self.concurrency if self.concurrency > 1 else 1, first)

    def read(self) -> Iterator[Example]:
        tools: Sequence[Tool] = ()
        for first in range(0, self._info["rows"], ROWS_AT_ONCE):
            page: list[Example] = []
            try:
                with self._supervisor.alone() as process:
                    for where, fields in process.stream(self._spec.timeout_seconds, "examples", first, ROWS_AT_ONCE):
                        example = Example(first + len(page), SourceLocation._make(where), **fields)
                        restore_images(example.prompt + example.answer)
                        if example.tools != tools:
                            tools = example.tools
                        example.tools = tools  # One copy will do.
                        example.fault = example.fault and process.masked(example.fault)
                        page.append(example)
            except (HungError, DiedError) as error:
                number = first + process.streamed
                with self._supervisor.alone() as process:
                    where = SourceLocation._make(process.call(LOAD_SECONDS, "locate", number))
                raise LocatedError(where, f"its prompt cannot be built: {error}") from None
            yield from page

    def session(self, example: Example) -> EpisodeSession:
        return RemoteSession(next(self._keys), example.number, self._supervisor, self._spec.timeout_seconds)

    def score(self, sessions: Sequence[EpisodeSession]) -> list[Score]:
        episodes = cast(Sequence[RemoteSession], sessions)

        def score_in(process: ServerProcess) -> list[Score]:
            for episode in episodes:
                episode.move_to(process)
            scores = process.call(self._spec.timeout_seconds, "score", [episode.key for episode in episodes])
            return [_score(process, score) for score in scores]

        return episodes[0].run(score_in, episodes)

    def try_answers(self, rows: Sequence[tuple[Example, list[str]]], seconds: float) -> Iterator[TriedAnswer]:
        """It ends with the first trial that hangs or crashes."""
        # None stands for the reference.
        asked = [(example.number, [None, *texts] if example.answer else texts) for example, texts in rows]
        order = [(example.number, at) for example, texts in rows for at in _answer_indices(example, texts)]
        trials: list[TriedAnswer] = []
        with self._supervisor.alone() as process:
            try:
                for score, took in process.stream(self._spec.timeout_seconds, "try_answers", asked, seconds):
                    number, answer = order[len(trials)]
                    trials.append(TriedAnswer(number, answer, _score(process, score), took))
            except (HungError, DiedError) as error:
                process.kill()
                number, answer = order[min(process.streamed, len(order) - 1)]
                trials.append(TriedAnswer(number, answer, Score(None, str(error)), 0, hung=True))
        return iter(trials)

    def loads_alike(self) -> bool:
        is_costly = self._info["rows"] > ROWS_LOADED_TWICE or self._load_seconds > SECONDS_LOADED_TWICE
        if is_costly or self._info["fingerprint"] is None:
            return True  # Unknown, but a replacement process is compared in any case.
        try:
            self._launch().kill()
        except _OtherRowsError:
            return False
        return True

    def close(self) -> None:
        self._supervisor.close()
        self._spools.cleanup()

    def _launch(self) -> ServerProcess:
        process = ServerProcess(self._entry.name, self._entry.parent, self._packages, self._secrets)
        try:
            info = process.call(LOAD_SECONDS, "load", self._settings)
            files = {part: list(map(str, self._files[part])) for part in info["wants_files"] if self._files[part]}
            spools = {part: (self._spool(part), files[part]) for part in files}
            info["rows"], info["fingerprint"] = process.call(LOAD_SECONDS, "take_rows", spools)
            if any(self._info.get(key, info[key]) != info[key] for key in ("rows", "fingerprint")):
                raise _OtherRowsError(f"{self._entry.name} {OTHER_ROWS}")
        except BaseException:
            process.kill()
            raise
        self._info = info
        return process

    def _spool(self, part: str) -> str:
        """Files are read here and handed over as plain JSON, since the environment may have replaced our libraries."""
        spool = Path(self._spools.name) / part
        if not spool.exists():
            with spool.open("w") as out:
                for number, file in enumerate(self._files[part]):
                    inside = file.is_relative_to(self._entry.parent)
                    name = file.relative_to(self._entry.parent).as_posix() if inside else file.name
                    records = read_records(file, name, self._note, self._hints, self._spec.encoding)
                    out.writelines(json.dumps([*record, number]) + "\n" for record in records)
        return str(spool)


def _answer_indices(example: Example, made_up: list[str]) -> Sequence[int | None]:
    return [None, *range(len(made_up))] if example.answer else range(len(made_up))


def _score(process: ServerProcess, sent: list[Any]) -> Score:
    """From the server's `Scored`. Texts are masked before they are cut, or half of a secret would be left."""

    def shown(text: str) -> str:
        masked = process.masked(text)
        return masked if len(masked) <= LONGEST_REASON else f"{masked[:LONGEST_REASON]} [cut]"

    value, error, turns, parts, reason, problem, is_declined = sent
    names = distinct_names(process.masked(name) for name, _ in parts)
    return Score(
        value,
        error and process.masked(error),
        turns,
        reason=reason and shown(reason),
        parts={name: part for name, (_, part) in zip(names, parts, strict=True)},
        parts_problem=problem and shown(problem),
        is_declined=is_declined,
    )
