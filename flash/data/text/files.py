"""Tells a dataset of documents from one of rows, and names its files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from flash.core.errors import InputError
from flash.core.wording import counted
from flash.data.location import SourceLocation, first_few
from flash.data.private_documents import private_documents, private_lines
from flash.data.readers import is_data_file
from flash.data.readers.document_file import TEXT_FIELD, is_about_the_data, is_document
from flash.data.sources import AllPrivateError, data_files, visible_files
from flash.spec.algorithms import ALGORITHMS
from flash.spec.schema import EnvironmentSpec, RunSpec
from flash.spec.validation import text_problems


def with_documents(spec: RunSpec) -> RunSpec:
    """The spec with `environment.text` set if its dataset is documents. From there on, that key alone says so."""
    return spec.model_copy(update={"environment": with_text_key(spec.environment, spec.algorithm, spec.thinking)})


def with_text_key(environment: EnvironmentSpec, algorithm: str | None, thinking: bool = False) -> EnvironmentSpec:
    """The same for its table. Without an algorithm, a `.txt` file is what it is for OPD: one input a line."""
    dataset = environment.dataset
    if environment.text or environment.id or not dataset or not _names_documents(dataset):
        return environment
    if not (algorithm and ALGORITHMS[algorithm].trains_raw_text) and _names_rows(dataset):
        return environment
    marked = environment.model_copy(update={"text": TEXT_FIELD})
    if problems := [f"{key}: {message}" for key, message in text_problems(marked, algorithm or "sft", thinking)]:
        raise InputError("\n".join([f"{dataset} is read as raw text, since it has only documents", *problems]))
    return marked


def document_names(files: Sequence[Path]) -> dict[Path, str]:
    """Of the documents among these files, each one's path below the folder that they share."""
    documents = [file.absolute() for file in files if is_document(file)]
    if not documents:
        return {}
    shared = os.path.commonpath([file.parent for file in documents])
    return {file: file.absolute().relative_to(shared).as_posix() for file in files if is_document(file)}


def unread_files(environment: EnvironmentSpec, algorithm: str | None) -> Iterator[str]:
    """Warnings about what a local folder or glob of documents holds, and the run does not read."""
    if environment.id or not ALGORITHMS[algorithm or "sft"].trains_raw_text:
        return
    references = {"train": environment.dataset, "eval": environment.eval_dataset}
    local = {split: name for split, name in references.items() if name and not name.startswith("hf://")}
    read: set[Path] = set()
    for split, reference in local.items():
        with suppress(InputError):  # It is reported when the files are packed.
            read.update(data_files(reference, split, documents=bool(environment.text)))
    for reference in dict.fromkeys(local.values()):
        files = visible_files(reference)
        private = private_documents(reference, files) if environment.text else {}
        yield from private_lines(reference, private)
        files = [file for file in files if file not in private]
        documents = [file for file in files if is_document(file) and not is_about_the_data(file.name)]
        others = [file for file in files if not is_document(file)]
        reasons: dict[str, list[Path]] = {}
        if environment.text and all(map(is_document, read.intersection(files))) and read.intersection(files):
            reasons["only .txt and .md files are documents"] = others
            reasons["the names are those of another split, which eval_dataset can name"] = documents
        elif environment.text or len(documents) > len(others):
            reasons["documents beside data files are read only through a glob such as **/*.md"] = documents
        for why, some in reasons.items():
            if unread := [SourceLocation(file.name) for file in some if file not in read]:
                yield f"{counted(len(unread), 'file')} of {reference} left out, since {why}: {first_few(unread)}"


def _names_documents(dataset: str) -> bool:
    """The Hub is not asked: there, the address must show it."""
    if dataset.startswith("hf://"):
        return is_document(dataset)
    try:
        return all(map(is_document, data_files(dataset, "train", documents=True)))
    except AllPrivateError:  # Read as rows, they would ship after all.
        return True
    except InputError:  # It is reported when the files are packed.
        return False


def _names_rows(dataset: str) -> bool:
    if dataset.startswith("hf://"):
        return is_data_file(Path(dataset))
    try:
        return all(map(is_data_file, data_files(dataset, "train")))
    except InputError:
        return False
