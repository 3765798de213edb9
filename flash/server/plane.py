"""What routes and reconcilers work with."""

from dataclasses import dataclass

from sqlalchemy.orm import Session, sessionmaker

from flash.providers.base import Provider
from flash.server.artifacts import ArtifactStore


@dataclass(frozen=True)
class Plane:
    url: str
    """Where workers reach it."""
    api_key: str
    sessions: sessionmaker[Session]
    artifacts: ArtifactStore
    provider: Provider
