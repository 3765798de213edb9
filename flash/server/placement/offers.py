"""Which providers a run may use, and what they are known to have without a search of a cloud that has list prices."""

from collections.abc import Sequence

from flash.core.errors import InputError
from flash.core.machines import CPU, PROVIDERS, Offer
from flash.plan.gpus import listed_offers
from flash.plan.placement import wanted_counts
from flash.providers.base import OfferQuery, ProviderError
from flash.server.control_plane import ControlPlane
from flash.spec.jobs import JobSpec


def providers_of(plane: ControlPlane, spec: JobSpec) -> list[str]:
    """Those that the spec names, or else the server's defaults. All must be configured."""
    names: list[str] = [*(spec.gpu.named_providers or plane.default_providers)]
    key = "gpu.provider" if spec.gpu.provider else "gpu.providers" if spec.gpu.providers else "FLASH_PROVIDERS"
    if not names:
        raise InputError("gpu.provider: this server has no default provider; name one, or set FLASH_PROVIDERS on it")
    if missing := [name for name in names if name not in plane.providers]:
        raise InputError("\n".join(f"{key}: {plane.why_unconfigured(name)}" for name in missing))
    return names


def known_offers(plane: ControlPlane, spec: JobSpec, provider_names: Sequence[str], device: str | None) -> list[Offer]:
    """A cloud's list prices, which need no key, or else the provider's live offers, busy or not."""
    offers: list[Offer] = []
    for name in provider_names:
        if listed := listed_offers(name):
            offers += listed
        elif name in plane.providers:
            query = OfferQuery(tuple(wanted_counts(spec)), nodes=spec.gpu.nodes, hosts=tuple(spec.gpu.hosts or ()))
            try:
                offers += usable(plane.providers[name].offers(query), device)
            except ProviderError:
                continue  # A run waits for it, and says why.
    return offers


def usable(offers: list[Offer], device: str | None) -> list[Offer]:
    """Of one provider's offers. A run waits for a busy GPU rather than crawl on the CPU beside it."""
    cpus = [one for one in offers if one.gpu == CPU]
    gpus = [one for one in offers if one.gpu != CPU]
    return cpus if not gpus or (device == "cpu" and PROVIDERS[gpus[0].provider].is_local) else gpus


def device_on(offer: Offer, device: str | None) -> str:
    """A run that asked for this machine's GPU and finds none must fail, and its trainer says why."""
    return "cuda" if offer.gpu != CPU or (device == "cuda" and PROVIDERS[offer.provider].is_local) else "cpu"
