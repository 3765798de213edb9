"""Whether each checkpoint is whole, is the one of its step, and is what later attempts went on from."""

import json
from collections.abc import Iterator
from contextlib import suppress

from flash.audit.bundle import WEIGHTS, AuditBundle, BundlePart
from flash.audit.findings import AuditCheck, failed, passed_unless, some_of
from flash.core.audit_record import RECORD_FILE, Inputs, SavedAdapter, Update, read_record, tensor_digests
from flash.core.errors import InputError
from flash.core.ids import file_digest
from flash.core.wire import OPTIMIZER_FILE
from flash.core.wording import counted

NAME = "checkpoints"


def check_checkpoints(bundle: AuditBundle) -> list[AuditCheck]:
    """The check `checkpoints`."""
    found = [check for part in bundle.parts for check in _files(bundle, part)]
    saved = list(bundle.entries(SavedAdapter))
    after = 0
    for part in bundle.checkpoints:
        found += [*_identity(part, saved), *_steps(bundle, part, after)]
        after = part.step
    found += _sources(bundle)
    whole = sum(WEIGHTS in part.files for part in bundle.checkpoints)
    return passed_unless(found, NAME, f"{counted(whole, 'checkpoint')}, each whole and of its own step")


def _files(bundle: AuditBundle, part: BundlePart) -> Iterator[AuditCheck]:
    if part.step and RECORD_FILE not in part.files:
        yield failed(NAME, f"{part.name} was stored without its {RECORD_FILE}")
    for name, digest in part.files.items():
        if name == OPTIMIZER_FILE:
            continue
        if not (part.folder / name).is_file():
            yield failed(NAME, f"{part.name}/{name} is missing")
            continue
        found = file_digest(part.folder / name)
        if found != digest:
            owner = next((other.name for other in bundle.parts if other.files.get(name) == found), None)
            if not owner:
                yield failed(NAME, f"{part.name}/{name} is not the file that was saved")
            elif name == WEIGHTS or WEIGHTS not in part.files or part.is_intact(WEIGHTS):  # Else that says enough.
                yield failed(NAME, f"{part.name}/{name} is that of {owner}")
        elif name == RECORD_FILE and part.name not in bundle.records:
            try:
                read_record(part.folder / name)
            except InputError as error:
                yield failed(NAME, f"{part.name}/{error}")


def _identity(part: BundlePart, saved: list[SavedAdapter]) -> Iterator[AuditCheck]:
    """By the trainer's own word, and not by the server's list of files."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        step = json.loads((part.folder / "state.json").read_bytes())["step"]
        if step != part.step:
            yield failed(NAME, f"{part.name} is swapped: it holds the state of step {step}")
    own = next((one.tensors for one in saved if one.step == part.step), None)
    if own is None or not (part.folder / WEIGHTS).is_file():
        return
    try:
        tensors = tensor_digests(part.folder / WEIGHTS)
    except InputError as error:
        yield failed(NAME, f"{part.name}/{error}")
        return
    if tensors == own:
        return
    if owner := next((one.step for one in saved if one.tensors == tensors), None):
        yield failed(NAME, f"{part.name} is swapped: it holds the adapter of step {owner}")
    else:
        changed = sorted(name for name in own.keys() | tensors.keys() if own.get(name) != tensors.get(name))
        count = counted(len(changed), "tensor")
        yield failed(NAME, f"in {part.name}, {count} changed after saving: {some_of(changed)}")


def _steps(bundle: AuditBundle, part: BundlePart, after: int) -> Iterator[AuditCheck]:
    steps = [entry.step for entry in bundle.records.get(part.name, ()) if isinstance(entry, Update)]
    wanted = range(after + 1, part.step + 1)
    if part.name in bundle.records and (len(steps) != part.step - after or steps != list(wanted)):
        held = f"steps {steps[0]} to {steps[-1]}" if steps else "no step"
        yield failed(NAME, f"the record in {part.name} is of {held}, and should be of {after + 1} to {part.step}")


def _sources(bundle: AuditBundle) -> Iterator[AuditCheck]:
    index = bundle.index
    saved = {one.step: one for one in index.checkpoints}
    for one in bundle.entries(Inputs):
        for role, source in (("resume", saved.get(one.from_step)), ("init", index.init), ("teacher", index.teacher)):
            if source and WEIGHTS in source.files and one.adapters.get(role) != source.files[WEIGHTS]:
                yield failed(NAME, f"at {bundle.when(one)}, the trainer had another adapter in place of {source.id}")
    if index.init and WEIGHTS in index.init.files and not BundlePart(bundle.init, index.init.files).is_intact(WEIGHTS):
        yield failed(NAME, f"init/{WEIGHTS} is not the adapter of {index.init.id}")
