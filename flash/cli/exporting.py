"""Builds an export in a folder of its own, and puts it in its place only once it has been loaded."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from flash.cli import console
from flash.cli.embedded import connect
from flash.core.card import CARD_FILE, CARD_MARK, loading_call, model_card
from flash.core.errors import FlashError
from flash.core.ids import CheckpointRef, file_digest
from flash.core.probe import PROBE_FILE
from flash.core.wire import ADAPTER_FILES

if TYPE_CHECKING:
    from flash.client.hub_upload import Repository

_OTHER_CARD = "MODEL_CARD.md"
_NO_TORCH = "that needs torch and PEFT; install Flash with its [train] extra"


def destination(to: str, merge: bool, force: bool) -> Path:
    folder = Path(os.path.expanduser(to)).resolve()
    if not to or (folder.exists() and not folder.is_dir()):
        raise FlashError(f"--to must name a folder, and `{to}` is not one")
    if merge and (folder / ADAPTER_FILES[0]).exists():
        raise FlashError(f"{folder} holds an adapter; transformers would load it on top of the merged model")
    if (folder / "config.json").exists():
        if not merge:
            raise FlashError(f"{folder} looks like a model; transformers would load the adapter with it from then on")
        if not any(_is_own_card(folder / name) for name in (CARD_FILE, _OTHER_CARD)):  # It may well be the base.
            raise FlashError(f"{folder} holds a model that was not exported by Flash; choose a new folder")
        if not force:
            raise FlashError(f"{folder} holds another model; choose a new folder, or replace it with --force")
    return folder


def hub_repository(name: str, token: str | None, public: bool) -> "Repository":
    from huggingface_hub import get_token

    from flash.client.hub_upload import Repository

    return Repository(name, token or get_token(), public)


class Export:
    def __init__(self, wanted: CheckpointRef, merge: bool, dtype: str | None, check: bool, trusts: bool) -> None:
        self._merge, self._dtype, self._check, self._trusts = merge, dtype, check, trusts
        self._client, self.loader = connect(), ""
        self._checkpoint, self._run = self._client.checkpoint(wanted), self._client.run(wanted.run)
        if wanted.step is None and not wanted.best and not self._checkpoint.final:
            console.warn(f"{wanted.run} has not finished; its latest checkpoint is step {self._checkpoint.step}")

    def to(self, folder: Path | None, hub: "Repository | None", force: bool) -> dict[str, Any]:
        checkpoint = self._checkpoint
        for name in ADAPTER_FILES if folder and not force else ():
            if folder and (folder / name).exists() and file_digest(folder / name) != checkpoint.files[name]:
                raise FlashError(f"{folder} holds another adapter; choose a new folder, or replace it with --force")
        # On the folder's own disk, so that the files need only be renamed.
        near = next(one for one in (folder, *folder.parents) if one.exists()) if folder else None
        with TemporaryDirectory(prefix=".flash-", dir=near) as scratch:
            files, checked = self._build(Path(scratch))
            if folder:
                files = self._place(files, folder)
            url = hub.upload(files, f"Export {checkpoint.id}") if hub else None
        facts = {"checkpoint": checkpoint.id, "model": checkpoint.model, "merged": self._merge, "checked": checked}
        return {"path": folder, "url": url, **facts}

    def _build(self, scratch: Path) -> tuple[dict[str, Path], bool]:
        adapter, merged = scratch / "adapter", scratch / "merged"
        probe = [PROBE_FILE] if self._merge and PROBE_FILE in self._checkpoint.files else []
        self._client.download_checkpoint(self._checkpoint, adapter, [*ADAPTER_FILES, *probe])
        outcome = self._load(adapter, merged if self._merge else None) if self._merge or self._check else None
        if outcome and (why := outcome.get("unchecked")):
            if self._merge:
                raise FlashError(f"the adapter cannot be merged: {why}")
            console.warn(f"the adapter was not checked by loading it: {why}")
        elif outcome:
            moved = f"log-probs are {outcome['gap']:.2g} from the adapter's, which moves them by {outcome['shift']:.2g}"
            console.note(f"Loaded the merged model: its {moved}.", "dim")
        built = merged if self._merge else adapter
        weights = adapter / ADAPTER_FILES[1]
        (built / CARD_FILE).write_text(model_card(self._run, self._checkpoint, weights, self._merge), encoding="utf-8")
        self.loader = loading_call("{}", weights, self._merge)
        return {file.name: file for file in sorted(built.iterdir())}, outcome is not None and "unchecked" not in outcome

    def _load(self, adapter: Path, to: Path | None) -> dict[str, Any]:
        if not (find_spec("torch") and find_spec("peft")):
            return {"unchecked": _NO_TORCH}
        if self._run.spec.get("trust_remote_code") and not self._trusts:
            return {"unchecked": "that would run the model's own code on this machine; add --trust-remote-code"}
        checkpoint, job = self._checkpoint, adapter.with_name("job.json")
        source = {"name": checkpoint.model, "revision": checkpoint.revision, "trust_remote_code": self._trusts}
        job.write_text(json.dumps({"source": source, "adapter": adapter, "to": to, "dtype": self._dtype}, default=str))
        with console.err.status("merging" if to else "loading the adapter"):
            command = [sys.executable, "-P", "-m", "flash.serve.export", str(job)]
            variables = os.environ | {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            process = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        if status := process.returncode:
            last = process.stderr.strip().rpartition("\n")[2]
            cause = f"it was ended by signal {-status}, as when memory runs out" if status < 0 else last
            raise FlashError(f"{checkpoint.id} could not be loaded: {cause}")
        if error := (outcome := json.loads(job.read_bytes())).get("error"):
            raise FlashError(f"{checkpoint.id} was not exported: {error}")
        return outcome

    def _place(self, files: dict[str, Path], folder: Path) -> dict[str, Path]:
        from flash.client.hub_upload import is_weights

        folder.mkdir(parents=True, exist_ok=True)
        names = {name: name for name in files}
        if (folder / CARD_FILE).exists() and not _is_own_card(folder / CARD_FILE):
            names[CARD_FILE] = _OTHER_CARD
            console.warn(f"{folder / CARD_FILE} is yours, so the model card is {names[CARD_FILE]}")
        if (
            self._merge and (folder / "config.json").exists()
        ):  # An earlier export, whose weights may be split otherwise.
            for stale in [file for file in folder.iterdir() if is_weights(file.name)]:
                stale.unlink()
        return {name: file.replace(folder / names[name]) for name, file in files.items()}


def _is_own_card(file: Path) -> bool:
    return file.is_file() and CARD_MARK.encode() in file.read_bytes()
