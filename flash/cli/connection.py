"""The server and the device that a command uses."""

from flash.client import Client
from flash.client.embedded_server import EmbeddedServer, require_modules
from flash.client.login import shared_url
from flash.common.settings import load_settings
from flash.core.machines import Device
from flash.providers.local import detect_device


def connect(to_train: bool = False, fresh: bool = False) -> Client:
    """A client of the configured server, or else of the embedded one, which is started if need be.

    `to_train` says that this machine will train, and `fresh` that the server must have this shell's settings.
    """
    if (to_train or fresh) and not shared_url():
        if to_train:
            require_modules("training on this machine", "fastapi", "sqlalchemy", "torch", "peft")
        EmbeddedServer().start(fresh_environment=True)
    return Client()


def choose_device() -> Device | None:
    """Decided in the submitting shell, so that no later shell can move the run to another device."""
    return load_settings().device or (None if shared_url() else detect_device())
