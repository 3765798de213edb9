"""What a host's own link adds to a run: a slower or quicker download than the timeline assumes, and transfer fees."""

from typing import NamedTuple

from flash.core.machines import Offer
from flash.core.profile import Profile
from flash.plan.timeline import DOWNLOAD_RATE
from flash.plan.work import Work
from flash.spec.schema import RunSpec

# Assumed of the worker's image, compressed.
IMAGE_BYTES = 10e9
# Beyond this, the hub and the disk are the limit.
FASTEST_DOWNLOAD_RATE = 500e6


class Transfers(NamedTuple):
    """The bytes that a run's machine moves."""

    downloaded: float
    uploaded: float

    @classmethod
    def of(cls, spec: RunSpec, profile: Profile | None, from_step: int = 0) -> "Transfers":
        """The image and the weights come down, and checkpoints with their optimizer state go up."""
        if profile is None:
            return cls(IMAGE_BYTES, 0)
        work = Work(spec, profile)
        weights = 2 * sum(shape.parameters for shape in (profile.model, profile.teacher) if shape)
        saves = len(spec.train.save_at_steps or ()) or max(0, work.steps - from_step) // spec.train.save_every
        return cls(IMAGE_BYTES + weights, 12 * work.adapter * (saves + 1))

    def extra_seconds(self, offer: Offer) -> float:
        """Negative for a link that is quicker than assumed."""
        if offer.network is None:
            return 0
        return self.downloaded * (1 / min(offer.network.download_rate, FASTEST_DOWNLOAD_RATE) - 1 / DOWNLOAD_RATE)

    def fee_usd(self, offer: Offer) -> float:
        link = offer.network
        if link is None:
            return 0
        return (self.downloaded * link.download_usd_per_gb + self.uploaded * link.upload_usd_per_gb) / 1e9
