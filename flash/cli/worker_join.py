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

from filelock import FileLock, Timeout

from flash import __version__
from flash.cli.connection import warn_if_unencrypted
from flash.cli.output import console
from flash.cli.output.checks import label_of
from flash.cli.output.machines import describe_gpus
from flash.cli.preflight.machine import check_data_folder, check_training
from flash.client.embedded_server import portable_environment
from flash.client.login import is_server_url
from flash.common.interfaces import interface_with
from flash.common.settings import Settings, load_settings
from flash.core.accounts import OPERATORS
from flash.core.errors import FlashError, ForbiddenError, NotFoundError, RefusedError
from flash.core.gang import require_private
from flash.providers.host.gpus import InstalledGpu, host_memory_gib
from flash.providers.host.isolation import PRIVATE_FOLDER, can_hide_files, hide_process
from flash.providers.pool_protocol import MEMBER_NAME, JoinRequest
from flash.worker.pool.agent import PoolAgent
from flash.worker.pool.keys import drop_saved_key, log_out_of, save_key, take_keys

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KEY_NEEDED = f"a member key, or an admin key of the server's operators (the organisation `{OPERATORS}`)"


def take_runs(
    url: str, name: str | None, hourly_usd: float, gang_address: str | None, allow_no_isolation: bool
) -> None:
    """Joins the server's pool, and trains for it until a signal comes."""
    hide_process()
    name = socket.gethostname().partition(".")[0] if name is None else name
    _check_arguments(url, name, hourly_usd)
    if gang_address is not None:
        _check_gang_address(gang_address)
    folder = load_settings().data_dir / "pool" / name
    keys = take_keys(url, folder)
    if not keys:
        raise FlashError(f"set FLASH_API_KEY to {_KEY_NEEDED}")
    settings = load_settings()  # Only now, so that they hold no key.
    os.environ.update(portable_environment())  # Each worker has a working folder of its own.
    gpus = _usable_gpus(settings)
    if not (can_hide_files() or allow_no_isolation):
        raise FlashError(
            "without Landlock (Linux 5.19), any organisation's run could read other runs and all your files. "
            "If you trust everyone who trains on that server, add --allow-no-isolation"
        )
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    os.environ[PRIVATE_FOLDER] = str(settings.data_dir)
    try:
        with FileLock(folder / "lock", blocking=False):
            joining = JoinRequest(
                name=name,
                identity=_identity(folder, gpus),
                version=__version__,
                cards=gpus,
                memory_gib=host_memory_gib(),
                cpu_runs=settings.local_runs,
                hourly_usd=hourly_usd,
                gang_address=gang_address,
            )
            _serve_until_interrupted(_join(url, keys, joining, folder), url, joining)
    except Timeout:
        raise FlashError(f"`flash worker join` is already running on this machine as `{name}`") from None


def _join(url: str, keys: list[str], joining: JoinRequest, folder: Path) -> PoolAgent:
    """With the first of `keys` that the server takes. The list is emptied, since it may hold an operator's."""
    key = keys.pop(0)
    member = PoolAgent(url, key, joining, folder, _say)
    try:
        member.join()
    except (RefusedError, ForbiddenError) as error:
        if keys:
            return _join(url, keys, joining, folder)
        fault = "not one" if isinstance(error, ForbiddenError) else "wrong or revoked"
        raise FlashError(
            f"joining needs {_KEY_NEEDED}, since a member is handed every organisation's code and secrets. "
            f"This key is {fault}; ask an operator"
        ) from None
    except (NotFoundError, ValueError, TypeError):
        raise FlashError(f"{url} is not a Flash server with a pool; give its address without a path") from None
    keys.clear()
    if can_hide_files():
        save_key(url, folder, member.key)
    else:
        drop_saved_key(folder)
        _say("Without Landlock (Linux 5.19), runs can read each other and every file, so no key is saved for a restart")
    if log_out_of(key):
        _say("Logged out: the saved login's key was traded for a member key, and is not kept where runs are taken")
    return member


def _serve_until_interrupted(member: PoolAgent, url: str, joining: JoinRequest) -> None:
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for number in _SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    signal.signal(number, signal.default_int_handler)
            _say(f"Joined {url} as {joining.name}, with {describe_gpus(joining.cards)}. Ctrl-C leaves.")
            member.serve()
    finally:
        for number in _SIGNALS:  # A second Ctrl-C must not leave workers behind.
            signal.signal(number, signal.SIG_IGN)
        member.leave()
    _say("Left the pool. Unfinished runs go on from their last checkpoints when a machine is free.")


def _check_arguments(url: str, name: str, hourly_usd: float) -> None:
    if not is_server_url(url):
        raise FlashError("URL must be the server's address and no more, as in https://flash.example.com")
    if not re.fullmatch(MEMBER_NAME, name):
        raise FlashError(f"`{name}` cannot be a name; give a --name of up to 63 letters, digits, `.`, `_` and `-`")
    if not 0 <= hourly_usd <= 10**6:
        raise FlashError("--hourly-usd must be from 0 to 1,000,000")
    warn_if_unencrypted(url)


def _check_gang_address(address: str) -> None:
    try:
        interface_with(require_private(address))
    except (ValueError, FlashError) as error:
        raise FlashError(f"--gang-address: {error}") from None


def _usable_gpus(settings: Settings) -> list[InstalledGpu]:
    gpus, checks = check_training(settings.device)
    checks.append(check_data_folder(settings.data_dir))
    if failed := [f"{label_of(one)}: {one.detail}; {one.advice}" for one in checks if one.status == "failed"]:
        raise FlashError("\n  ".join(["this machine cannot take runs:", *failed]))
    return gpus


def _identity(folder: Path, gpus: list[InstalledGpu]) -> str:
    """With the GPUs in it, copies of one disk image still differ."""
    file = folder / "identity"
    if not file.exists():
        file.write_text(uuid.uuid4().hex)
    return hashlib.sha256(repr((file.read_text(), [gpu.uuid for gpu in gpus])).encode()).hexdigest()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed, and the workers must still be ended.
        console.note(f"{time.strftime('%b %d %H:%M:%S')} {text}")
