"""What `flash doctor` finds."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel

from flash.core.machines import PROVIDERS, Device
from flash.core.wire import HubToken


class Check(BaseModel):
    """One line of `flash doctor`."""

    subject: str
    status: Literal["ok", "off", "warning", "failed"]
    """`off` is not set up and not needed. `warning` is a fault in something that is not needed, or not yet fatal."""
    detail: str
    advice: str = ""

    def softened(self) -> "Check":
        """As it counts where nothing depends on it."""
        return self.model_copy(update={"status": "warning"}) if self.status == "failed" else self


class Examination(BaseModel):
    """What the server is asked to check for."""

    spec: dict[str, Any] | None = None
    device: Device | None = None
    hf_token: HubToken = None
    billing: bool = False
    """Also call the billing APIs of the providers that would be used."""


class Checkup(BaseModel):
    """All of its lines."""

    ok: bool
    providers: list[str]
    """Those that the spec would use, or else the server's defaults."""
    checks: list[Check]

    @property
    def needed_checks(self) -> list[Check]:
        """Without those of providers that would not be used."""
        return [check for check in self.checks if check.subject not in PROVIDERS or check.subject in self.providers]

    @classmethod
    def of(cls, checks: list[Check], providers: Iterable[str]) -> "Checkup":
        return cls(ok=all(check.status != "failed" for check in checks), providers=list(providers), checks=checks)
