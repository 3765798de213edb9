"""Measures a workbook's shared strings before it is read. calamine copies one for every cell that names it."""

import re
import zipfile
from array import array
from collections.abc import Iterable, Iterator

import numpy

from flash.data.readers.data_file import DataFile
from flash.data.readers.repetition import Repetition
from flash.data.readers.xlsx.cell_errors import member_chunks

_STRING = re.compile(rb"<(?:\w+:)?si[\s/>]")
_REFERENCE = re.compile(rb"""\st=["']s["'][^<>]*>\s*(?:<[^<>]*>[^<>]*){0,2}?<(?:\w+:)?v[^<>]*>\s*(\d{1,9})""")
# With strings no longer than this, a sheet's own XML is most of its size.
_HARMLESS_BYTES = 256


def count_shared_strings(file: DataFile, archive: zipfile.ZipFile, sheets: Iterable[str]) -> None:
    """Once for each cell of those members that holds one."""
    lengths = _string_lengths(archive)
    if lengths.max(initial=0) <= _HARMLESS_BYTES:
        return
    repetition = Repetition(file)
    for sheet in sheets:
        for numbers in _references(member_chunks(archive, sheet)):
            repetition.add(lengths[numbers[numbers < len(lengths)]])


def _string_lengths(archive: zipfile.ZipFile) -> numpy.ndarray:
    """In bytes, with their markup."""
    starts = array("q")
    read = 0
    for member in archive.namelist():
        if member.lower() == "xl/sharedstrings.xml":
            for chunk in member_chunks(archive, member):
                starts.extend(read + found.start() for found in _STRING.finditer(chunk))
                read += len(chunk)
    return numpy.diff(starts, append=read)


def _references(chunks: Iterable[bytes]) -> Iterator[numpy.ndarray]:
    """A cell that the end of a chunk cuts in two is missed, which is one in thousands."""
    for chunk in chunks:
        yield numpy.fromiter(map(int, _REFERENCE.findall(chunk)), int)
