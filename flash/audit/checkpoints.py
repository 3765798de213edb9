"""Whether each checkpoint is whole, is the one of its step, and is what later attempts went on from."""

import json
from collections.abc import Iterator
from contextlib import suppress

from flash.audit.bundle import LEFT_OUT, AuditBundle, BundlePart
from flash.audit.findings import AuditCheck, failed, passed_unless, some_of, unchecked
from flash.core.audit_record import RECORD_FILE, Inputs, SavedAdapter, Update, read_record, tensor_digests
from flash.core.errors import InputError
from flash.core.ids import file_digest
from flash.core.wire import ADAPTER_FILES
from flash.core.wording import counted

NAME, WEIGHTS = "checkpoints", ADAPTER_FILES[1]


def check_checkpoints(bundle: AuditBundle) -> list[AuditCheck]:
    found = [check for part in bundle.parts for check in _files(bundle, part)]
    kept = list(bundle.entries(SavedAdapter))
    for earlier, part in zip([None, *bundle.checkpoints], bundle.checkpoints, strict=False):
        found += [*_identity(bundle, part, kept), *_steps(bundle, part, earlier.step or 0 if earlier else 0)]
    found += _sources(bundle)
    if bundle.records and (old := [part.name for part in bundle.checkpoints if RECORD_FILE not in part.files]):
        found.append(unchecked(NAME, f"no record was kept of the steps up to {some_of(old)}"))
    whole = sum(WEIGHTS in part.files for part in bundle.checkpoints)
    return passed_unless(found, NAME, f"{counted(whole, 'checkpoint')}, each whole and of its own step")


def _files(bundle: AuditBundle, part: BundlePart) -> Iterator[AuditCheck]:
    for name, digest in part.files.items():
        if name == LEFT_OUT:
            continue
        if not (part.folder / name).is_file():
            yield failed(NAME, f"{part.name}/{name} is missing")
        elif (found := file_digest(part.folder / name)) != digest:
            twin = next((other.name for other in bundle.parts if other.files.get(name) == found), None)
            if not twin:
                yield failed(NAME, f"{part.name}/{name} is not the file that was saved")
            elif name == WEIGHTS or WEIGHTS not in part.files or _is_intact(part, WEIGHTS):  # Else that tells enough.
                yield failed(NAME, f"{part.name}/{name} is that of {twin}")
        elif name == RECORD_FILE and part.name not in bundle.records:
            try:
                read_record(part.folder / name)
            except InputError as error:
                yield failed(NAME, f"{part.name}/{error}")


def _is_intact(part: BundlePart, name: str) -> bool:
    return (part.folder / name).is_file() and file_digest(part.folder / name) == part.files[name]


def _identity(bundle: AuditBundle, part: BundlePart, kept: list[SavedAdapter]) -> Iterator[AuditCheck]:
    """By the trainer's own word, and not by the server's list of files."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (step := json.loads((part.folder / "state.json").read_bytes())["step"]) != part.step:
            yield failed(NAME, f"{part.name} is swapped: it holds the state of step {step}")
    own = next((one.tensors for one in kept if one.step == part.step), None)
    if own is None or not (part.folder / WEIGHTS).is_file():
        return
    try:
        tensors = tensor_digests(part.folder / WEIGHTS)
    except InputError as error:
        yield failed(NAME, f"{part.name}/{error}")
        return
    if tensors == own:
        return
    if twin := next((one.step for one in kept if one.tensors == tensors), None):
        yield failed(NAME, f"{part.name} is swapped: it holds the adapter of step {twin}")
    else:
        changed = sorted(name for name in own.keys() | tensors.keys() if own.get(name) != tensors.get(name))
        yield failed(
            NAME, f"in {part.name}, {counted(len(changed), 'tensor')} changed after saving: {some_of(changed)}"
        )


def _steps(bundle: AuditBundle, part: BundlePart, after: int) -> Iterator[AuditCheck]:
    steps = [entry.step for entry in bundle.records.get(part.name, ()) if isinstance(entry, Update)]
    last = part.step or 0
    if part.name in bundle.records and (len(steps) != last - after or steps != list(range(after + 1, last + 1))):
        told = f"steps {steps[0]} to {steps[-1]}" if steps else "no step"
        yield failed(NAME, f"the record in {part.name} is of {told}, and should be of {after + 1} to {last}")


def _sources(bundle: AuditBundle) -> Iterator[AuditCheck]:
    index, saved = bundle.index, {one.step: one for one in bundle.index.checkpoints}
    for one in bundle.entries(Inputs):
        for role, source in (("resume", saved.get(one.from_step)), ("init", index.init), ("teacher", index.teacher)):
            if source and WEIGHTS in source.files and one.adapters.get(role) != source.files[WEIGHTS]:
                yield failed(NAME, f"at {bundle.when(one)}, the trainer had another adapter in place of {source.id}")
    if (
        index.init
        and WEIGHTS in index.init.files
        and not _is_intact(BundlePart(bundle.init, index.init.files), WEIGHTS)
    ):
        yield failed(NAME, f"init/{WEIGHTS} is not the adapter of {index.init.id}")
