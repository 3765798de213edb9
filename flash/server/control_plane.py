"""The control plane's shared state."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import httpx
from sqlalchemy import Engine, select
from sqlalchemy.orm import Session, sessionmaker

from flash.common.settings import Settings
from flash.core.accounts import OPERATORS
from flash.core.machines import PROVIDERS
from flash.providers.base import Provider
from flash.providers.ssh.forwards import Forwards
from flash.server.db.columns import now
from flash.server.db.engine import for_reading
from flash.server.db.tables.runs import PlaneRow
from flash.server.storage.encryption import Vault
from flash.server.storage.object_store import ArtifactStore


@dataclass(frozen=True)
class ControlPlane:
    """What the routes and the reconciler work with: the database, the artifact store and the providers."""

    url: str
    """Where it is reached from its own machine."""
    api_key: str = field(repr=False)
    """An operator's key that is not in the database, or empty."""
    engine: Engine
    artifacts: ArtifactStore
    providers: Mapping[str, Provider]
    """Those that are configured."""
    unconfigured: Mapping[str, str] = field(default_factory=dict)
    """Why each of the others is not."""
    default_providers: Sequence[str] = ("local",)
    """For a spec that names none."""
    settings: Settings = field(default_factory=Settings, repr=False)
    hf_token: str | None = field(default=None, repr=False)
    """For the operators' runs that bring none."""
    clock: Callable[[], datetime] = now
    transport: httpx.BaseTransport | None = None
    """For the server's calls to its own public URL and to the hub."""
    hub_url: str | None = None
    """Where exports go, if not to the hub that HF_ENDPOINT names."""
    vault: Vault = field(default_factory=Vault, repr=False)
    shared: bool = False
    """Whether its users are other than the owner of its machine."""
    stopping: threading.Event = field(default_factory=threading.Event)
    forwards: Forwards = field(default_factory=lambda: Forwards(now))

    @cached_property
    def sessions(self) -> sessionmaker[Session]:
        return sessionmaker(self.engine)

    @cached_property
    def reads(self) -> sessionmaker[Session]:
        """For transactions that change nothing."""
        return sessionmaker(for_reading(self.engine), autoflush=False)

    @cached_property
    def id(self) -> str:
        with self.reads.begin() as session:
            return session.scalars(select(PlaneRow.id)).one()

    @property
    def machine_prefix(self) -> str:
        return f"flash-{self.id}-"

    def url_for(self, provider: str) -> str:
        """Where that provider's workers reach it."""
        return self.url if PROVIDERS[provider].is_local else (self.settings.public_url or self.url).rstrip("/")

    def hub_token(self, org: str, own: str | None) -> str | None:
        """A run's code can read the token that its worker gets, so the server's goes to no other organisation."""
        return own or (self.hf_token if org == OPERATORS else None)

    def why_unconfigured(self, provider: str) -> str:
        cause = self.unconfigured.get(provider)
        return f"`{provider}` is not configured on this server" + (f": {cause}" if cause else "")
