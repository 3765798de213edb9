"""Writes a run's bundle from what its server holds, and finds the model that it trained."""

import shutil
from contextlib import suppress
from pathlib import Path

from flash.audit.bundle import INDEX_FILE, AuditBundle, Index
from flash.chat.model_source import ModelSource
from flash.client import Client
from flash.core.audit_record import Inputs
from flash.core.errors import ConflictError, DamagedError, FlashError, NotFoundError
from flash.core.ids import Manifest, file_digest, is_checkpoint_ref
from flash.core.wire import ADAPTER_FILES, OPTIMIZER_FILE, Checkpoint
from flash.train.checkpoints.fingerprints import files_of, folder_of


def fetch_bundle(client: Client, run_id: str, root: Path) -> AuditBundle:
    """Download a run's bundle into `root`."""
    run = client.run(run_id)
    if run.sweep:
        raise run.sweep.refusal(run_id)
    checkpoints = client.checkpoints(run_id, pruned=True)
    if not checkpoints:
        raise ConflictError(f"{run_id} has no checkpoint, so there is nothing to audit")
    train = run.spec.get("train", {})
    init, teacher = (_source(client, train.get(key)) for key in ("init_from_adapter", "teacher_model"))
    index = Index(run=run, checkpoints=checkpoints, metrics=client.metrics(run_id), init=init, teacher=teacher)
    root.mkdir(parents=True, exist_ok=True)
    (root / INDEX_FILE).write_text(index.model_dump_json(), encoding="utf-8")
    bundle = AuditBundle(root)
    wanted = {part.folder / name: digest for part in bundle.parts for name, digest in part.files.items()}
    wanted |= {bundle.init / name: init.files[name] for name in ADAPTER_FILES} if init else {}
    wanted |= {bundle.package: run.package} if run.package else {}
    for file, digest in wanted.items():
        if file.name != OPTIMIZER_FILE:  # An audit has no use for it, and it is two thirds of a checkpoint.
            _fetch(client, digest, file)
    return bundle


def find_model(bundle: AuditBundle, client: Client | None, scratch: Path) -> Path | None:
    """The folder of the run's base model. With a `client`, it is downloaded if need be."""
    source = ModelSource.of(bundle.spec)
    recorded = next((one.model for one in bundle.entries(Inputs)), {})
    if bundle.model.is_dir():
        return bundle.model
    if client and Path(source.name).is_absolute():
        with suppress(NotFoundError):
            return _uploaded(client, Path(source.name), recorded, scratch) if recorded else folder_of(source)
    elif client:
        _download(source, list(recorded))
    folder = folder_of(source)
    # The hub's cache may hold only the tokenizer, from the checks before the run.
    is_whole = folder and (Path(source.name).is_absolute() or all((folder / name).exists() for name in recorded))
    return folder if is_whole else None


def add_model(bundle: AuditBundle, folder: Path | None) -> None:
    """Copy the base model from `folder` into the bundle."""
    source = ModelSource(str(folder), trust_remote_code=bundle.spec.trust_remote_code)
    files = files_of(source) if folder else []
    if not files:
        raise FlashError(f"the model `{bundle.spec.model}` is not available here; name a copy with --model DIR")
    bundle.model.mkdir()
    for file in files:
        shutil.copyfile(file, bundle.model / file.name)


def _source(client: Client, reference: str | None) -> Checkpoint | None:
    with suppress(NotFoundError):
        return client.checkpoint(reference) if reference and is_checkpoint_ref(reference) else None
    return None


def _fetch(client: Client, digest: str, file: Path) -> None:
    """A file that is missing or damaged is left so, for the audit to name."""
    with suppress(NotFoundError):
        try:
            client.download(digest, file)
        except DamagedError:
            file.write_bytes(client.request("GET", f"/artifacts/{digest}").content)


def _uploaded(client: Client, local: Path, files: Manifest, scratch: Path) -> Path:
    """A folder that was uploaded is the server's copy, whatever its path holds now."""
    for digest in files.values():
        client.call("GET", f"/artifacts/{digest}/size")
    folder = scratch / "uploaded"
    folder.mkdir()
    for name, digest in files.items():
        if (local / name).is_file() and file_digest(local / name) == digest:
            (folder / name).symlink_to(local / name)
        else:
            client.download(digest, folder / name)
    return folder


def _download(source: ModelSource, names: list[str]) -> None:
    from httpx import HTTPError
    from huggingface_hub import snapshot_download

    folder = folder_of(source)
    if names and folder and all((folder / name).exists() for name in names):
        return
    with suppress(OSError, ValueError, HTTPError):  # The audit then says what it could not check.
        usual = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt"]
        snapshot_download(source.name, revision=source.revision, allow_patterns=names or usual, ignore_patterns="*/*")
