"""Builds a plane from its settings: the database, the artifact store and the providers."""

from huggingface_hub import get_token
from sqlalchemy.orm import sessionmaker

from flash.core.errors import FlashError, did_you_mean
from flash.core.machines import PROVIDERS
from flash.core.settings import Settings
from flash.providers.registry import configure_all
from flash.server.artifacts import ArtifactStore
from flash.server.database import migrate, open_sqlite
from flash.server.plane import Plane
from flash.server.pool import PoolProvider


def open_plane(settings: Settings, url: str, api_key: str, shared: bool) -> Plane:
    named = _named_providers(settings)
    engine = open_sqlite(settings.data_dir / "flash.db")
    migrate(engine)
    sessions, artifacts = sessionmaker(engine), ArtifactStore(str(settings.data_dir / "artifacts"))
    providers, unconfigured = configure_all(settings)
    providers["pool"] = PoolProvider(sessions)
    # A cloud's key in somebody's shell must not start a bill, nor a shared plane run users' code on itself.
    usual = [name for name in providers if name not in ("local", "docker")] if shared else ["local"]
    return Plane(url, api_key, sessions, artifacts, providers, unconfigured, named or usual, settings, get_token())


def _named_providers(settings: Settings) -> list[str]:
    names = settings.default_providers if settings.providers else []
    for name in names:
        if name not in PROVIDERS:
            hint = did_you_mean(name, PROVIDERS) or f"; the providers are {', '.join(PROVIDERS)}"
            raise FlashError(f"FLASH_PROVIDERS: `{name}` is not a provider{hint}")
    return list(dict.fromkeys(names))
