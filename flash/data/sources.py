"""Finds the files that a dataset reference names: a local file, folder or glob, or the same on the Hugging Face Hub."""

import glob
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import httpx
import huggingface_hub
from huggingface_hub import errors
from pathspec import GitIgnoreSpec
from pydantic import BaseModel, ValidationError

from flash.core.errors import FlashError, InputError, did_you_mean, first_line
from flash.data.private_documents import private_documents, private_lines
from flash.data.readers import is_data_file
from flash.data.readers.document_file import is_about_the_data, is_document
from flash.data.splits import HELD_OUT_SPLITS

_HUB = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}
# In order of preference.
_SPLITS = {"train": ("train",), "eval": tuple(dict.fromkeys(_SPLIT_OF_WORD[word] for word in HELD_OUT_SPLITS))}
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(?:-[0-9a-f]+)?(?=\.[^/]*$)|(?<![^-_./])\d+(?=\.[^/\d]*$)")
_HIDDEN = re.compile(r"(^|/)(\.|__)")
_NOT_ROWS = re.compile(
    r"(dataset_infos?|dataset_dict|state|config)\.json|(readme|licen[cs]e|requirements)\.txt", re.IGNORECASE
)


class AllPrivateError(InputError):
    """A folder or glob has documents, and every one is left out."""


def data_files(reference: str, split: str, documents: bool = False) -> list[Path]:
    """A file or a glob gives what it names; a folder or a repository gives the shards of `split`, train or eval.

    With `documents`, one that has no other data file gives its `.txt` and `.md` files, less the private ones.
    """
    if reference.startswith("hf://"):
        return _download(reference, split, documents)
    path = Path(reference)
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in _usable_files(reference, documents)]
        return [path / name for name in _shards(reference, path.name, names, split, documents)]
    if path.exists():
        return [path]
    if matches := _readable(list(map(str, _usable_files(reference, documents))), documents):
        return sorted(map(Path, matches))
    raise InputError(f"{reference} does not exist")


def visible_files(reference: str) -> list[Path]:
    """All the files that a local file, folder or glob names, but for hidden ones."""
    path = Path(reference)
    if path.is_dir():
        found = (file for file in path.rglob("*") if not _HIDDEN.search(file.relative_to(path).as_posix()))
    else:
        names = [reference] if path.exists() else glob.glob(reference, recursive=True)  # noqa: PTH207 (a full path)
        found = (Path(name) for name in names)
    return sorted(file for file in found if file.is_file())


def _usable_files(reference: str, documents: bool) -> list[Path]:
    files = visible_files(reference)
    private = private_documents(reference, files) if documents else {}
    usable = [file for file in files if file not in private]
    if private and not _readable(list(map(str, usable)), documents):
        raise AllPrivateError("\n".join([f"{reference}: no document is left", *private_lines(reference, private)]))
    return usable


class _Listing(BaseModel):
    """All the files of one commit, remembered for when the Hub is out of reach."""

    commit: str
    names: list[str]


def _download(reference: str, split: str, documents: bool) -> list[Path]:
    parts = _HUB.fullmatch(reference)
    if not parts:
        raise InputError(f"{reference}: write hf://datasets/OWNER/NAME, then optionally @REVISION and /PATH")
    api = huggingface_hub.HfApi()
    repo = parts["repo"]
    revision = parts["revision"] and unquote(parts["revision"])
    with _hub_errors(reference, repo):
        is_offline = False
        try:
            info = api.dataset_info(repo, revision=revision, timeout=30)
            listing = _Listing(commit=info.sha or "", names=[file.rfilename for file in info.siblings or ()])
        except (httpx.TransportError, errors.OfflineModeIsEnabled):
            cached = _cached_listing(repo, revision)
            if not cached:
                raise
            listing = cached
            is_offline = True
        chosen = _choose(reference, (parts["path"] or "").strip("/"), listing.names, split, documents)
        # By commit, so that a push between two downloads cannot mix versions. The links are left unresolved: the
        # files behind them are named by hash, with no suffix.
        fetch = partial(api.hf_hub_download, repo, repo_type="dataset", revision=listing.commit)
        files = [Path(fetch(name, local_files_only=is_offline)) for name in chosen]
    if is_offline:
        _require_all_shards(reference, chosen, listing.names)
    else:
        # The Hub's own cache records neither the branch nor the other files of what is fetched by commit.
        with suppress(OSError):  # A cache may be read-only.
            _listing_file(repo, revision).write_text(listing.model_dump_json(), encoding="utf-8")
    return files


def _cached_listing(repo: str, revision: str | None) -> _Listing | None:
    """The one that was saved, or else the files that another program, such as `hf download`, has cached."""
    with suppress(OSError, ValidationError):
        return _Listing.model_validate_json(_listing_file(repo, revision).read_bytes())
    try:
        # With no pattern allowed, a snapshot that lacks some files is found too.
        found = huggingface_hub.snapshot_download(
            repo, repo_type="dataset", revision=revision, allow_patterns=[], local_files_only=True
        )
    except errors.LocalEntryNotFoundError:
        return None
    folder = Path(found)
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    return _Listing(commit=folder.name, names=names)


def _listing_file(repo: str, revision: str | None) -> Path:
    name = hashlib.sha256(f"{repo}@{revision or 'main'}".encode()).hexdigest()
    return huggingface_hub.cached_assets_path("flash", "datasets", "listings") / f"{name}.json"


def _require_all_shards(reference: str, chosen: list[str], names: list[str]) -> None:
    """A cache may hold only some of a split's files."""
    counts = Counter(_SHARD_NUMBER.sub("*", name) for name in names)
    for name in chosen:
        total = re.search(r"\d-of-(\d+)", name)
        if total and counts[_SHARD_NUMBER.sub("*", name)] < int(total[1]) and not reference.endswith(name):
            raise FlashError(f"{reference}: cannot reach the Hub, and the cache lacks some of the shards beside {name}")


@contextmanager
def _hub_errors(reference: str, repo: str) -> Iterator[None]:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        advice = f"ask for access on its page on the Hub, then {log_in}"
        raise InputError(f"{reference}: {repo} is gated; {advice}") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{reference}: the Hub has no dataset {repo}; if it is private, {log_in}") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{reference}: {repo} has no such branch, tag or commit") from None
    except errors.HFValidationError as error:
        raise InputError(f"{reference}: {first_line(error)}") from None
    except (httpx.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        cause = first_line(error.__cause__ or error)
        raise FlashError(f"{reference}: cannot reach the Hub ({cause}); check the network, or use a copy") from None
    except (OSError, RuntimeError) as error:
        raise FlashError(f"{reference}: the download failed ({first_line(error)})") from None


def _choose(reference: str, path: str, names: list[str], split: str, documents: bool) -> list[str]:
    if path in names:
        return [path]
    names = [name for name in names if name != "README.md"]  # The dataset's card.
    prefix = f"{path}/" if path else ""
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if inside or not path:
        return [prefix + name for name in _shards(reference, PurePosixPath(path).name, inside, split, documents)]
    files = sorted(filter(_holds_rows, names))
    if matches := _readable(list(filter(GitIgnoreSpec.from_lines([f"/{path}"]).match_file, names)), documents):
        return matches
    raise InputError(f"{reference}: no data file matches `{path}`" + (did_you_mean(path, files) or _choices(files)))


def _shards(reference: str, folder: str, names: Iterable[str], split: str, documents: bool) -> list[str]:
    """The one set of shards in a folder that is the split. `names` are relative to the folder."""
    files = _readable([name for name in names if not _HIDDEN.search(name)], documents)
    if not files:
        raise InputError(f"{reference}: it holds no data file in a format that Flash reads")
    are_documents = documents and all(map(is_document, files))
    if are_documents:
        # A manual may well have a training.md and a testing.md. Only where every name is a split's do names count.
        named = [name for name in files if not is_about_the_data(name)]
        splits = {_split_of(name.partition("/")[0]) for name in named}
        if None in splits or "train" not in splits:
            return files
        files = named
    by_split = defaultdict(list)
    for name in files:
        by_split[_split_of(name.partition("/")[0] if are_documents else name)].append(name)
    chosen = next((by_split[name] for name in _SPLITS[split] if name in by_split), None)
    # Files that name no split are training data, unless their folder says otherwise.
    if by_split.keys() == {None} and (split == "train" or _SPLIT_OF_WORD.get(folder.lower()) in _SPLITS[split]):
        chosen = files
    if not chosen:
        raise InputError(f"{reference}: no file is named as the {' or '.join(_SPLITS[split])} split{_choices(files)}")
    if len(_patterns(chosen)) > 1 and not are_documents:
        raise InputError(f"{reference}: several sets of files could be the {split} split{_choices(chosen)}")
    return chosen


def _readable(names: list[str], documents: bool) -> list[str]:
    """The data files among them. Documents count only where there is no table, beside which they are its README."""
    files = sorted(filter(_holds_rows, names))
    return sorted(filter(is_document, names)) if documents and all(map(is_document, files)) else files


def _holds_rows(name: str) -> bool:
    return is_data_file(Path(name)) and not _NOT_ROWS.fullmatch(Path(name).name)


def _split_of(name: str) -> str | None:
    """By the file's own name, or else the nearest folder's."""
    for part in reversed(name.lower().split("/")):
        splits = {_SPLIT_OF_WORD[word] for word in re.findall("[a-z]+", part) if word in _SPLIT_OF_WORD}
        if splits:
            return "+".join(sorted(splits))  # `train_test.csv` is neither.
    return None


def _patterns(names: list[str]) -> list[str]:
    return list(dict.fromkeys(_SHARD_NUMBER.sub("*", name) for name in names))


def _choices(names: list[str]) -> str:
    patterns = _patterns(names)
    listed = ", ".join(patterns[:20]) + (f" and {len(patterns) - 20} more" if len(patterns) > 20 else "")
    return f"; name a folder, a file or a glob. The choices are: {listed}" if names else ""
