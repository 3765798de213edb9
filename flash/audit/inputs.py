"""Whether every attempt and phase had the run's own spec, environment, model and tokenizer."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from flash.audit.bundle import AuditBundle
from flash.audit.findings import INPUT_CHECKS, AuditCheck, failed, passed_unless, some_of, unchecked
from flash.chat.model_source import ModelSource
from flash.common.archive import read_archive
from flash.common.package_contents import CODE, PACKAGE_LIMITS
from flash.core.audit_record import Inputs, spec_digest
from flash.core.errors import InputError
from flash.core.ids import Manifest, file_digest
from flash.core.wording import counted
from flash.train.checkpoints.fingerprints import THREADS, files_of, folder_of

NO_RECORD = "the run's audit record is missing or cannot be read"
NO_MODEL = "the model is not on this machine; name a copy with --model DIR"
_TOKENIZER = ("*token*", "chat_template.*", "vocab.*", "merges.txt", "*.model", "tekken.json")


def check_inputs(bundle: AuditBundle, model: Path | None) -> Iterator[AuditCheck]:
    """The checks `spec`, `environment`, `model`, `tokenizer` and `teacher`."""
    # Each of an attempt's records repeats its set-up.
    phases = list({one.model_dump_json(): one for one in bundle.entries(Inputs)}.values())
    if not phases:
        yield from (unchecked(name, NO_RECORD) for name in INPUT_CHECKS)
        return
    everywhere = f"in all {counted(len(phases), 'phase')}"
    yield from passed_unless(_spec(bundle, phases), "spec", f"the submitted one, {everywhere} of the run")
    yield from _environment(bundle, phases, everywhere)
    for name in ("model", "tokenizer"):
        own = [(bundle.when(one), _only(one.model, name)) for one in phases]
        yield from _files(name, own, model, NO_MODEL, everywhere)
    if model and phases[0].model and Path(bundle.spec.model).is_absolute():  # The hub's cache may hold unread ones.
        for file in files_of(ModelSource(str(model), trust_remote_code=bundle.spec.trust_remote_code)):
            if file.name not in phases[0].model:
                yield failed(_part_of(file.name), f"{file} would be loaded, and the run did not have it")
    if bundle.spec.train.teacher_url:
        yield unchecked("teacher", "its weights are behind an API")
    elif bundle.spec.train.teacher_model:
        source = ModelSource.of_teacher(bundle.spec, bundle.index.teacher)
        folder = model if source and source.name == bundle.spec.model else source and folder_of(source)
        folder = folder if folder and all((folder / name).exists() for name in phases[0].teacher) else None
        own = [(bundle.when(one), one.teacher) for one in phases]
        yield from _files("teacher", own, folder, "the teacher is not on this machine", everywhere)


def _spec(bundle: AuditBundle, phases: list[Inputs]) -> Iterator[AuditCheck]:
    for one in phases:
        if one.run != bundle.run.id:
            yield failed("spec", f"the record is that of another run, {one.run}")
        elif one.spec != spec_digest(bundle.run.spec):
            yield failed("spec", f"at {bundle.when(one)}, the trainer had another spec than the run's")
            return


def _environment(bundle: AuditBundle, phases: list[Inputs], everywhere: str) -> list[AuditCheck]:
    if not bundle.package.is_file():
        return [unchecked("environment", "its package is not in the bundle")]
    digest = file_digest(bundle.package)
    if other := next((one for one in phases if one.package != digest or one.package != bundle.run.package), None):
        return [failed("environment", f"its package of data and code is not the one read at {bundle.when(other)}")]
    try:
        code = _code_of(bundle.package)
    except InputError as error:
        return [failed("environment", str(error))]
    for one in phases:
        if changed := [name for name in code if one.code.get(name) != code[name]]:
            return [failed("environment", f"{some_of(changed)} had changed on the machine by {bundle.when(one)}")]
    loaded = [one for one in phases if one.rows]
    for one in loaded:
        if parts := [part for part, digest in one.rows.items() if digest != loaded[0].rows.get(part)]:
            return [failed("environment", f"it gave other {' and '.join(parts)} at {bundle.when(one)}")]
    return passed_unless([], "environment", f"the same data and code {everywhere} as were submitted")


def _code_of(package: Path) -> Manifest:
    digests = {}
    with package.open("rb") as file:
        for member in read_archive(file, PACKAGE_LIMITS):
            if member.name.startswith(f"{CODE}/") and member.name.endswith(".py"):
                digests[member.name.removeprefix(f"{CODE}/")] = hashlib.sha256(b"".join(member.blocks)).hexdigest()
    return digests


def _files(
    name: str, recorded: list[tuple[str, Manifest]], folder: Path | None, absent: str, everywhere: str
) -> list[AuditCheck]:
    began, first = recorded[0]
    if not first:
        return [unchecked(name, "its files were not recorded, since their folder has an unusual layout")]
    found = []
    for when, files in recorded:
        # Another machine's cache of the hub may hold more of them, which were not read.
        if changed := sorted(one for one in first.keys() & files.keys() if first[one] != files[one]):
            found.append(failed(name, f"{some_of(changed)} changed between {began} and {when}"))
            break
    same = f"{counted(len(first), 'file')}, the same {everywhere}"
    if not folder:
        return passed_unless([*found, unchecked(name, f"their files were not hashed again: {absent}")], name, same)
    present = [one for one in first if (folder / one).is_file()]
    with ThreadPoolExecutor(THREADS) as threads:
        now = dict(zip(present, threads.map(file_digest, [folder / one for one in present]), strict=True))
    found += [failed(name, f"{folder / one} is missing") for one in first if one not in now]
    found += [failed(name, f"{folder / x} is not the file that the run read") for x in now if now[x] != first[x]]
    return passed_unless(found, name, f"{same} and here")


def _only(files: Manifest, part: str) -> Manifest:
    return {name: digest for name, digest in files.items() if _part_of(name) == part}


def _part_of(name: str) -> str:
    return "tokenizer" if any(fnmatchcase(name, pattern) for pattern in _TOKENIZER) else "model"
