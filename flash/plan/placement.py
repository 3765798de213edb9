"""Which machines a run fits, best first. Checking, quoting and placing all ask `rank`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from flash.core.errors import InputError, did_you_mean
from flash.core.machines import CLOUDS, COUNTS, CPU, USUAL_CLOUDS, Offer, Placement
from flash.core.profile import ModelShape, Profile
from flash.plan.api_fees import api_usd
from flash.plan.fit import LEANEST, leanest_plan, plan_for_gpu, usable_bytes
from flash.plan.gpus import FALLBACK_GPU, GPUS, is_type, listed_offers
from flash.plan.judge_api import step_judging_seconds
from flash.plan.memory import GIB, memory_of
from flash.plan.quantization import KEY, student_shape
from flash.plan.teacher_api import waiting_seconds
from flash.plan.throughput import step_seconds
from flash.plan.timeline import disk_gb, timeline
from flash.plan.transfers import Transfers
from flash.plan.work import Plan, Work
from flash.spec.jobs import JobSpec
from flash.spec.schema import RunSpec

FP8_NEEDS = 'train.precision = "fp8" needs an Ada or later GPU, such as an L40S or an H100'


class NoFitError(InputError):
    """No offer can take the run. The message says what could."""


def wanted_counts(spec: JobSpec) -> list[int]:
    """The numbers of GPUs that `gpu.count` allows."""
    return [count for count in COUNTS if count <= spec.gpu.count]


def rank(
    spec: RunSpec,
    profile: Profile | None,
    offers: Iterable[Offer],
    from_step: int = 0,
    out_of_memory: Sequence[Placement] = (),
    whole_market: bool = True,
) -> list[Placement]:
    """Best first. `out_of_memory` is where attempts had an OOM. Only the whole market shows a typo in `gpu.type`."""
    if profile and (work := Work(spec, profile)).fp8 and work.layers(leanest_plan(work)) != "fused":
        raise NoFitError('train.precision = "fp8" needs fused layers, which cannot run this model on these rows')
    offers = list(offers)
    fitter = _OfferFitter(spec, profile, from_step, out_of_memory)
    fitting = fitter.place(allowed_offers(spec, offers, whole_market))
    if not fitting:
        raise NoFitError(_why_not(spec, offers, fitter))
    if spec.gpu.prefer == "cost" or profile is None:
        fitting = with_fewest_gpus(fitting)

    fees = api_usd(Work(spec, profile), from_step) if profile else 0

    def order(one: Placement) -> tuple[object, ...]:
        offer = one.offer
        seconds = one.seconds or math.inf
        usd = one.total_usd if one.total_usd is not None else math.inf if offer.hourly_usd else 0
        capped = outlasts(spec, one) or usd + fees > (spec.gpu.max_cost_usd or math.inf)
        merit = (usd, seconds) if spec.gpu.prefer == "cost" else (seconds, usd)
        size = (-offer.count, offer.nodes)
        grown = bool(out_of_memory) and not fitter.failed_on_as_large(offer, one.sharded)
        return offer.gpu == CPU, grown, capped, *merit, offer.hourly_usd, *size, offer.provider, offer.gpu

    return sorted(fitting, key=order)


def with_fewest_gpus(placements: list[Placement]) -> list[Placement]:
    """Of each provider's machines with one type of GPU, only those that have the fewest."""
    fewest: dict[tuple[str, str], int] = {}
    for offer in sorted((one.offer for one in placements), key=lambda offer: offer.count):
        fewest.setdefault((offer.provider, offer.gpu), offer.count)
    return [one for one in placements if one.offer.count == fewest[one.offer.provider, one.offer.gpu]]


def outlasts(spec: JobSpec, placement: Placement) -> bool:
    """Only a cap that the user has set can be too short: a default follows the placement."""
    return (placement.seconds or 0) > (spec.gpu.max_wall_seconds or math.inf)


def plan_of(work: Work, offer: Offer, shrink: int = 0) -> Plan | None:
    """The plan for an offer's GPU, or None if the run does not fit."""
    return plan_for_gpu(work, GPUS.get(offer.gpu, FALLBACK_GPU), usable_bytes(offer.memory_gib), shrink)


def _allowed(spec: JobSpec, offer: Offer) -> bool:
    is_within_ceilings = offer.per_node in wanted_counts(spec) and offer.nodes <= spec.gpu.nodes
    return _has_type(spec, offer) and is_within_ceilings and (spec.gpu.spot or not offer.spot)


def _has_type(spec: JobSpec, offer: Offer) -> bool:
    return not spec.gpu.types or any(is_type(offer.gpu, wanted) for wanted in spec.gpu.types)


def _has_precision(spec: RunSpec, offer: Offer) -> bool:
    """A GPU of no listed class is checked when the run starts on it."""
    return spec.train.precision != "fp8" or (offer.gpu != CPU and (offer.gpu not in GPUS or GPUS[offer.gpu].fp8))


def heads_divide(shape: ModelShape, gpus: int) -> bool:
    """Whether a tensor-parallel sampler can divide the attention heads."""
    return shape.heads % gpus == 0 and (shape.key_heads % gpus == 0 or gpus % shape.key_heads == 0)


class _OfferFitter:
    def __init__(self, spec: RunSpec, profile: Profile | None, from_step: int, failed: Sequence[Placement]) -> None:
        self.spec = spec
        self.profile = profile
        self.failed = failed
        self._from_step = from_step
        self.disk_gb = disk_gb(spec, profile)
        self._fit = lru_cache(None)(self._fit_shape)  # A market has many offers of each shape.

    def place(self, offers: Iterable[Offer]) -> list[Placement]:
        """On those that fit."""
        fitting = []
        for offer in offers:
            if offer.disk_gb is not None and offer.disk_gb < self.disk_gb:
                continue
            shape = offer.model_dump(include={"provider", "gpu", "count", "nodes", "memory_gib"})
            if placed := self._fit(Offer(**shape)):
                fitting.append(self._priced(placed, offer))
        return fitting

    def _priced(self, placed: Placement, offer: Offer) -> Placement:
        """With what differs between offers of one shape: the price, and the host's link."""
        if not placed.seconds:
            return placed.model_copy(update={"offer": offer})
        seconds = placed.seconds + self._transfers.extra_seconds(offer)
        usd = seconds * offer.hourly_usd / 3600 + self._transfers.fee_usd(offer)
        return placed.model_copy(update={"offer": offer, "seconds": seconds, "total_usd": usd})

    @cached_property
    def _transfers(self) -> Transfers:
        return Transfers.of(self.spec, self.profile, self._from_step)

    def failed_on_as_large(self, offer: Offer, sharded: bool) -> list[Placement]:
        return [one for one in self.failed if _room(offer, sharded) <= 1.05 * _room(one.offer, one.sharded)]

    def _fit_shape(self, offer: Offer) -> Placement | None:
        if not _has_precision(self.spec, offer):
            return None
        if offer.gpu == CPU or self.profile is None:
            shrink = self._shrink(offer, False)
            most = 1 if offer.gpu == CPU else LEANEST
            return Placement(offer=offer, shrink=shrink, disk_gb=self.disk_gb) if shrink <= most else None
        work = Work(self.spec, self.profile, offer.count, nodes=offer.nodes)
        if placed := self._fit_work(work, offer):
            return placed if offer.count <= work.sequences else None  # A copy without work would only cost.
        if offer.count == 1 or work.fp8 or (work.needs_sampler and not heads_divide(work.model, offer.count)):
            return None
        return self._fit_work(replace(work, sharded=True), offer)

    def _fit_work(self, work: Work, offer: Offer) -> Placement | None:
        shrink = self._shrink(offer, work.sharded)
        plan = plan_of(work, offer, shrink) if shrink <= LEANEST else None
        if plan is None:
            return None
        needed = memory_of(work, plan).total / GIB
        if any(needed >= (one.memory_gib or math.inf) for one in self.failed_on_as_large(offer, work.sharded)):
            return None  # It cannot be made any leaner than what has failed.
        placed = Placement(offer=offer, sharded=work.sharded, shrink=shrink, disk_gb=self.disk_gb, memory_gib=needed)
        if gpu := GPUS.get(offer.gpu):
            seconds = timeline(work, plan, gpu, offer.provider in CLOUDS, self._from_step).total
            step = step_seconds(work, plan, gpu) + waiting_seconds(work, work.sequences) + step_judging_seconds(work)
            return placed.model_copy(update={"seconds": seconds, "step_seconds": step})
        return placed

    def _shrink(self, offer: Offer, sharded: bool) -> int:
        """One further than on any machine as large. A larger one starts shrunk too: the estimate was too low."""
        as_large = self.failed_on_as_large(offer, sharded)
        return max((one.shrink + 1 for one in as_large), default=min(1, len(self.failed)))


def _room(offer: Offer, sharded: bool) -> float:
    return offer.memory_gib * (offer.count if sharded else 1)


def allowed_offers(spec: JobSpec, offers: list[Offer], whole_market: bool) -> list[Offer]:
    """Those that the spec's [gpu] allows. On the whole market, a `gpu.type` that nobody knows is an error."""
    names = sorted({offer.gpu for offer in offers} | set(GPUS))
    for wanted in spec.gpu.types:
        if whole_market and not any(is_type(name, wanted) for name in names):
            advice = did_you_mean(wanted, names) or "; `flash gpus` lists them"
            raise NoFitError(f"gpu.type: there is no GPU `{wanted}`{advice}")
    return [offer for offer in offers if _allowed(spec, offer)]


def no_machine(spec: JobSpec, offers: list[Offer]) -> str:
    """How a NoFitError begins."""
    where = " or ".join(sorted({offer.provider for offer in offers})) or "any provider"
    what = f"{' or '.join(spec.gpu.types)} " if spec.gpu.types else ""
    gpus = "one GPU" if spec.gpu.count == 1 else f"up to {wanted_counts(spec)[-1]} GPUs"
    gang = f", nor a gang of up to {spec.gpu.nodes}," if spec.gpu.nodes > 1 else ""
    return f"no {what}machine of {gpus}{gang} at {where} fits this run"


def _why_not(spec: RunSpec, offers: list[Offer], fitter: _OfferFitter) -> str:
    line = no_machine(spec, offers)
    if offers and not any(_allowed(spec, offer) for offer in offers):
        line += ": none is listed"
    elif offers and not any(_allowed(spec, offer) and _has_precision(spec, offer) for offer in offers):
        return f"{line}: {FP8_NEEDS}"
    elif fitter.failed:
        line += ", which has run out of memory with the leanest plan"
    elif fitter.profile:
        work = Work(spec, fitter.profile)
        needed = memory_of(work, leanest_plan(work)).total / GIB
        line += f". On one GPU it needs {needed:,.1f} GiB at the least, and {fitter.disk_gb:,} GB of disk"
        line += '. With train.precision = "fp8", each GPU must hold the whole model' * work.fp8
    remedies = _remedies(spec, offers, fitter) if fitter.profile else []
    remedies += _in_4_bits(spec, offers, fitter)
    if remedies:
        return "\n".join([line, "It would fit:", *remedies])
    too_large = fitter.profile or fitter.failed
    return f"{line}. Use a smaller model, or lower train.max_context_tokens" if too_large else line


def _remedies(spec: RunSpec, offers: list[Offer], fitter: _OfferFitter) -> list[str]:
    """The best machine for each set of keys that would have to change, unless some of those keys would do."""
    asked = {offer.provider for offer in offers}
    market = [offer for offer in offers if offer.gpu != CPU and not _allowed(spec, offer)]
    market += [offer for cloud in USUAL_CLOUDS if cloud not in asked for offer in listed_offers(cloud)]
    remedies: dict[frozenset[str], str] = {}
    for one in sorted(fitter.place(market), key=lambda one: (one.offer.count, one.total_usd or 0)):
        changes = _changes(spec, one.offer, one.offer.provider not in asked)
        remedy = f"  {one.offer.count} x {one.offer.gpu}, with {' and '.join(changes.values())}"
        remedies.setdefault(frozenset(changes), remedy)
    return [remedy for keys, remedy in remedies.items() if not any(fewer < keys for fewer in remedies)]


def _in_4_bits(spec: RunSpec, offers: list[Offer], fitter: _OfferFitter) -> list[str]:
    """The cheapest of the machines that were asked for, if one would then do."""
    if not fitter.profile or fitter.profile.model.in_4_bits or fitter.failed:
        return []
    train = spec.train.model_copy(update={"quantization": "4bit"})
    smaller = spec.model_copy(update={"train": train, "gpu": spec.gpu.model_copy(update={"count": 1, "nodes": 1})})
    try:
        profile = fitter.profile.model_copy(update={"model": student_shape(smaller, fitter.profile.model)})
    except InputError:
        return []
    market = [offer for offer in offers if offer.gpu != CPU and _allowed(smaller, offer)]
    fitting = sorted(_OfferFitter(smaller, profile, 0, ()).place(market), key=lambda one: one.total_usd or 0)
    changes = f"{KEY} and --gpus 1" if spec.gpu.count > 1 else KEY
    changes += " and gpu.nodes = 1" * (spec.gpu.nodes > 1)
    return [f"  1 x {one.offer.gpu}, with {changes}" for one in fitting[:1]]


def _changes(spec: RunSpec, offer: Offer, elsewhere: bool) -> dict[str, str]:
    changes = {"count": f"--gpus {offer.per_node}"} if offer.per_node > spec.gpu.count else {}
    if not _has_type(spec, offer):
        changes["type"] = f'gpu.type = "{offer.gpu}"'
    if offer.spot and not spec.gpu.spot:
        changes["spot"] = "gpu.spot = true"
    return changes | ({"provider": f'gpu.provider = "{offer.provider}"'} if elsewhere else {})
