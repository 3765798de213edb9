"""How patient and how polite the server is with each kind of provider. All times are in seconds."""

from dataclasses import dataclass, replace

from flash.core.machines import CLOUDS
from flash.plan.timeline import BOOT_SECONDS


@dataclass(frozen=True)
class ProviderTimeouts:
    pace: float
    """Between two launches, two tries at ending a machine, and two listings that seek one or confirm its end."""
    watch: float
    """Between two listings otherwise."""
    longest_wait: float
    """The most between two looks at its offers, for a run that waits."""
    settle: float
    """How long listings must leave out a machine that they never showed, to prove that there is none."""
    recheck: float
    """The same for a machine that vanished unasked. A paged listing can skip one."""
    boot: float = 1800
    """Until a worker's first report, which follows an image pull and an installation."""
    silence: float = 300
    """Between a worker's reports."""
    start_up: float = 0
    """The least that a machine is paid for before its first step."""
    grows: bool = False
    """Whether it may have other machines tomorrow, so that a run which fits none today can wait."""


_CLOUD = ProviderTimeouts(pace=3, watch=10, longest_wait=120, settle=180, recheck=10, start_up=BOOT_SECONDS)
_LOCAL = ProviderTimeouts(pace=0, watch=0, longest_wait=0, settle=0, recheck=0, boot=120, silence=120)
_TERMS = {
    "local": _LOCAL,
    "pool": replace(_LOCAL, boot=600, silence=300, grows=True),
    "docker": ProviderTimeouts(pace=1, watch=2, longest_wait=2, settle=30, recheck=0),
    "kubernetes": ProviderTimeouts(pace=1, watch=5, longest_wait=10, settle=60, recheck=0, grows=True),
}


def timeouts_of(provider: str) -> ProviderTimeouts:
    return _CLOUD if provider in CLOUDS else _TERMS[provider]
