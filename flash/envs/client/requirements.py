"""Installs an environment's own libraries into a folder that only its processes see."""

import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from flash.common.settings import load_settings
from flash.core.errors import FlashError, InputError

INSTALL_SECONDS = 1200
SDK = "freesolo>=0.4.2,<0.5"
_IMPORTS_SDK = re.compile(rb"^\s*(?:from|import)\s+freesolo\b", re.MULTILINE)


def install(requirements: Sequence[str], code: Path) -> Path | None:
    """Install the requirements, once for each list on a machine, and return the folder that holds them."""
    wanted = sorted({*requirements, *([SDK] if _lacks_sdk(requirements, code) else [])})
    if not wanted:
        return None
    name = hashlib.sha256(repr((wanted, sysconfig.get_config_var("SOABI"))).encode()).hexdigest()[:16]
    data_dir = load_settings().data_dir
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = data_dir / "pip" / name
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = folder.with_suffix(".new")
            shutil.rmtree(draft, ignore_errors=True)
            _pip(wanted, draft)
            draft.rename(folder)
    return folder


def _lacks_sdk(requirements: Sequence[str], code: Path) -> bool:
    """Freesolo's platform has its SDK installed, so environments written for it do not ask for it."""
    if find_spec("freesolo") or any(re.match(r"freesolo(?![\w.-])", line, re.IGNORECASE) for line in requirements):
        return False
    return any(_IMPORTS_SDK.search(file.read_bytes()) for file in code.rglob("*.py"))


def _pip(requirements: list[str], target: Path) -> None:
    target.mkdir()
    options = ["--quiet", "--no-input", "--disable-pip-version-check", "--no-user", "--target", str(target)]
    command = [sys.executable, "-P", "-m", "pip", "install", *options, "--", *requirements]
    listed = ", ".join(requirements)
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=INSTALL_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise FlashError(f"environment.pip: installing {listed} took over {INSTALL_SECONDS // 60} minutes") from None
    if done.returncode:
        cause = "\n".join(line[:300] for line in done.stderr.strip().splitlines()[-6:])
        raise InputError(f"environment.pip: {listed} could not be installed:\n{cause}")
