"""A prediction on the user's side: its spec, which follows the model's training, and the file that it fills."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from flash.client.jobs import located
from flash.client.session import ApiSession
from flash.core.errors import ConflictError, InputError
from flash.core.ids import file_digest
from flash.core.prompting import PROMPTING_FILE, Prompting
from flash.core.wire import Checkpoint, JobKind, Run
from flash.spec.jobs import ModelSpec, PredictionSpec, parse_job
from flash.spec.loading import with_overrides
from flash.spec.validation import stored_spec

_OF_RUN = ("model", "revision", "chat_template", "trust_remote_code", "thinking", "project")
_OTHER_FORMATS = (".csv", ".tsv", ".xls", ".xlsx", ".parquet", ".bson", ".gz")
_OF_GPU = ("provider", "providers", "hosts")
_OF_ENVIRONMENT = ("id", "params", "pip", "secrets", "input", "output", "system", "timeout_seconds")


def trained_tables(session: ApiSession, run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys of a prediction's spec that prompt and limit a checkpoint as its run did."""
    spec = stored_spec(run.spec)
    if spec.environment.text:
        advice = "deploy it and prompt it at /completions, or train it on conversations first"
        raise InputError(f"{checkpoint.id} was trained on raw text, so it has no prompts to answer; {advice}")
    tables = {key: run.spec[key] for key in _OF_RUN if key in run.spec}
    tables |= {
        key: run.spec["train"][key] for key in ("stop_sequences", "structured_outputs") if key in run.spec["train"]
    }
    tables["models"] = [{"model": checkpoint.id}]
    tables["environment"] = {key: value for key, value in run.spec["environment"].items() if key in _OF_ENVIRONMENT}
    tables["gpu"] = {key: value for key, value in run.spec.get("gpu", {}).items() if key in _OF_GPU}
    if spec.user_set("max_completion_tokens"):
        tables["train"] = {"max_completion_tokens": spec.train.max_completion_tokens}
    if PROMPTING_FILE in checkpoint.files and not spec.environment.id:  # An environment's code builds its own prompts.
        with session.downloaded(checkpoint.files[PROMPTING_FILE], PROMPTING_FILE) as file:
            prompting = Prompting.model_validate_json(file.read_bytes())
        tables["environment"]["system"] = prompting.system
        tables["tools"] = prompting.tools
    return tables


def base_tables(model: str) -> dict[str, Any]:
    """The same for a hub id or a folder."""
    named = located(ModelSpec.model_construct(model=model), [Path.cwd()])
    if named.api:
        raise InputError("a prediction takes a hub id, a folder or a checkpoint, and no API")
    return {"model": named.model, "models": [{"model": named.model}], "environment": {}}


def prediction_spec(tables: dict[str, Any], file: Path, column: str, overrides: Sequence[str]) -> PredictionSpec:
    """`tables` are those of the model."""
    if not file.is_file():
        raise InputError(f"{file} is not a file" if file.exists() else f"{file} does not exist")
    tables = with_overrides(tables | {"column": column}, overrides)
    tables["environment"]["dataset"] = str(file.absolute())
    spec = parse_job(JobKind.PREDICTION, tables)
    assert isinstance(spec, PredictionSpec)
    if spec.environment.output and not _has_output(spec, file):
        return spec.model_copy(update={"environment": spec.environment.model_copy(update={"output": None})})
    return spec


def _has_output(spec: PredictionSpec, file: Path) -> bool:
    """Whether the file has the answers' column that training had. Rows to label mostly lack it."""
    from flash.data.formats.columns import ColumnFinder  # They bring the readers of every data format.
    from flash.data.readers import read_records

    finder = ColumnFinder(spec.environment.input, spec.environment.output)
    first = next(read_records(file, columns=finder.likely_names, encoding=spec.environment.encoding))
    with suppress(InputError):  # It is reported when the rows are read.
        return finder.find(finder.with_nested(first.fields)).output is not None
    return False


def prediction_key(spec: PredictionSpec) -> str:
    """The idempotency key: the same for as long as the spec, the file and a model's folder are."""
    folder = Path(spec.model)
    files = sorted(folder.glob("*")) if folder.is_absolute() and not spec.models[0].is_checkpoint else []
    changed = [(file.name, file.stat().st_mtime_ns) for file in files]
    parts = [spec.to_tables(), file_digest(Path(str(spec.environment.dataset))), changed]
    return "predict-" + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def require_writable(path: Path, source: Path) -> None:
    """Before anything is paid for. Its folder is made if need be."""
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"{path} is no plain file; name one such as out.jsonl")
    if path.exists() and path.samefile(source):
        raise InputError(f"{path} is the file of rows itself; name another for the predictions")
    if path.suffix.lower() in _OTHER_FORMATS:  # A spreadsheet would cut the lines into cells, and run formulas.
        raise InputError(f"{path}: predictions are written as JSON Lines; name a file such as out.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{path} cannot be written")


class PredictionFile:
    """A file that is always a beginning of a job's rows. It keeps no other state, so it outlasts any kill."""

    def __init__(self, session: ApiSession, path: Path) -> None:
        self._session = session
        self._path = path
        self._parts = 0
        self._size = 0

    def catch_up(self, run: Run) -> None:
        """Adds the rows that the job has stored since. What the file has of them already is compared, and kept."""
        for name in sorted(run.verdict_files)[self._parts :]:
            with self._session.downloaded(run.verdict_files[name], name) as part:
                self._add(run, part)
            self._parts += 1
        is_whole = run.prediction and run.prediction.done == run.prediction.rows
        if is_whole and self._path.stat().st_size > self._size:
            raise self._conflict(run)

    def _add(self, run: Run, part: Path) -> None:
        self._path.touch()
        with part.open("rb") as rows, self._path.open("r+b") as out:
            out.seek(self._size)
            while block := rows.read(2**20):
                present = out.read(len(block))
                if not block.startswith(present):
                    raise self._conflict(run)
                out.write(block[len(present) :])
            self._size = out.tell()
            out.flush()
            os.fsync(out.fileno())

    def _conflict(self, run: Run) -> ConflictError:
        return ConflictError(
            f"{self._path} holds other rows than those of {run.id}; name another file, or add --overwrite"
        )
