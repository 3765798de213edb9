"""Puts an export on the Hugging Face Hub, in one commit, and checks what the Hub then holds."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import httpx
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id

from flash.client.export_changes import LARGEST_READ, MANIFEST_FILE, plan_changes
from flash.core.errors import ConflictError, InputError, first_line
from flash.core.wire import ADAPTER_FILES


class Upload(NamedTuple):
    """Where an export went."""

    url: str
    card: str
    """The name that its model card got."""


class Repository:
    """A model's repository on the Hub, which need not exist yet."""

    def __init__(self, name: str, token: str | None, public: bool, endpoint: str | None = None) -> None:
        """It calls nobody yet."""
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise InputError(f"`{name[:200]}` cannot be a repository on the Hub; write OWNER/NAME") from None
        if not token:
            raise InputError("uploading to the Hub needs a token that may write there; set HF_TOKEN")
        self._name = name
        self._api = HfApi(endpoint, token)
        self.public = public

    def upload(self, files: Mapping[str, Path], message: str, force: bool = False) -> Upload:
        """Without `force`, no file that the user has changed or added there is replaced or removed."""
        with self._explained(), TemporaryDirectory(prefix="flash-") as scratch:
            files = _without_local_base(files, Path(scratch))
            made = self._api.create_repo(self._name, private=not self.public, exist_ok=True)
            before = _Revision(self._api, made.repo_id)
            self._require_suitable(before, files)
            changes = plan_changes(files, before, force)
            operations: list[Any] = [CommitOperationAdd(name, file) for name, file in changes.files.items()]
            operations.append(CommitOperationAdd(MANIFEST_FILE, changes.manifest.content()))
            operations += [CommitOperationDelete(name) for name in changes.removed]
            # With its parent named, the Hub refuses it if someone has edited a file meanwhile.
            commit = self._api.create_commit(made.repo_id, operations, commit_message=message, parent_commit=before.sha)
            held = self._api.get_paths_info(made.repo_id, list(changes.files), revision=commit.oid)
        arrived = {one.path for one in held if _digest(one) in changes.manifest.files[one.path]}
        if wrong := sorted(changes.files.keys() - arrived):
            raise ConflictError(f"the Hub's copy of {wrong[0]} in {made.repo_id} is not the file that was sent")
        return Upload(str(made), changes.card)

    def _require_suitable(self, before: "_Revision", files: Mapping[str, Path]) -> None:
        if not before.is_private and not self.public:
            raise ConflictError(f"{self._name} exists and is public; to publish this model, ask for `public`")
        if before.is_private and self.public:
            raise ConflictError(f"{self._name} exists and is private; make it public on the Hub, or omit `public`")
        for marker, kind in (("config.json", "a whole model"), ("adapter_config.json", "an adapter")):
            if marker in before.names and marker not in files:
                raise ConflictError(f"{self._name} holds {kind}, which would be loaded with this one; name another")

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


class _Revision:
    """A repository's newest commit."""

    def __init__(self, api: HfApi, repo_id: str) -> None:
        info = api.model_info(repo_id)
        self._api = api
        self._described: dict[str, Any] = {}
        self.label = repo_id
        self.sha = info.sha
        self.is_private = bool(info.private)
        self.names = {one.rfilename for one in info.siblings or ()}

    def digest(self, name: str) -> str:
        return _digest(self._describe(name))

    def read(self, name: str) -> bytes:
        if self._describe(name).size > LARGEST_READ:
            return b""
        # Not through the library's cache, which a server's organisations would share.
        url = f"{self._api.endpoint}/{self.label}/resolve/{self.sha}/{name}"
        answer = get_session().get(url, headers=build_hf_headers(token=self._api.token), follow_redirects=True)
        hf_raise_for_status(answer)
        return answer.content

    def _describe(self, name: str) -> Any:
        if name not in self._described:
            (self._described[name],) = self._api.get_paths_info(self.label, [name], revision=self.sha)
        return self._described[name]


def _without_local_base(files: Mapping[str, Path], scratch: Path) -> Mapping[str, Path]:
    """A folder's path is private. Its last part alone could be taken for another model on the Hub."""
    name = ADAPTER_FILES[0]
    if name not in files:
        return files
    with files[name].open("rb") as file:
        config = json.loads(file.read(LARGEST_READ))
    match config:
        case {"base_model_name_or_path": str(base), **others} if PurePath(base).is_absolute():
            (scratch / name).write_text(json.dumps(others, indent=2))
            return {**files, name: scratch / name}
    return files


def _digest(held: Any) -> str:
    return held.lfs.sha256 if held.lfs else held.blob_id
