"""Puts an export on the Hugging Face Hub, in one commit, and checks what the Hub then holds."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from flash.core.errors import ConflictError, InputError, first_line
from flash.core.ids import file_digest


class Repository:
    def __init__(self, name: str, token: str | None, public: bool, endpoint: str | None = None) -> None:
        """It calls nobody yet."""
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise InputError(f"`{name[:200]}` cannot be a repository on the Hub; write OWNER/NAME") from None
        if not token:
            raise InputError("uploading to the Hub needs a token that may write there; set HF_TOKEN")
        self._name, self._public, self._api = name, public, HfApi(endpoint, token)

    def upload(self, files: Mapping[str, Path], message: str) -> str:
        """Returns the repository's address."""
        with self._explained():
            made = self._api.create_repo(self._name, private=not self._public, exist_ok=True)
            info = self._api.model_info(made.repo_id)
            stale = self._replaced({one.rfilename for one in info.siblings or ()}, bool(info.private), files)
            changes: list[Any] = [CommitOperationAdd(name, file) for name, file in files.items()]
            changes += [CommitOperationDelete(name) for name in stale]
            commit = self._api.create_commit(made.repo_id, changes, commit_message=message)
            held = {one.path: one for one in self._api.get_paths_info(made.repo_id, [*files], revision=commit.oid)}
        if wrong := [name for name, file in files.items() if not _is_same(held.get(name), file)]:
            raise ConflictError(f"the Hub's copy of {wrong[0]} in {made.repo_id} is not the file that was sent")
        return str(made)

    def _replaced(self, there: set[str], is_private: bool, files: Mapping[str, Path]) -> list[str]:
        """An earlier model's weights, which could be loaded in place of these if they are split otherwise."""
        if not is_private and not self._public:
            raise ConflictError(f"{self._name} exists and is public; to publish this model, ask for `public`")
        if is_private and self._public:
            raise ConflictError(f"{self._name} exists and is private; make it public on the Hub, or omit `public`")
        for marker, kind in (("config.json", "a whole model"), ("adapter_config.json", "an adapter")):
            if marker in there and marker not in files:
                raise ConflictError(f"{self._name} holds {kind}, which would be loaded with this one; name another")
        return sorted(name for name in there - files.keys() if "config.json" in files and is_weights(name))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise InputError(f"the Hub does not let this token write to {self._name}") from None
            raise InputError(f"the Hub refused the upload: {error.server_message or first_line(error)}") from None
        except (httpx.HTTPError, OfflineModeIsEnabled, RuntimeError, ValueError) as error:
            raise InputError(f"the upload to the Hub failed: {first_line(error)}") from None


def is_weights(name: str) -> bool:
    """Of a whole model, as transformers names them."""
    return name.startswith("model") and "/" not in name and name.endswith((".safetensors", ".safetensors.index.json"))


def _is_same(held: Any, file: Path) -> bool:
    if held is None or held.lfs:
        return held is not None and held.lfs.sha256 == file_digest(file)
    with file.open("rb") as content:
        return held.blob_id == _blob_id(content, file.stat().st_size)


def _blob_id(content: BufferedIOBase, size: int) -> str:
    """As git computes it."""
    return hashlib.file_digest(content, lambda: hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)).hexdigest()
