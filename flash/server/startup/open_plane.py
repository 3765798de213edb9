"""Builds the control plane from its settings: the database, the artifact store, the keys and the providers."""

from huggingface_hub import get_token
from sqlalchemy.orm import sessionmaker

from flash.common.settings import Settings
from flash.core.errors import FlashError, StorageError, did_you_mean, first_line
from flash.core.machines import PROVIDERS
from flash.providers.registry import configure_all, provider_class
from flash.providers.ssh.provider import SshProvider
from flash.server.control_plane import ControlPlane
from flash.server.db.engine import migrate, open_postgres, open_sqlite
from flash.server.pool.provider import PoolProvider
from flash.server.startup.stored_settings import apply_stored_settings
from flash.server.storage.encryption import Vault, find_keys
from flash.server.storage.object_store import ArtifactStore, FolderStore

HOST_PROVIDERS = [name for name in PROVIDERS if provider_class(name).capabilities.on_server_host]


def open_plane(settings: Settings, url: str, api_key: str, shared: bool, new_secret_key: bool = False) -> ControlPlane:
    """Opens and migrates the database, and configures the artifact store and the providers."""
    if not shared:  # What a shell holds for `flash-server` must not redirect the embedded server.
        settings = settings.model_copy(update=dict.fromkeys(["database_url", "artifacts_url", "secret_key"]))
    if settings.database_url and not settings.secret_key:
        raise FlashError("FLASH_DATABASE_URL needs FLASH_SECRET_KEY, the same on every replica: `openssl rand -hex 32`")
    named = _names("FLASH_PROVIDERS", settings.providers)
    on_host = _names("FLASH_HOST_PROVIDERS", settings.host_providers)
    vault = Vault(find_keys(settings.secret_key, settings.data_dir / "secret.key"))
    artifacts = _open_store(settings)
    database_url = settings.database_url
    engine = open_postgres(database_url) if database_url else open_sqlite(settings.data_dir / "flash.db")
    migrate(engine)
    providers, unconfigured = configure_all(settings)
    providers[PoolProvider.name] = PoolProvider(sessionmaker(engine), vault)
    for name in {*HOST_PROVIDERS} - {*named, *on_host} if shared else ():
        providers.pop(name, None)
        unconfigured[name] = (
            f"it runs users' code on the server's own host, and FLASH_HOST_PROVIDERS is not set to `{name}`"
        )
    # Its users must not send the operator's SSH keys to hosts of their own choice.
    if shared and isinstance(ssh := providers.get(SshProvider.name), SshProvider):
        ssh.only_declared_hosts = True
        if not settings.ssh_config:
            del providers[ssh.name]
            unconfigured[ssh.name] = "FLASH_SSH_CONFIG is not set"
    # A cloud's key in somebody's shell must not start a bill.
    unasked = [name for name in providers if name not in HOST_PROVIDERS and not PROVIDERS[name].is_opt_in]
    usual = unasked if shared else ["local"]
    # With nothing to rent from, a host provider that was turned on is meant to be used.
    if all(providers[name].capabilities.has_members for name in unasked) and shared:
        usual += [name for name in providers if name in HOST_PROVIDERS]
    plane = ControlPlane(
        url=url,
        api_key=api_key,
        engine=engine,
        artifacts=artifacts,
        providers=providers,
        unconfigured=unconfigured,
        default_providers=named or usual,
        settings=settings,
        hf_token=get_token(),
        vault=vault,
        shared=shared,
    )
    apply_stored_settings(plane, new_secret_key)
    return plane


def _open_store(settings: Settings) -> ArtifactStore:
    url = settings.artifacts_url
    if not url:
        return FolderStore(settings.data_dir / "artifacts")
    if not url.startswith("s3://"):
        raise FlashError("FLASH_ARTIFACTS_URL must look like s3://BUCKET or s3://BUCKET/FOLDER")
    try:
        from flash.server.storage.s3 import S3Store

        store = S3Store(url)
        store.check()
    except ModuleNotFoundError:
        raise FlashError("FLASH_ARTIFACTS_URL needs boto3; install Flash again with its [s3] extra") from None
    except (StorageError, ValueError) as error:
        raise FlashError(f"FLASH_ARTIFACTS_URL: cannot reach {url}: {first_line(error.__cause__ or error)}") from None
    return store


def _names(variable: str, text: str | None) -> list[str]:
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    for name in names:
        if name not in PROVIDERS:
            hint = did_you_mean(name, PROVIDERS) or f"; the providers are {', '.join(PROVIDERS)}"
            raise FlashError(f"{variable}: `{name}` is not a provider{hint}")
    return list(dict.fromkeys(names))
