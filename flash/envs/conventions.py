"""The files of an environment's folder that Flash finds by their names, and the parameters that it reads itself."""

from pathlib import Path
from typing import Any, NamedTuple

from flash.common.text import read_text
from flash.core.errors import InputError
from flash.data.readers import is_data_file
from flash.data.splits import HELD_OUT_SPLITS

CONTRACT_FILE = "TRAINING_CONTRACT.md"
EVALUATIONS_FILE = "evaluations.py"
OWN_PARAMETERS = ("split", "records", "dataset_path", "contract_path", "contract_text")
_DATA_FOLDERS = ("dataset", "", "datasets")


class FoundFiles(NamedTuple):
    """The data files and the system prompt of an environment's folder."""

    chosen: Path | None
    """The file that a parameter asks for. It comes before the environment's own rows."""
    default: Path | None
    held_out: Path | None
    contract: Path | None
    prompt_text: str


def find_files(root: Path, params: dict[str, Any]) -> FoundFiles:
    """Find them by the parameters, or else by their usual names."""
    split = str(params.get("split") or "train")
    default = _find_split(root, "train")
    chosen = _named(root, params, "dataset_path")
    if chosen in (None, default):
        chosen = _find_split(root, split) if split != "train" else None
    splits = (_find_split(root, name) for name in HELD_OUT_SPLITS)
    held_out = next((file for file in splits if file not in (None, chosen)), None)
    contract = _named(root, params, "contract_path") or next(root.glob(CONTRACT_FILE), None)
    text = params.get("contract_text") or (read_text(contract, contract.name) if contract else "")
    return FoundFiles(chosen, default, held_out, contract, str(text).strip())


def _find_split(root: Path, split: str) -> Path | None:
    """`.jsonl` and `.json` are looked for first, then the other formats."""
    files = [
        file
        for folder in _DATA_FOLDERS
        for file in sorted((root / folder).glob("*"), key=lambda file: (file.suffix != ".jsonl", file.name))
        if file.name.removesuffix(".gz").rpartition(".")[0] == split and is_data_file(file)
    ]
    return min(files, key=lambda file: file.suffix not in (".jsonl", ".json"), default=None)


def _named(root: Path, params: dict[str, Any], key: str) -> Path | None:
    if not params.get(key):
        return None
    file = root / str(params[key])
    if not file.is_file():
        raise InputError(f"environment.params.{key}: `{params[key]}` is not among the environment's files")
    return file
