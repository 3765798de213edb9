"""Lays out in the workspace all that the trainer will read."""

from contextlib import nullcontext, suppress

from flash.client.worker import WorkerClient
from flash.common.workspace import Workspace
from flash.core.errors import NotFoundError
from flash.core.ids import file_digest
from flash.core.wire import ADAPTER_FILES, OPTIMIZER_FILE, TRAINED_FILE, Assignment


def fetch_inputs(client: WorkerClient, assignment: Assignment, workspace: Workspace) -> None:
    if assignment.package is None:
        workspace.root.mkdir(parents=True, exist_ok=True)
    else:
        client.download(assignment.package, workspace.package)
    workspace.assignment.write_text(assignment.model_dump_json(exclude={"secrets", "hf_token"}), encoding="utf-8")
    resumed = assignment.resume.files if assignment.resume else {}
    for name, digest in resumed.items():
        # A backup's database may name an optimizer state that was replaced before the files were copied.
        with suppress(NotFoundError) if name == OPTIMIZER_FILE else nullcontext():
            client.download(digest, workspace.resume / name)
    adapters = {workspace.init: assignment.init, workspace.teacher: assignment.teacher, workspace.best: assignment.best}
    for folder, checkpoint in adapters.items():
        if checkpoint:
            client.download_checkpoint(checkpoint, folder, [*ADAPTER_FILES, TRAINED_FILE])
    for path, files in assignment.folders.items():
        for name, digest in files.items():
            # The machine's last run may have had the same model.
            file = workspace.model(path) / name
            if not file.is_file() or file_digest(file) != digest:
                client.download(digest, file)
