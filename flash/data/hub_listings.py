"""Which files a dataset on the Hub has, remembered for when the Hub is out of reach."""

import contextlib
import hashlib
from pathlib import Path

from pydantic import BaseModel, ValidationError


class Listing(BaseModel):
    """All the files of one commit."""

    commit: str
    names: list[str]


def save_listing(repo: str, revision: str | None, listing: Listing) -> None:
    """The Hub's own cache records neither the branch nor the other files of what is fetched by commit."""
    with contextlib.suppress(OSError):  # A cache may be read-only.
        _file(repo, revision).write_text(listing.model_dump_json(), encoding="utf-8")


def cached_listing(repo: str, revision: str | None) -> Listing | None:
    """The one that was saved, or else the files that another program, such as `hf download`, has cached."""
    from huggingface_hub import errors, snapshot_download

    with contextlib.suppress(OSError, ValidationError):
        return Listing.model_validate_json(_file(repo, revision).read_bytes())
    try:
        # With no pattern allowed, a snapshot that lacks some files is found too.
        found = snapshot_download(
            repo, repo_type="dataset", revision=revision, allow_patterns=[], local_files_only=True
        )
    except errors.LocalEntryNotFoundError:
        return None
    folder = Path(found)
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    return Listing(commit=folder.name, names=names)


def _file(repo: str, revision: str | None) -> Path:
    from huggingface_hub import cached_assets_path

    name = hashlib.sha256(f"{repo}@{revision or 'main'}".encode()).hexdigest()
    return cached_assets_path("flash", "datasets", "listings") / f"{name}.json"
