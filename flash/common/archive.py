"""Reads and writes tar.gz archives as streams, refusing any that escapes its folder or swells past its limits.

`tarfile` only decodes single headers here. Its own reader takes in a header of any size before a caller can object.
"""

import gzip
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from flash.core.errors import InputError

BLOCK_BYTES = 2**20
LONGEST_NAME = 1024
LONGEST_HEADER = 2**16
# What an archive may spend on headers and padding, for each entry that its limits allow.
OVERHEAD_BYTES = 4096

_PAX_RECORD = re.compile(rb"([0-9]{1,6}) ([^=]+)=")
_EXTENSIONS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_REFUSED_KINDS = {tarfile.SYMTYPE: "a symbolic link", tarfile.LNKTYPE: "a hard link", b"S": "a sparse file"}


class ArchiveLimits(NamedTuple):
    """How large an archive may be, and the words with which a larger one is refused."""

    subject: str
    packed: int
    unpacked: int
    entries: int
    """Files and folders together."""
    advice: str

    def exceeded(self, amount: str) -> InputError:
        return InputError(f"{self.subject} is over its limit of {amount}; {self.advice}")


class ArchiveMember(NamedTuple):
    """A file in an archive. One that was read from an archive has its blocks only until the next is read."""

    name: str
    size: int
    executable: bool
    blocks: Iterator[bytes]

    @classmethod
    def of(cls, name: str, file: Path) -> "ArchiveMember":
        def blocks() -> Iterator[bytes]:
            with file.open("rb") as content:
                while block := content.read(BLOCK_BYTES):
                    yield block

        status = file.stat()
        return cls(name, status.st_size, bool(status.st_mode & 0o100), blocks())


class ArchiveCounter:
    """Counts entries against limits. A folder counts once, whether or not the archive lists it."""

    def __init__(self, limits: ArchiveLimits) -> None:
        self._limits = limits
        self._size = 0
        self._is_folder: dict[str, bool] = {}

    def add(self, name: str, size: int, is_folder: bool = False) -> None:
        if fault := name_fault(name):
            raise InputError(f"{self._limits.subject} holds {name[:200]!r}, which {fault}")
        parents = [(name[: slash.start()], True) for slash in re.finditer("/", name)]
        for path, folder in [*parents, (name, is_folder)]:
            if path in self._is_folder and not (folder and self._is_folder[path]):
                raise InputError(f"{self._limits.subject} holds {path!r} twice")
            self._is_folder[path] = folder
        self._size += size
        if len(self._is_folder) > self._limits.entries:
            raise self._limits.exceeded(f"{self._limits.entries:,} files and folders")
        if self._size > self._limits.unpacked:
            raise self._limits.exceeded(f"{size_text(self._limits.unpacked)} unpacked")


def name_fault(name: str) -> str | None:
    """Why a relative path cannot stand in an archive."""
    parts = name.split("/")
    if name.startswith("/") or ".." in parts:
        return "lies outside its folder"
    if re.search(r"[\x00-\x1f\\\ud800-\udfff]", name):
        return "has a backslash, a control character or bytes that are not UTF-8 in its name"
    if "" in parts or "." in parts:
        return "is not a plain path"
    if len(name.encode()) > LONGEST_NAME or any(len(part.encode()) > 255 for part in parts):
        return "has too long a name"
    return None


def size_text(size: int) -> str:
    """As in `1.5 MiB`."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{round(size / scale, 1):g} {unit}"
    return f"{size} B"


def write_archive(file: IO[bytes], members: Iterable[ArchiveMember], level: int) -> None:
    """No time or owner is written, so the same members give the same tar."""
    with gzip.GzipFile("", "wb", compresslevel=level, fileobj=file, mtime=0) as out:
        for member in members:
            header = tarfile.TarInfo(member.name)
            header.size = member.size
            header.mode = 0o755 if member.executable else 0o644
            out.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
            if sum(map(out.write, member.blocks)) != member.size:
                raise InputError(f"{member.name} changed while it was being packed; try again")
            out.write(bytes(-member.size % tarfile.BLOCKSIZE))
        out.write(bytes(2 * tarfile.BLOCKSIZE))


def read_archive(file: IO[bytes], limits: ArchiveLimits) -> Iterator[ArchiveMember]:
    """Its files, each checked before any of its content is read. Only the end shows that the whole is sound."""
    if file.seekable():  # Whoever passes a stream has checked its size.
        if file.seek(0, 2) > limits.packed:
            raise limits.exceeded(f"{size_text(limits.packed)} compressed")
        file.seek(0)
    stream = _Stream(file, limits)
    tally = ArchiveCounter(limits)
    while header := stream.header():
        if header.type not in (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.DIRTYPE):
            kind = _REFUSED_KINDS.get(header.type, "a device or another special file")
            raise InputError(f"{limits.subject} may hold only files and folders, but {header.name[:200]!r} is {kind}")
        name = re.sub(r"^(\./)+", "", header.name)  # As `tar -C folder .` writes them.
        if not header.isdir():
            tally.add(name, header.size)
            blocks = stream.content(header.size)
            yield ArchiveMember(name, header.size, bool(header.mode & 0o100), blocks)
            for _ in blocks:  # Whatever the caller left unread.
                pass
        elif name.rstrip("/") not in ("", "."):
            tally.add(name.rstrip("/"), 0, is_folder=True)
    stream.finish()


def unpack_archive(archive: Path, root: Path, limits: ArchiveLimits) -> list[str]:
    """Write its files under `root`, replacing none, and return their names."""
    names = []
    with archive.open("rb") as file:
        for member in read_archive(file, limits):
            path = root / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o777 if member.executable else 0o666, exist_ok=False)
            with path.open("wb") as out:
                out.writelines(member.blocks)
            names.append(member.name)
    return names


class _Stream:
    """The tar inside the gzip. All that is not a file's content is charged to one allowance."""

    def __init__(self, file: IO[bytes], limits: ArchiveLimits) -> None:
        self._tar = gzip.GzipFile(fileobj=file, mode="rb")
        self._subject = limits.subject
        self._allowance = limits.entries * OVERHEAD_BYTES

    def header(self) -> tarfile.TarInfo | None:
        """The next entry's header with its extensions applied, or None at the end."""
        extended: dict[bytes, bytes] = {}
        while any(block := self._overhead(tarfile.BLOCKSIZE)):
            try:
                header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            except tarfile.HeaderError as error:
                raise self._damaged(error) from None
            if header.size < 0:
                raise self._damaged("a size is negative")
            if header.type not in _EXTENSIONS:
                return self._apply(extended, header)
            fields = self._extension(header)
            # Other tools would settle these their own way, and so unpack something that was never checked.
            unsettled = fields if header.type == tarfile.XGLTYPE else extended
            if any(key in unsettled for key in fields if key in (b"path", b"size")):
                raise self._damaged("an entry has two names or sizes")
            extended |= fields
        return None

    def content(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, BLOCK_BYTES):
            yield self._exactly(min(BLOCK_BYTES, size - start))
        self._overhead(-size % tarfile.BLOCKSIZE)

    def finish(self) -> None:
        """Reading to the end also checks gzip's checksum."""
        while block := self._read(LONGEST_HEADER):
            self._charge(len(block))
            if block.strip(b"\0"):
                raise self._damaged("there is data after its end")

    def _extension(self, header: tarfile.TarInfo) -> dict[bytes, bytes]:
        if header.size > LONGEST_HEADER:
            raise InputError(f"{self._subject} has a header of more than {size_text(LONGEST_HEADER)}")
        data = self._overhead(header.size + -header.size % tarfile.BLOCKSIZE)[: header.size]
        if header.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
            return {b"path" if header.type == tarfile.GNUTYPE_LONGNAME else b"linkpath": data.rstrip(b"\0")}
        fields = {}
        start = 0
        while start < len(data):
            record = _PAX_RECORD.match(data, start)
            end = start + int(record[1]) if record else start
            if not record or end <= record.end():
                raise self._damaged("an extended header is malformed")
            fields[record[2]] = data[record.end() : end - 1]
            start = end
        return fields

    def _apply(self, extended: dict[bytes, bytes], header: tarfile.TarInfo) -> tarfile.TarInfo:
        if b"path" in extended:
            header.name = extended[b"path"].decode(errors="surrogateescape")
        if b"size" in extended:
            if not re.fullmatch(rb"[0-9]{1,30}", extended[b"size"]):
                raise self._damaged("a size is not a number")
            header.size = int(extended[b"size"])
        if any(key.startswith(b"GNU.sparse") for key in extended):
            header.type = tarfile.GNUTYPE_SPARSE
        if header.isdir() and header.size:
            raise self._damaged("a folder has content")
        return header

    def _overhead(self, size: int) -> bytes:
        self._charge(size)
        return self._exactly(size)

    def _charge(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise InputError(f"{self._subject} holds far more headers or padding than its files need")

    def _exactly(self, size: int) -> bytes:
        data = self._read(size)
        if len(data) < size:
            raise self._damaged("it ends too soon")
        return data

    def _read(self, size: int) -> bytes:
        try:
            return self._tar.read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> InputError:
        return InputError(f"{self._subject} is not a sound tar.gz: {cause}")
