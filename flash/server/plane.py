"""What routes and reconcilers work with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import httpx
from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from flash.core.settings import Settings
from flash.providers.base import Provider
from flash.server.artifacts import ArtifactStore
from flash.server.tables import PlaneRow, now


@dataclass(frozen=True)
class Plane:
    url: str
    """Where it is reached from its own machine."""
    api_key: str = field(repr=False)
    sessions: sessionmaker[Session]
    artifacts: ArtifactStore
    providers: Mapping[str, Provider]
    """Those that are configured."""
    unconfigured: Mapping[str, str] = field(default_factory=dict)
    """Why each of the others is not."""
    default_providers: Sequence[str] = ("local",)
    """For a spec that names none."""
    settings: Settings = field(default_factory=Settings, repr=False)
    hf_token: str | None = field(default=None, repr=False)
    """For a run that brings none."""
    clock: Callable[[], datetime] = now
    transport: httpx.BaseTransport | None = None
    """For the plane's calls to its own public URL and to the hub."""

    @cached_property
    def id(self) -> str:
        """It opens a transaction, so ask for it outside one."""
        with self.sessions.begin() as session:
            return session.scalars(select(PlaneRow.id)).one()

    @property
    def machine_prefix(self) -> str:
        return f"flash-{self.id}-"

    def url_for(self, provider: str) -> str:
        """Where that provider's workers reach it."""
        return self.url if provider == "local" else (self.settings.public_url or self.url).rstrip("/")

    def why_unconfigured(self, provider: str) -> str:
        cause = self.unconfigured.get(provider)
        return f"`{provider}` is not configured on this plane" + (f": {cause}" if cause else "")
