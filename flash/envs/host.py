"""The process in which an `environment.py` runs. It answers the calls of `flash.envs.python_task`."""

import asyncio
import dataclasses
import importlib.util
import inspect
import json
import math
import numbers
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from flash.core.errors import InputError, did_you_mean
from flash.core.spec import EnvironmentSpec
from flash.envs.api import EnvironmentSingleTurn, TaskExample, as_text, is_conversation
from flash.envs.columns import find_columns
from flash.envs.package import CONTRACT_FILE, DEFAULT_DATASETS
from flash.envs.readers import Record, as_record, read_records
from flash.envs.task import Example, clean_answer, clean_messages, with_system

PROMPT_COLUMNS = ("system", "tools", "image", "images")


class Host:
    def __init__(self) -> None:
        self._rows: list[tuple[str, Any]] = []
        self._runner = asyncio.Runner()

    def load(self, entry: str, spec: dict[str, Any], train_file: str | None, eval_file: str | None) -> int:
        """Build the environment and read its rows. Returns how many of them are training rows."""
        self._spec, path = EnvironmentSpec(**spec), Path(entry)
        contract = path.with_name(CONTRACT_FILE)
        self._system = self._spec.system or (contract.read_text().strip() if contract.exists() else "")
        default = next((str(path.parent / name) for name in DEFAULT_DATASETS if (path.parent / name).exists()), None)
        self._environment = _build(path, self._spec.params, train_file or default)

        own = next((rows for name in ("dataset", "examples") if (rows := self._attribute(name)) is not None), None)
        if own is not None and not train_file:
            self._rows = self._from_objects(list(getattr(own, "examples", own)), path.name)
        elif file := train_file or default:
            self._rows = self._from_records(read_records(Path(file)))
        else:
            raise InputError(
                f"{path.name} has no rows: give the environment a `dataset` attribute, "
                "put them in dataset/train.jsonl beside it, or set environment.dataset"
            )
        count = len(self._rows)
        if eval_file:
            self._rows += self._from_records(read_records(Path(eval_file)))
        return count

    def examples(self) -> list[dict[str, Any]]:
        examples = []
        for number, (where, row) in enumerate(self._rows):
            try:
                prompt = clean_messages(self._call("build_prompt_messages", row, self._system), where)
                answer = clean_answer(self._call("sft_completion", row), where)
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"{where}: the environment failed on this row\n{_describe(error)}") from None
            text = as_text(row.input)
            flaw = None if text and prompt else "empty input"
            example = Example(number, where, text, with_system(prompt, self._system), answer, flaw=flaw)
            examples.append(dataclasses.asdict(example))
        return examples

    def score(self, number: int, response: str) -> float:
        row = self._rows[number][1]
        if self._attribute("normalize_response_text"):
            response = self._call("normalize_response_text", row, response)
        result = self._call("score_response", row, response)
        if error := getattr(result, "error", None):
            raise InputError(f"score_response reported an error: {error}")
        score = getattr(result, "score", result)
        score = score.item() if hasattr(score, "item") else score  # numpy's and torch's scalars
        if not isinstance(score, numbers.Real) or not math.isfinite(score):
            raise InputError(f"score_response returned {score!r}, not a finite number")
        return float(score)

    def _attribute(self, name: str) -> Any:
        return getattr(self._environment, name, None)

    def _call(self, name: str, *arguments: Any) -> Any:
        result = (self._attribute(name) or getattr(EnvironmentSingleTurn(), name))(*arguments)
        return self._runner.run(result) if inspect.iscoroutine(result) else result

    def _from_objects(self, rows: list[Any], name: str) -> list[tuple[str, Any]]:
        if not rows:
            raise InputError(f"{name}: the environment's dataset is empty")
        placed = [(f"{name} row {number}", row) for number, row in enumerate(rows, 1)]
        if all(hasattr(row, "input") for row in rows):
            return placed
        return self._from_records([as_record(where, row) for where, row in placed])

    def _from_records(self, records: list[Record]) -> list[tuple[str, Any]]:
        columns = find_columns(records, self._spec)
        rows, builds_prompts = [], _defines(self._environment, "build_prompt_messages")
        for where, fields in records:
            more_than_text = is_conversation(fields.get(columns.input)) or any(map(fields.get, PROMPT_COLUMNS))
            if more_than_text and not builds_prompts:
                raise InputError(
                    f"{where}: the row's prompt is more than a text (messages, system, tools or images); "
                    "define build_prompt_messages, which finds the whole row in example.record"
                )
            metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
            text, output = as_text(fields.get(columns.input)), fields.get(columns.output or "")
            rows.append((where, TaskExample(fields, text, None, metadata, output)))
        return rows


def _build(path: Path, params: dict[str, Any], dataset_path: str | None) -> Any:
    sys.path.insert(0, str(path.parent))
    module_spec = importlib.util.spec_from_file_location(path.stem, path)
    assert module_spec and module_spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    factory = getattr(module, "load_environment", None)
    if not callable(factory):
        raise InputError(f"{path.name} must define load_environment(), which returns the environment")

    declared = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    for name in params:
        if name not in declared and not takes_any:
            raise InputError(
                f"environment.params.{name}: load_environment() in {path.name} has no such parameter"
                + did_you_mean(name, declared)
            )
    offered = {"dataset_path": dataset_path} if dataset_path and "dataset_path" in declared else {}
    environment = factory(**(offered | params))
    if _defines(environment, "step_episode") or _defines(environment, "start_episode"):
        raise InputError(f"{path.name}: this version of Flash runs single-turn environments only")
    if not _defines(environment, "score_response"):
        kind = type(environment).__name__
        raise InputError(f"{path.name}: load_environment() returned {kind}, which has no score_response")
    return environment


def _defines(environment: Any, method: str) -> bool:
    """Whether the user wrote this method, rather than inheriting it from an SDK."""
    found = getattr(environment, method, None)
    return found is not None and not str(getattr(found, "__module__", "")).startswith(("flash.", "freesolo."))


def _describe(error: Exception) -> str:
    """The user's part of the traceback, with paths as they are in the user's folder."""
    if isinstance(error, InputError):
        return str(error)
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if frame.filename != __file__ and frame.filename[0] != "<"]
    return "".join(summary.format()).replace(f"{Path.cwd()}/", "").rstrip()


def serve(connection: Connection) -> None:
    host = Host()
    while True:
        try:
            name, arguments = json.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        try:
            reply = {"result": getattr(host, name)(*arguments)}
        except Exception as error:
            reply = {"error": _describe(error)}
        connection.send_bytes(json.dumps(reply).encode())


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
