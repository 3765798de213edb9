"""The `FLASH_*` environment variables. docs/reference/settings.md describes each."""

from pathlib import Path
from urllib.parse import urlsplit

from pydantic import AliasChoices, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from flash.core.errors import FlashError
from flash.core.machines import Device


class Settings(BaseSettings):
    """One field for each variable."""

    model_config = SettingsConfigDict(env_prefix="FLASH_", env_ignore_empty=True)

    api_url: str | None = None
    api_key: str | None = Field(default=None, validation_alias=AliasChoices("FLASH_API_KEY", "FREESOLO_API_KEY"))
    data_dir: Path = Path("~/.flash")
    device: Device | None = None
    compile: bool | None = None
    serve_cache_gib: float | None = Field(default=None, gt=0, le=10**4)
    providers: str | None = None
    public_url: str | None = None
    ssh_config: Path | None = None
    worker_image: str | None = None
    local_runs: int = Field(default=1, ge=1)
    idle_seconds: float = Field(default=600, gt=0)
    stall_seconds: float = Field(default=1800, gt=0)
    keep_checkpoint_days: float = Field(default=7, ge=0, le=36_500)
    llama_cpp: Path | None = None
    log_format: str | None = None
    log_level: str | None = None
    # Read by `flash-server` alone.
    database_url: str | None = Field(default=None, repr=False)
    artifacts_url: str | None = None
    secret_key: str | None = Field(default=None, repr=False)
    replica_url: str | None = None
    host_providers: str = ""
    requests_per_second: float = Field(default=100, gt=0, le=10**6)

    @property
    def default_providers(self) -> list[str]:
        """Those of the embedded server, for a spec that names none."""
        return [name.strip() for name in (self.providers or "local").split(",") if name.strip()]

    @field_validator("public_url", "replica_url")
    @classmethod
    def _web_address(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        if url and not (parts.scheme in ("http", "https") and parts.hostname):
            raise ValueError("it must begin with http:// or https:// and name a host")
        return url

    @field_validator("data_dir", "ssh_config")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()


def load_settings() -> Settings:
    """From the environment as it is now. A bad value is a FlashError that names its variable."""
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        raise FlashError(f"FLASH_{str(problem['loc'][0]).upper()}={problem['input']}: {problem['msg']}") from None
