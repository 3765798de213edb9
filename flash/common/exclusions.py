"""Which of a folder's files stay on the user's machine, and why. docs/reference/packaging.md gives the rules."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from flash.common.archive import name_fault
from flash.common.gitignore import GitIgnore
from flash.common.package_contents import ALLOW_LIST, parse_allow_list
from flash.common.settings import load_settings

SHOWN_NAMES = 8
IGNORED = "git ignores it"
_HOUSEKEEPING = "git's or Python's own"
_SECRET = "looks like a secret"
_SECRET_FOLDERS = ("secrets", "credentials")
_SECRET_FILES = (
    *("*.env", "*.env.*", "*.pem", "*.key", "*.pfx", "*.p12", "credentials*", "secrets", "secrets.*"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
)


def allowed_in(root: Path) -> set[str]:
    """The paths that the folder's ALLOW_LIST lets ship, with that file itself."""
    listing = root / ALLOW_LIST
    return {ALLOW_LIST, *parse_allow_list(listing.read_bytes())} if listing.is_file() else set()


def left_out_lines(left_out: Mapping[str, str]) -> Iterator[str]:
    """A line for each reason, with the first names."""
    by_reason = defaultdict(list)
    for name, reason in left_out.items():
        if reason != _HOUSEKEEPING:
            by_reason[reason].append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - SHOWN_NAMES:,} more" if len(names) > SHOWN_NAMES else ""
        yield f"Left out ({reason}): {', '.join(names[:SHOWN_NAMES])}{more}"


class Walk:
    """Goes through the files under `root` that may ship, and notes the others in `left_out`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.data_dir = load_settings().data_dir
        self.left_out: dict[str, str] = {}
        self._allowed = allowed_in(root)

    def files(self, path: Path, imported: bool = False, ignored: GitIgnore | None = None) -> Iterator[Path]:
        if not path.is_symlink() and not path.exists():
            return
        reason = self.reason_against(path, imported)
        if not reason and ignored and path in ignored:
            reason = IGNORED
        if reason:
            self.left_out[path.relative_to(self._root).as_posix()] = reason
        elif path.is_dir():
            for child in path.iterdir():
                yield from self.files(child, imported, ignored)
        else:
            yield path

    def reason_against(self, path: Path, imported: bool) -> str | None:
        relative = path.relative_to(self._root)
        name = path.name.lower()
        if path.is_symlink():
            return "symbolic link"
        if fault := name_fault(relative.as_posix()):
            return fault
        if name in ("__pycache__", ".git", ".gitignore"):
            return _HOUSEKEEPING
        if path.is_dir():
            reason = self._reason_against_folder(path, imported)
        elif not path.is_file():
            reason = "not a regular file"
        elif relative.as_posix() in self._allowed:
            return None
        else:
            # Of an imported package called `secrets`, the code ships, but not what lies beside the code.
            among_secrets = any(part.lower() in _SECRET_FOLDERS for part in relative.parent.parts)
            secret = among_secrets or any(fnmatchcase(name, pattern) for pattern in _SECRET_FILES)
            reason = _SECRET if secret and path.suffix != ".py" else None
        return reason or ("hidden, so it may hold secrets" if name.startswith(".") else None)

    def _reason_against_folder(self, folder: Path, imported: bool) -> str | None:
        if folder == self.data_dir or (folder / "flash.db").is_file():
            return "Flash's own data"
        by_name = folder.name in ("venv", "node_modules") and not (folder / "__init__.py").is_file()
        if by_name or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir():
            return "installed packages"
        return _SECRET if folder.name.lower() in _SECRET_FOLDERS and not imported else None
