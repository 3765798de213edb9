"""The files of a folder that loading a model from it reads. Whatever else lies there stays on the user's machine."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from flash.core.errors import InputError
from flash.core.ids import FileName

# In the order in which transformers prefers them. It reads only the first that it finds.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_BESIDE = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"),
    *("adapter_config.json", "adapter_model.safetensors"),
)
_NAME: TypeAdapter[str] = TypeAdapter(FileName)


def model_files(folder: Path, with_code: bool, with_weights: bool = True) -> list[Path]:
    """Links are followed, since a folder of the hub's cache holds nothing else."""
    visible = [file.name for file in folder.iterdir() if not file.name.startswith(".")]
    names = set(loaded_names(visible, with_code))
    files = []
    for name in sorted(names | {"config.json"} | (_weights(folder) if with_weights else set())):
        try:
            files.append(folder / _NAME.validate_python(name))
        except ValidationError:
            raise InputError(
                f"the model folder {folder} cannot be uploaded with `{name}`: a file must lie directly in it, "
                "and be named with letters, digits, `_`, `-` and `.`"
            ) from None
        if not files[-1].is_file():
            raise InputError(f"the model folder {folder} lacks {name}, or that is a broken link")
    return files


def loaded_names(names: Iterable[str], with_code: bool = True) -> list[str]:
    """Those of an adapter, a tokenizer, a processor or a config. Of a checkpoint's files, an export takes these."""
    patterns = (*_BESIDE, "*.py") if with_code else _BESIDE
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _weights(folder: Path) -> set[str]:
    found = next((name for name in _WEIGHTS if (folder / name).is_file()), None)
    if not found:
        raise InputError(f"the model folder {folder} holds no weights: none of {', '.join(_WEIGHTS)}")
    if not found.endswith(".json"):
        return {found}
    try:
        return {found, *map(str, json.loads((folder / found).read_bytes())["weight_map"].values())}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / found} is not an index of weights: it has no `weight_map`") from None
