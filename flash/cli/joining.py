"""`flash worker join`: the checks before joining, and a clean leave after it."""

import contextlib
import hashlib
import os
import re
import signal
import socket
import time
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from flash import __version__
from flash.cli import console
from flash.cli.embedded import portable_environment
from flash.cli.machine_checks import check_data_folder, check_training, describe
from flash.cli.member import PoolMember
from flash.core.errors import FlashError, NotFoundError
from flash.core.settings import Settings, load_settings
from flash.providers.cards import Card, host_memory_gib
from flash.providers.pool_wire import MEMBER_NAME, Joining

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def take_runs(url: str, name: str | None, hourly_usd: float) -> None:
    settings, name = load_settings(), socket.gethostname().partition(".")[0] if name is None else name
    _check_arguments(url, name, hourly_usd)
    if not settings.api_key:
        raise FlashError("set FLASH_API_KEY to the plane's key")
    os.environ.update(portable_environment())  # Each worker has a working folder of its own.
    cards, folder = _usable_cards(settings), settings.data_dir / "pool" / name
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", blocking=False):
            joining = Joining(
                name=name,
                identity=_identity(folder, cards),
                version=__version__,
                cards=cards,
                memory_gib=host_memory_gib(),
                cpu_runs=settings.local_runs,
                hourly_usd=hourly_usd,
            )
            _be_member(PoolMember(url, settings.api_key, joining, folder, _say), url, joining)
    except Timeout:
        raise FlashError(f"`flash worker join` is already running on this machine as `{name}`") from None


def _be_member(member: PoolMember, url: str, joining: Joining) -> None:
    try:
        member.join()
    except (NotFoundError, ValueError, TypeError):
        raise FlashError(f"{url} is not a Flash plane with a pool; give its address without a path") from None
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for number in _SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    signal.signal(number, signal.default_int_handler)
            _say(f"Joined {url} as {joining.name}, with {describe(joining.cards)}. Ctrl-C leaves.")
            member.serve()
    finally:
        for number in _SIGNALS:  # A second Ctrl-C must not leave workers behind.
            signal.signal(number, signal.SIG_IGN)
        member.leave()
    _say("Left the pool. Unfinished runs go on from their last checkpoints when a machine is free.")


def _check_arguments(url: str, name: str, hourly_usd: float) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
        raise FlashError("URL must be the plane's address and no more, as in https://flash.example.com")
    if not re.fullmatch(MEMBER_NAME, name):
        raise FlashError(f"`{name}` cannot be a name; give a --name of up to 63 letters, digits, `.`, `_` and `-`")
    if not 0 <= hourly_usd <= 10**6:
        raise FlashError("--hourly-usd must be from 0 to 1,000,000")
    if parts.scheme == "http" and parts.hostname not in ("127.0.0.1", "localhost", "::1"):
        console.warn("over http, the key and the runs' secrets travel unencrypted")


def _usable_cards(settings: Settings) -> list[Card]:
    cards, checks = check_training(settings.device)
    checks.append(check_data_folder(settings.data_dir))
    if failed := [f"{one.subject}: {one.detail}; {one.advice}" for one in checks if one.status == "failed"]:
        raise FlashError("\n  ".join(["this machine cannot take runs:", *failed]))
    return cards


def _identity(folder: Path, cards: list[Card]) -> str:
    """With the cards in it, copies of one disk image still differ."""
    if not (file := folder / "identity").exists():
        file.write_text(uuid.uuid4().hex)
    return hashlib.sha256(repr((file.read_text(), [card.uuid for card in cards])).encode()).hexdigest()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed, and the workers must still be ended.
        console.note(f"{time.strftime('%b %d %H:%M:%S')} {text}")
