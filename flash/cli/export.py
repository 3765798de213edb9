"""Builds an export in a folder of its own, and puts it in its place only once it has been checked."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from flash.chat.model_source import ModelSource
from flash.cli.connection import connect
from flash.cli.gguf_export import cases_to_replay, require_room_for_gguf
from flash.cli.output import console
from flash.client.export_changes import MANIFEST_FILE, OTHER_CARD_FILE, ExportFolder, has_card_mark, plan_changes
from flash.client.model_files import loaded_names
from flash.common.llama_cpp import LlamaCpp
from flash.common.scratch import scratch_folder
from flash.core.errors import FlashError, InputError
from flash.core.gguf_check import GgufCheck
from flash.core.ids import CheckpointRef, file_digest
from flash.core.probe import PROBE_FILE
from flash.core.prompting import PROMPTING_FILE, TEMPLATE_FILE, Prompting
from flash.core.wire import ADAPTER_FILES
from flash.results.model_card import (
    CARD_FILE,
    TOOLS_NEEDED,
    gguf_commands,
    loading_code,
    model_card,
    prompt_caveats,
    raw_text_in_gguf,
)

if TYPE_CHECKING:
    from flash.client.hub_upload import Repository

_NO_TORCH = "that needs torch and PEFT; install Flash with its [train] extra"


def destination(to: str, merge: bool, force: bool, gguf: bool = False) -> Path:
    """Refuses a folder that holds another kind of model, before any work is done."""
    path = Path(os.path.expanduser(to)).resolve()
    if not to or (path.exists() and not path.is_dir()):
        raise FlashError(f"--to must name a folder, and `{to}` is not one")
    folder = ExportFolder(path)
    if gguf:
        require_room_for_gguf(folder, force)
    if merge and ADAPTER_FILES[0] in folder.names:
        why = "transformers would load it on top of the merged model"
        raise FlashError(f"{path} holds an adapter; {why}. Choose a new folder")
    if "config.json" in folder.names:
        if not merge:
            raise FlashError(f"{path} looks like a model; transformers would load the adapter with it from then on")
        has_card = has_card_mark(folder, CARD_FILE) or has_card_mark(folder, OTHER_CARD_FILE)
        if not (has_card or MANIFEST_FILE in folder.names):  # It may well be the base.
            raise FlashError(f"{path} holds a model that was not exported by Flash; choose a new folder")
        if not force:
            raise FlashError(f"{path} holds another model; choose a new folder, or replace it with --force")
    return path


@dataclass
class Export:
    """One checkpoint, on its way to a folder, the Hub or both."""

    wanted: CheckpointRef
    merge: bool
    dtype: str | None
    check: bool
    system_prompt: bool
    trust_remote_code: bool
    gguf: str | None = None
    """The type of the GGUF file that the merged model becomes."""

    def __post_init__(self) -> None:
        self._llama_cpp = LlamaCpp.find(self.gguf, self.check) if self.gguf else None
        self._gguf_check: GgufCheck | None = None
        self._omits_system_prompt = False
        wanted = self.wanted
        self._client = connect()
        self._checkpoint = self._client.checkpoint(wanted)
        self._run = self._client.run(wanted.run)
        self._source = ModelSource.of_checkpoint(self._checkpoint, self.trust_remote_code)
        self._thinking = bool(self._run.spec.get("thinking"))
        self._stop_sequences = self._run.spec.get("train", {}).get("stop_sequences") or []
        self.loading_code: list[str] = []
        if wanted.step is None and not wanted.best and not self._checkpoint.final:
            console.warn(f"{wanted.run} has not finished; its latest checkpoint is step {self._checkpoint.step}")

    def to(self, folder: Path | None, hub: "Repository | None", force: bool) -> dict[str, Any]:
        """Returns what `--json` prints."""
        if folder and not force:
            self._refuse_another_adapter(folder)
        # On the folder's own disk, so that the files need only be renamed.
        near = next(one for one in (folder, *folder.parents) if one.exists()) if folder else None
        with scratch_folder(near) as scratch:
            adapter = scratch / "adapter"
            prompting = self._fetch(adapter)
            if hub and hub.public and prompting and prompting.system:
                _confirm_publishing_system_prompt()
            built = scratch / "merged" if self.merge else adapter
            checked = self._build(adapter, built, prompting)
            form = self._checkpoint.quantization
            self.loading_code = loading_code(
                repr(str(folder)), adapter / ADAPTER_FILES[1], self.merge, bool(prompting), quantization=form
            )
            if self.gguf:
                self.loading_code = gguf_commands(self.gguf, folder or Path())
            files = {file.name: file for file in sorted(built.iterdir()) if file.name != PROMPTING_FILE}
            for file in files.values():  # safetensors writes for its owner alone, whatever the umask.
                shutil.copymode(files[CARD_FILE], file)
            url = _deliver(files, folder, hub, f"Export {self._checkpoint.id}", force, scratch)
        if prompting and prompting.system and not (hub and hub.public):
            console.note("Its chat template holds the system prompt; --no-system-prompt omits it.", "dim")
        if prompting and prompting.tools:
            console.note(TOOLS_NEEDED, "dim")
        if self.gguf and prompting and prompting.start_tokens:
            console.note(raw_text_in_gguf(prompting.start_tokens), "dim")
        facts: dict[str, Any] = {
            "checkpoint": self._checkpoint.id,
            "model": self._checkpoint.model,
            "merged": self.merge,
        }
        if self.gguf:
            facts |= {"gguf": self.gguf, "llama_cpp": self._gguf_check}
        return {"path": folder, "url": url, **facts, "checked": checked}

    def _refuse_another_adapter(self, folder: Path) -> None:
        for name in ADAPTER_FILES:
            if (folder / name).is_file() and file_digest(folder / name) != self._checkpoint.files.get(name):
                raise FlashError(f"{folder} holds another adapter; choose a new folder, or replace it with --force")

    def _fetch(self, adapter: Path) -> Prompting | None:
        """Lays out the adapter with its tokenizer. None where it has to go without one."""
        stored = self._checkpoint.files
        if not all(name in stored for name in ADAPTER_FILES):
            raise FlashError(f"{self._checkpoint.id} holds no adapter")
        names = [PROMPTING_FILE, PROBE_FILE] if self.merge else [PROMPTING_FILE]
        names = [name for name in names if name in stored]
        has_template = self.system_prompt and TEMPLATE_FILE in stored
        names += loaded_names(stored) if has_template else ADAPTER_FILES
        self._client.download_checkpoint(self._checkpoint, adapter, names)
        if not has_template:
            try:
                self._write_template(adapter)
            except InputError as error:
                if self.merge:
                    raise
                console.warn(f"the adapter has no chat template, since the base's could not be read: {error}")
                return None
        return Prompting.model_validate_json((adapter / PROMPTING_FILE).read_bytes())

    def _write_template(self, adapter: Path) -> None:
        """From the base's, for a checkpoint that has none or whose system prompt is to be left out."""
        from flash.chat.export_files import write_export_files
        from flash.chat.renderer import Renderer

        environment = self._run.spec["environment"]
        system = environment.get("system") if self.system_prompt else None
        if self.system_prompt and environment.get("id"):
            console.warn("the checkpoint does not record a system prompt that its environment's code may have built")
        file = adapter / PROMPTING_FILE
        prompting = Prompting.model_validate_json(file.read_bytes()) if file.exists() else Prompting()
        self._omits_system_prompt = not self.system_prompt and bool(prompting.system or environment.get("system"))
        prompting.system = system
        renderer = Renderer.load(self._source, self._run.created_at.date(), self._thinking)
        write_export_files(adapter, self._source, renderer, prompting, self._stop_sequences)

    def _build(self, adapter: Path, built: Path, prompting: Prompting | None) -> bool:
        """Merges and checks it as asked, and writes its model card. Returns whether it has passed every check."""
        outcome = self._load(adapter, built, prompting) if self.merge or self.check else {}
        if why := outcome.get("unchecked"):
            if self.merge:
                raise FlashError(f"the adapter cannot be merged: {why}")
            console.warn(f"the adapter was not checked by loading it: {why}")
        elif self.merge:
            gap = f"Merging changed the log-probs of a test prompt by {outcome['gap']:.2g} nats a token"
            shift = f"the adapter itself changes the base model's by {outcome['shift']:.2g}"
            console.note(f"Loaded the merged model. {gap}; for scale, {shift}.", "dim")
        if "check" in outcome:
            self._gguf_check = GgufCheck(**outcome["check"])
            console.note(self._gguf_check.summary(), "dim")
        console.warn(*outcome.get("warnings", ()))
        console.warn(*prompt_caveats(self._run, self._omits_system_prompt))
        card = model_card(
            self._run,
            self._checkpoint,
            adapter / ADAPTER_FILES[1],
            self.merge,
            prompting,
            self.gguf,
            self._gguf_check,
            self._omits_system_prompt,
            is_fp32=outcome.get("is_fp32", False),
        )
        (built / CARD_FILE).write_text(card, encoding="utf-8")
        answers_differ = self._gguf_check is not None and self._gguf_check.answers_differ
        return self.check and prompting is not None and not why and not answers_differ

    def _load(self, adapter: Path, built: Path, prompting: Prompting | None) -> dict[str, Any]:
        if not (find_spec("torch") and find_spec("peft")):
            return {"unchecked": _NO_TORCH}
        if self._run.spec.get("trust_remote_code") and not self._source.trust_remote_code:
            return {"unchecked": "that would run the model's own code on this machine; add --trust-remote-code"}
        job: dict[str, Any] = {"source": vars(self._source), "adapter": adapter, "dtype": self.dtype, "training": None}
        job["to"] = built if self.merge else None
        if prompting and (self.check or self.gguf):
            job["training"] = {
                "prompting": prompting.model_dump(),
                "thinking": self._thinking,
                "today": self._run.created_at.date(),
                "stop_sequences": self._stop_sequences,
            }
        module = "flash.serve.export"
        activity = "merging" if self.merge else "loading the adapter"
        if self._llama_cpp:
            module = "flash.serve.gguf"
            activity = f"merging, and converting to {self.gguf} with llama.cpp"
            job["gguf"] = {
                "type": self.gguf,
                "name": self._checkpoint.id,
                "tools": self._llama_cpp.model_dump(),
                "training": job["training"],
                "context": self._run.spec.get("train", {}).get("max_context_tokens"),
                "cases": cases_to_replay(self._client, self._run, self._checkpoint) if self.check else [],
            }
        file = adapter.with_name("job.json")
        file.write_text(json.dumps(job, default=str))
        with console.status(activity):
            command = [sys.executable, "-P", "-m", module, str(file)]
            variables = os.environ | {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            process = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        if status := process.returncode:
            last = process.stderr.strip().rpartition("\n")[2]
            cause = f"it was ended by signal {-status}, as when memory runs out (OOM)" if status < 0 else last
            raise FlashError(f"{self._checkpoint.id} could not be loaded: {cause}")
        outcome = json.loads(file.read_bytes())
        if error := outcome.get("error"):
            raise FlashError(f"{self._checkpoint.id} was not exported: {error}")
        return outcome


def _confirm_publishing_system_prompt() -> None:
    console.warn("the chat template holds the system prompt, which anyone can then read; --no-system-prompt omits it")
    if sys.stdin.isatty():
        typer.confirm("Publish it?", abort=True, err=True)


def _deliver(
    files: dict[str, Path], folder: Path | None, hub: "Repository | None", message: str, force: bool, scratch: Path
) -> str | None:
    """Returns the repository's address. A refusal by either place leaves both as they were."""
    url = None
    if hub:
        if folder:
            plan_changes(files, ExportFolder(folder), force)
        url, card = hub.upload(files, message, force)
        _warn_of_kept_readme(url, card)
    if folder:
        place = ExportFolder(folder)  # Read anew, since an upload may take long.
        changes = plan_changes(files, place, force)
        place.apply(changes, scratch)
        _warn_of_kept_readme(str(folder), changes.card)
    return url


def _warn_of_kept_readme(place: str, card: str) -> None:
    if card != CARD_FILE:
        console.warn(f"the {CARD_FILE} in {place} may be your own work, so it stays, and the model card is {card}")
