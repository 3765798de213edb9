"""The process that talks to W&B. It reads a WandbLogger's lines of JSON, and answers with events.

Whatever ends it with an error, the last line of its standard error tells why.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from flash.common.secrets import WANDB_KEY
from flash.core.errors import first_line
from flash.core.events import EVENT, Event, Judged, Log, Saved, Stepped, Tracked, Warned
from flash.core.messages import answer_of
from flash.core.reward_parts import Parts
from flash.core.verdict import Case, Verdict
from flash.results.rollouts import in_groups, read_step
from flash.spec.schema import WandbSpec

INIT_SECONDS = 20
RETRY_SECONDS = 10
MAX_ROWS = 64
MAX_CASES = 1000
MAX_CELL_CHARACTERS = 20_000
# A refused key, entity or project comes as the same class of error as an outage. Only the status in its text differs.
_REFUSAL = re.compile(r"\berror 40[0134]\b")
_VERDICT = {"metric", "before", "after", "gain", "low", "high", "cases", "result", "label"}
# The spec's text that W&B gets. Any other may hold a prompt, a key or a private address.
_NAMES = {"model", "revision", "algorithm", "reward", "teacher_model", "teacher_revision", "init_from_adapter"}
_NAMES |= {"lr_schedule", "credit_assignment", "loop_weighting", "lora_targets", "precision", "provider", "type"}
_NAMES |= {"quantization"}
# The warnings that are all in Flash's own words. Any other may quote a row, as a scorer's error does.
_PLAIN_WARNINGS = {"no_signal", "cut_off", "entropy_collapse", "sampler_drift", "held_out_falling", "not_finite"}
_PLAIN_WARNINGS |= {"masked_prompt"}


def main(lines: Iterable[bytes], emit: Callable[[Event], None]) -> None:
    """The first line has the run and its spec, and each other an event or the exit code."""
    messages = map(json.loads, lines)
    head = next(messages)
    run = _start(head["run"], head["spec"], emit)
    # W&B's own step can only rise, and an attempt goes back to its checkpoint.
    run.define_metric("step", hidden=True)
    run.define_metric("*", step_metric="step")
    sends_samples = head["spec"].get("wandb", {}).get("samples")
    exit_code = 1  # Unless the worker lives to say otherwise.
    has_warned = False
    for message in messages:
        if "event" in message:
            file = Path(message["file"]) if "file" in message else None
            event = EVENT.validate_json(message["event"])
            try:
                if sends_samples:
                    _record(run, event, file)
                else:
                    _record(run, _without_quotes(event), None)
            except Exception as error:  # Unlike a step, a table asks W&B first, and so fails in an outage.
                if not file:
                    raise
                if not has_warned:
                    why = first_line(error).rstrip(".")
                    emit(Log(level="warning", text=f"W&B has not taken a table of samples ({why}). Its curves go on"))
                has_warned = True
            if file:
                file.unlink()
        exit_code = message.get("exit_code", exit_code)
    run.finish(exit_code)


def _start(run_id: str, spec: dict[str, Any], emit: Callable[[Event], None]) -> Any:
    wanted = WandbSpec(**spec.get("wandb", {}))
    if not wanted.offline_dir and not os.environ.get(WANDB_KEY):
        sys.exit(f"the run was submitted without {WANDB_KEY}")
    if wanted.offline_dir:  # Tables wait in the second until they are synced.
        Path(wanted.offline_dir).mkdir(parents=True, exist_ok=True)
        os.environ.update(WANDB_DIR=wanted.offline_dir, WANDB_DATA_DIR=wanted.offline_dir)
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline" if wanted.offline_dir else "online")
    if wanted.base_url:
        os.environ["WANDB_BASE_URL"] = wanted.base_url
    try:
        import wandb
    except ImportError:
        sys.exit("the wandb package is not on the machine that trains; install Flash with its [wandb] extra")
    # This process's own command line, packages and output say nothing of the run.
    quiet = {"console": "off", "silent": True, "disable_git": True, "x_disable_meta": True, "save_code": False}
    settings = wandb.Settings(init_timeout=INIT_SECONDS, x_save_requirements=False, host="flash", **quiet)
    options: dict[str, Any] = {"id": run_id, "name": wanted.run_name or run_id, "entity": wanted.entity}
    options |= {"project": wanted.project or "flash", "resume": None if wanted.offline_dir else "allow"}
    has_warned = False
    while True:
        try:
            run = wandb.init(**options, config=_config(spec), settings=settings)
            break
        except wandb.errors.Error as error:
            why = first_line(error).rstrip(".")
            if isinstance(error, wandb.errors.AuthenticationError | wandb.errors.UsageError) or _REFUSAL.search(why):
                sys.exit(why)
            if not has_warned:
                text = f"W&B has not started the run ({why}). Its steps are kept until it does"
                emit(Log(level="warning", text=text))
            has_warned = True
            wandb.teardown()
            time.sleep(RETRY_SECONDS)
    emit(Log(text=f"W&B: offline, in {Path(run.dir).parent}") if wanted.offline_dir else Tracked(url=run.url))
    return run


def _config(table: dict[str, Any]) -> dict[str, Any]:
    """A spec's numbers, switches and `_NAMES`."""
    config = {key: value for key, value in table.items() if isinstance(value, int | float) or key in _NAMES}
    return config | {key: _config(table[key]) for key in ("environment", "train", "gpu") if key in table}


def _without_quotes(event: Event) -> Event:
    if isinstance(event, Warned) and event.code not in _PLAIN_WARNINGS:
        return event.model_copy(update={"text": "its text may quote a row; `flash runs status` shows it"})
    return event


def _record(run: Any, event: Event, file: Path | None) -> None:
    import wandb

    match event:
        case Stepped():
            run.log({name: value for name, value in event.metrics.items() if value is not None} | {"step": event.step})
        case Warned():
            run.summary[f"warning/{event.code}"] = event.text.replace("RUN/", f"{run.id}/")
        case Saved():
            if event.best:
                run.summary.update({"best/step": event.step, "best/score": event.best.score})
            rows = list(_samples(file, event.step)) if file else []
            if rows:
                columns = ["step", "row", "input", "answer", "reward", "advantage", "kl", "error"]
                columns += ["prompt", "expected", "parts", "reason"]
                run.log({"samples": wandb.Table(columns=columns, data=rows), "step": event.step})
        case Judged():
            run.summary.update(_summary(event.verdict, "verdict"))
            if file:
                columns = ["input", "expected", "before", "after", "score before", "score after"]
                columns += ["prompt", "parts before", "parts after", "reason before", "reason after"]
                run.log({"verdict/answers": wandb.Table(columns=columns, data=list(_cases(file)))})


def _summary(verdict: Verdict, prefix: str) -> dict[str, Any]:
    facts = verdict.model_dump(include=_VERDICT) | {"caveats": "\n".join(verdict.caveats)}
    summary = {f"{prefix}/{name}": value for name, value in facts.items()}
    for suite in verdict.suites:
        summary |= _summary(suite, f"{prefix}/{suite.metric}")
    if verdict.best:
        summary |= _summary(verdict.best, f"{prefix}/best")
    return summary


def _samples(file: Path, step: int) -> Iterator[list[Any]]:
    """The first episodes of the checkpoint's own step."""
    with file.open("rb") as stored:
        groups = in_groups(islice(read_step(stored, step), MAX_ROWS))
    for group in groups:
        for one in group.episodes:
            advantage = fmean(one.advantages) if one.advantages else None
            texts = [group.row, group.input, _transcript(one.messages)]
            more = [one.error, _transcript(group.prompt_of(one) or []), group.expected, _named(one.parts), one.reason]
            yield [step, *map(_cell, texts), one.reward, advantage, one.kl, *map(_cell, more)]


def _cases(file: Path) -> Iterator[list[Any]]:
    with file.open("rb") as lines:
        for case in map(Case.model_validate_json, islice(lines, MAX_CASES)):
            answers = [_transcript(one.messages) if one.messages else one.answer for one in (case.before, case.after)]
            texts = [case.input, case.expected, *answers]
            more = [_transcript(case.prompt or []), _named(case.before.parts), _named(case.after.parts)]
            reasons = [case.before.reason, case.after.reason]
            yield [*map(_cell, texts), case.before.score, case.after.score, *map(_cell, [*more, *reasons])]


def _named(parts: Parts) -> str:
    return json.dumps(parts, ensure_ascii=False) if parts else ""


def _transcript(messages: list[Any]) -> str:
    if len(messages) == 1:
        return answer_of(messages[0])
    return "\n".join(f"{one['role']}: {answer_of(one)}" for one in messages)


def _cell(text: str | None) -> str:
    return (text or "")[:MAX_CELL_CHARACTERS].encode(errors="replace").decode()


if __name__ == "__main__":
    events = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)  # What the library prints is no event.
    try:
        main(sys.stdin.buffer, lambda event: print(event.model_dump_json(), file=events))
    except Exception as error:
        sys.exit(first_line(error))
