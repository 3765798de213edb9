"""Finds what calamine reads as empty though it is not: errors, formulas with no saved result, and pictures."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

_ERROR_OR_FORMULA = re.compile(rb"""t=["']e["']|</(?:\w+:)?f>""")


def cell_faults(path: Path, sheet_name: str) -> dict[int, str]:
    """The first fault of each row, by row number."""
    faults: dict[int, str] = {}
    with zipfile.ZipFile(path) as archive:
        member = sheet_members(archive)[sheet_name]
        if not _may_have_faults(archive, member):
            return faults
        number = 0
        with archive.open(member) as stream:
            for _, row in ElementTree.iterparse(stream):
                if row.tag.endswith("}row"):
                    number = int(row.get("r", number + 1))
                    if fault := next(filter(None, map(_fault, row)), None):
                        faults[number] = fault
                    row.clear()
    return faults


def has_pictures(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.startswith("xl/media/") and not name.endswith("/") for name in archive.namelist())


def _fault(cell: ElementTree.Element) -> str | None:
    name = f"cell {cell.get('r')}" if cell.get("r") else "a cell"
    value = cell.findtext("{*}v")
    if cell.get("t") == "e":
        return f"{name} holds the error {value}"
    if not value and cell.get("t") != "str" and cell.find("{*}f") is not None:
        return f"{name} holds a formula with no saved result; open the workbook in Excel and save it"
    return None


def sheet_members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Where in the archive each sheet lies, by its name."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    ids = {sheet.attrib["name"]: value for sheet in sheets for key, value in sheet.items() if key.endswith("}id")}
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.attrib["Target"] for link in links}
    members = {name: targets[link] for name, link in ids.items() if link in targets}
    return {name: member[1:] if member.startswith("/") else f"xl/{member}" for name, member in members.items()}


def member_chunks(archive: zipfile.ZipFile, member: str) -> Iterator[bytes]:
    """No tag is cut in two."""
    rest = b""
    with archive.open(member) as stream:
        while more := stream.read(2**20):
            whole, opening, begun = more.rpartition(b"<")
            if opening:
                yield rest + whole
                rest = b""
            rest += opening + begun
    yield rest


def _may_have_faults(archive: zipfile.ZipFile, member: str) -> bool:
    """A search is many times faster than parsing, and most sheets have neither."""
    with archive.open(member) as stream:
        chunk = b""
        while more := stream.read(2**20):
            chunk = chunk[-32:] + more
            if _ERROR_OR_FORMULA.search(chunk):
                return True
    return False
