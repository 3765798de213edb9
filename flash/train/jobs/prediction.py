"""One attempt at a prediction: from the first row that is not yet stored, with the sampler kept full."""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

from flash.common.secrets import mask, without_placeholders
from flash.common.workspace import Workspace
from flash.core.errors import ScoringError
from flash.core.events import Predicted
from flash.core.ids import file_digest
from flash.core.machines import Device
from flash.core.messages import answer_of
from flash.core.prediction import PredictedPart
from flash.core.states import Reason
from flash.core.wording import counted
from flash.data.location import Record, SourceLocation, first_few
from flash.engine.sampling.transformers_sampler import TransformersSampler
from flash.envs.loading import open_task
from flash.plan.work import MOST_SEQUENCES, MOST_TRANSFORMERS_SEQUENCES
from flash.spec.jobs import PredictionSpec
from flash.train.jobs.inputs import JobInputs
from flash.train.jobs.loading import load_backend
from flash.train.jobs.prompts import answer_tokens, packed_file, read_prompts, records_of
from flash.train.reporter import Reporter
from flash.train.rollouts.actor import RolloutConfig, SamplerActor
from flash.train.rollouts.answer_limits import CPU_SHARE
from flash.train.rollouts.episode import Episode
from flash.train.rollouts.episode_loop import EpisodeLoop

# A part is stored after this share of the time so far, within these bounds. A kill costs no more than that.
PART_SHARE = 0.1
SHORTEST_PART_SECONDS = 2.0
LONGEST_PART_SECONDS = 300.0
PROGRESS_SECONDS = 1
# So many episodes in a row fail only if the environment is down, and its rows are better tried again later.
MOST_FAILURES = 32
_CUT_OFF = "cut off"


class _Answer(NamedTuple):
    text: str | None
    mishap: str | None = None


def run_prediction(workspace: Workspace, device: Device, reporter: Reporter) -> Reason:
    """Answers the rows greedily, and hands them to the worker in order, a part at a time."""
    inputs = JobInputs(workspace, PredictionSpec)
    spec = inputs.spec
    (model,) = spec.models
    start = inputs.assignment.rows_done
    reporter.progress("reading the data")
    with closing(open_task(spec, workspace, needs_answers=False)) as task:
        task.has_reward = False  # Its episodes are played, and not scored.
        renderer = inputs.renderer(spec.with_model(model))
        file = packed_file(spec, workspace)
        prompts = read_prompts(spec, task, renderer, file, start)
        reporter.info(f"Data: {counted(prompts.count, 'row')}" + (f", of which {start:,} are done" if start else ""))
        records = islice(records_of(spec.environment, file), start, None)
        writer = _PartWriter(inputs, records, prompts.count, workspace.read_secrets().values(), reporter)
        writer.answers |= {index: _Answer(None, reason) for index, reason in prompts.unanswerable.items()}
        if prompts.rows:
            tokens = answer_tokens(spec, CPU_SHARE if device == "cpu" else 1)
            backend, profile = load_backend(inputs, model, renderer, partial(prompts.profile, tokens), device, reporter)
            assert backend.sampler
            actor = SamplerActor(backend.sampler, renderer, task, reporter, RolloutConfig(tokens, 0.0), profile.longest)
            actor.seeds = [0]
            # vLLM has a second batch waiting. transformers sorts what waits by length, which would delay early rows.
            is_static = isinstance(backend.sampler, TransformersSampler)
            most_open = MOST_TRANSFORMERS_SEQUENCES if is_static else 2 * MOST_SEQUENCES
            writer.begin()
            with closing(EpisodeLoop(actor, task, reporter, None, most_open=most_open)) as loop:
                for episode in _unless_down(loop.stream(prompts.rows)):
                    writer.add(prompts.index_of[episode.row.example.number], _answer_of(episode))
        writer.write()
    return Reason.COMPLETED


def _answer_of(episode: Episode) -> _Answer:
    if error := episode.score.error:
        return _Answer(None, f"the environment failed: {error.strip().splitlines()[-1]}")
    return _Answer(
        answer_of(episode.turns[-1].reply.message), _CUT_OFF if episode.cut_off or episode.out_of_room else None
    )


def _unless_down(episodes: Iterator[Episode]) -> Iterator[Episode]:
    """Holds failed ones back until another has worked, so that an outage is not stored as rows without answers."""
    failed: list[Episode] = []
    for episode in episodes:
        if not episode.score.error:
            yield from (*failed, episode)
            failed.clear()
            continue
        failed.append(episode)
        if len(failed) == MOST_FAILURES:
            raise ScoringError(
                f"the environment failed on {len(failed)} rows in a row. The latest:\n{episode.score.error}"
            )
    yield from failed


class _PartWriter:
    """Takes answers in any order, and writes the rows in the file's."""

    def __init__(
        self,
        inputs: JobInputs[PredictionSpec],
        records: Iterator[Record],
        count: int,
        secrets: Collection[str],
        reporter: Reporter,
    ) -> None:
        self._workspace = inputs.workspace
        self._column = inputs.spec.column
        self._records = records
        self._count = count
        self._secrets = without_placeholders(secrets)
        self._reporter = reporter
        self._written = inputs.assignment.rows_done
        self._began_at = self._written_at = self._shown_at = 0.0
        self.answers: dict[int, _Answer] = {}
        """Those that are not yet written, by their rows' indices."""

    def begin(self) -> None:
        self._began_at = self._written_at = time.monotonic()
        self._show_progress()

    def add(self, index: int, answer: _Answer) -> None:
        self.answers[index] = answer
        now = time.monotonic()
        wait = min(max(PART_SHARE * (now - self._began_at), SHORTEST_PART_SECONDS), LONGEST_PART_SECONDS)
        if now - self._written_at >= wait:
            self.write()
        if now - self._shown_at >= PROGRESS_SECONDS:
            self._show_progress()

    def write(self) -> None:
        """The rows up to the first that is still open."""
        first = self._written
        if first not in self.answers:
            return
        folder = self._workspace.part(first)
        folder.mkdir()
        file = folder / "rows"
        mishaps: dict[str, list[SourceLocation]] = defaultdict(list)
        with file.open("w", encoding="utf-8", newline="\n") as out:
            while self._written in self.answers:
                text, mishap = self.answers.pop(self._written)
                where, fields, _ = next(self._records)
                out.write(json.dumps(fields | {self._column: text and mask(text, self._secrets)}, ensure_ascii=False))
                out.write("\n")
                if mishap:
                    mishaps[mishap].append(where)
                self._written += 1
        cut_off = mishaps.pop(_CUT_OFF, [])
        if cut_off:
            self._reporter.warn(f"{counted(len(cut_off), 'answer')} cut off (see --max-tokens): {first_few(cut_off)}")
        for mishap, places in mishaps.items():
            self._reporter.warn(f"{counted(len(places), 'row')} with no prediction, {mishap}: {first_few(places)}")
        part = PredictedPart(
            first=first,
            rows=self._written - first,
            digest=file_digest(file),
            unanswered=sum(map(len, mishaps.values())),
            cut_off=len(cut_off),
        )
        file.rename(folder / part.name)
        self._reporter.send(Predicted(part=part, rows=self._count))
        self._written_at = time.monotonic()

    def _show_progress(self) -> None:
        self._reporter.progress("predicting", self._written + len(self.answers), self._count)
        self._shown_at = time.monotonic()
