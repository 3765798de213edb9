"""Gathers what a run needs from the user's machine, and from environments that were pushed."""

import json
from pathlib import Path

from flash.chat.template_source import with_template_text
from flash.cli.connection import connect
from flash.cli.output import console
from flash.cli.output.environments import show_left_out
from flash.client.packing import spec_to_pack
from flash.common.archive import unpack_archive
from flash.common.package_contents import ENTRY_NOTE, ENVIRONMENT_LIMITS
from flash.common.secrets import find_secrets
from flash.common.workspace import Workspace
from flash.core.adapter_config import PeftLora
from flash.core.errors import InputError, NotFoundError
from flash.core.ids import is_local, short_id
from flash.core.wire import ADAPTER_FILES, TRAINED_FILE, EnvironmentVersion
from flash.data.text.files import unread_files
from flash.envs.packaging.package import pack, pack_environment
from flash.envs.packaging.selection import Selection, select_files
from flash.spec.lineage import Lineage, trace_lineage
from flash.spec.loading import locate_environment
from flash.spec.schema import RunSpec
from flash.spec.validation import with_environment


def resolve_environment(reference: str, scratch: Path) -> Selection:
    """The files of a local environment where they are, or those of a pushed one, unpacked under `scratch`."""
    reference = locate_environment(reference, [Path.cwd()])
    if is_local(reference):
        return select_files(Path(reference))
    return fetch_environment(_find_pushed(reference), scratch)


def fetch_environment(environment: EnvironmentVersion, scratch: Path) -> Selection:
    """Downloads a pushed environment, and unpacks it under `scratch`."""
    archive = scratch / "pulled.tar.gz"
    root = scratch / "pulled" / environment.id
    connect().download_environment(environment, archive)
    names = unpack_archive(archive, root, ENVIRONMENT_LIMITS)
    return Selection(root, environment.entry, sorted(name for name in names if name != ENTRY_NOTE))


def fetch_lineage(spec: RunSpec, workspace: Workspace) -> Lineage:
    """Pin the earlier runs that a spec names, read its chat template, and fetch what checking it needs of them."""
    lineage = trace_lineage(with_template_text(spec), lambda reference: connect().checkpoint(reference))
    for checkpoint, folder in ((lineage.init, workspace.init), (lineage.teacher, workspace.teacher)):
        if checkpoint:
            connect().download_checkpoint(checkpoint, folder, [TRAINED_FILE, ADAPTER_FILES[0]])
    return lineage


def gather_inputs(spec: RunSpec, workspace: Workspace, spec_folder: Path) -> RunSpec:
    """Write the run's package and secrets into `workspace`, pushing nothing. A pushed id comes back pinned."""
    workspace.write_secrets(find_secrets(spec.environment.secrets, [Path.cwd(), spec_folder]))
    spec, adapter = spec_to_pack(spec)
    if adapter:
        workspace.init.mkdir()
        (workspace.init / ADAPTER_FILES[0]).write_text(json.dumps(PeftLora.read(adapter[0].parent).outline()))
    reference = spec.environment.id
    try:
        if reference and is_local(reference):
            selection = select_files(Path(reference))
            show_left_out(selection.left_out)
            pack_environment(selection, workspace.code)
        elif reference:
            environment = _find_pushed(reference)
            console.note(f"Using the pushed environment {short_id(environment.pinned)}")
            connect().download_environment(environment, workspace.code)
            spec = with_environment(spec, environment.pinned)
    except InputError as error:
        raise InputError(f"environment.id: {error}") from None
    console.warn(*unread_files(spec.environment, spec.algorithm))
    pack(spec.environment, workspace.package, workspace.code if reference else None, adapter)
    return spec


def _find_pushed(reference: str) -> EnvironmentVersion:
    try:
        return connect().environment(reference)
    except NotFoundError as error:
        raise InputError(str(error) if "@" in reference else f"there is no folder `{reference}`, and {error}") from None
