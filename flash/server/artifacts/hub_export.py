"""Uploads a stored checkpoint to the Hub as an adapter, with the tokenizer and chat template that its trainer wrote."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from flash.client.hub_upload import Repository
from flash.client.model_files import loaded_names
from flash.core.deployments import Exported, ExportRequest
from flash.core.errors import ConflictError
from flash.core.prompting import PROMPTING_FILE, TEMPLATE_FILE, Prompting
from flash.core.wire import ADAPTER_FILES, Checkpoint, Run
from flash.results.model_card import CARD_FILE, model_card
from flash.server.control_plane import ControlPlane

# Far beyond a system prompt and tools that fit a context.
LARGEST_PROMPTING = 16 * 2**20


def upload_adapter(plane: ControlPlane, run: Run, checkpoint: Checkpoint, asked: ExportRequest) -> Exported:
    """Exports a checkpoint. The control plane loads none of its files: a template is a user's code."""
    repository = Repository(asked.repository, asked.hf_token, asked.public, plane.hub_url)
    if not all(name in checkpoint.files for name in ADAPTER_FILES):
        raise ConflictError(f"{checkpoint.id} holds no adapter")
    prompting = _read_prompting(plane, checkpoint)
    if asked.public and prompting and prompting.system and not asked.publish_system_prompt:
        raise ConflictError(
            "the chat template holds the system prompt, which anyone could then read; to publish it, ask for "
            "`publish_system_prompt`. `flash models export --no-system-prompt` omits it"
        )
    with TemporaryDirectory(prefix="flash-") as scratch:
        files = {name: Path(scratch, name) for name in loaded_names(checkpoint.files)}
        for name, file in files.items():
            with plane.artifacts.open(checkpoint.files[name]) as stored, file.open("wb") as copy:
                shutil.copyfileobj(stored, copy)
        card = model_card(run, checkpoint, files[ADAPTER_FILES[1]], merged=False, prompting=prompting)
        files[CARD_FILE] = Path(scratch, CARD_FILE)
        files[CARD_FILE].write_text(card, encoding="utf-8")
        upload = repository.upload(files, f"Export {checkpoint.id}", asked.force)
    return Exported(checkpoint=checkpoint.id, url=upload.url, card=upload.card, chat_template=prompting is not None)


def _read_prompting(plane: ControlPlane, checkpoint: Checkpoint) -> Prompting | None:
    if not {PROMPTING_FILE, TEMPLATE_FILE} <= checkpoint.files.keys():
        return None
    with plane.artifacts.open(checkpoint.files[PROMPTING_FILE]) as stored:
        content = stored.read(LARGEST_PROMPTING)
    try:
        return Prompting.model_validate_json(content)
    except ValidationError:
        raise ConflictError(f"the {PROMPTING_FILE} of {checkpoint.id} is damaged") from None
