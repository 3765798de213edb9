"""The quote: the best placement, taken apart and explained."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from flash.core.machines import CLOUDS, COUNTS, CPU, Offer, Placement
from flash.core.profile import Profile
from flash.core.quote import Choice, Part, Quote
from flash.core.spec import RunSpec
from flash.core.wording import counted, dollars, duration
from flash.plan.gpus import GPUS, MEASURED
from flash.plan.placement import outlasts, plan_of, rank, wanted_counts
from flash.plan.timeline import BOOT_SECONDS, DOWNLOAD_RATE, timeline
from flash.plan.work import TYPICAL_TURNS, Plan, Work

ALTERNATIVES = 5
SHORT_COMPLETIONS = 0.25


def quoted_providers(spec: RunSpec, defaults: Sequence[str]) -> Sequence[str]:
    """A run that would stay on this machine costs nothing, so whoever asks its price means a rented one."""
    return spec.gpu.named_providers or (CLOUDS if set(defaults) <= {"local"} else defaults)


def make_quote(spec: RunSpec, profile: Profile, offers: Iterable[Offer], defaults: Sequence[str] = ()) -> Quote:
    """`defaults` are the providers of a spec that names none."""
    best, *others = rank(spec, profile, offers)
    offer, work = best.offer, Work(spec, profile, best.offer.count, best.sharded)
    plan = plan_of(work, offer) if offer.gpu != CPU else None
    warnings = list(_warnings(work, best))
    if not spec.gpu.named_providers and offer.provider not in defaults:
        warnings.append(
            f'the spec names no provider, so this is not rented until you set gpu.provider = "{offer.provider}"'
        )
    distinct: dict[tuple[str, str, int], Placement] = {}
    for one in (best, *others):
        distinct.setdefault((one.offer.provider, one.offer.gpu, one.offer.count), one)
    return Quote(
        **_choice(spec, best).model_dump(),
        steps=work.steps,
        disk_gb=best.disk_gb,
        parts=_parts(work, plan, offer),
        plan=asdict(plan) if plan else None,
        estimated=profile.estimated is not None,
        assumptions=[*_about_data(work, plan, offer), *_about_machine(work, offer)],
        warnings=warnings,
        alternatives=[_choice(spec, one) for one in list(distinct.values())[1 : 1 + ALTERNATIVES]],
    )


def _choice(spec: RunSpec, placed: Placement) -> Choice:
    offer = placed.offer
    return Choice(
        **offer.model_dump(include={"provider", "gpu", "count", "hourly_usd"}),
        **placed.model_dump(include={"sharded", "memory_gib", "step_seconds", "seconds"}),
        total_usd=placed.total_usd if offer.hourly_usd else 0,
        outlasts_time_cap=outlasts(spec, placed),
    )


def _parts(work: Work, plan: Plan | None, offer: Offer) -> dict[str, Part]:
    if not plan or offer.gpu not in GPUS:
        return {}
    times = asdict(timeline(work, plan, GPUS[offer.gpu], offer.provider in CLOUDS))
    times["training"] += times.pop("saves")
    return {name: Part(seconds=seconds, usd=seconds * offer.hourly_usd / 3600) for name, seconds in times.items()}


def _warnings(work: Work, best: Placement) -> Iterator[str]:
    spec, gpu, offer = work.spec, work.spec.gpu, best.offer
    resume = "It would stop there with a checkpoint, and can be resumed"
    if outlasts(spec, best):
        cap = duration(gpu.time_cap(offer.hourly_usd) or 0)
        needed = duration(best.seconds or 0)
        yield f"the run needs about {needed}, and would outlast its time cap of {cap} (gpu.max_wall_seconds). {resume}"
    if gpu.max_cost_usd and (usd := best.total_usd or 0) > gpu.max_cost_usd:
        yield f"the run needs about {dollars(usd)}, beyond gpu.max_cost_usd = {gpu.max_cost_usd:g}. {resume}"
    if work.profile.estimated:
        yield f"this is an estimate: {work.profile.estimated}"
    if offer.count > 1:
        how = "FSDP2" + (" with a tensor-parallel sampler" if work.samples else "") if best.sharded else "DDP"
        yield f"training on several cards ({how}) has not yet run on real ones; its speed and memory are modelled"
    if offer.gpu != CPU and not work.model.packs:
        sampling = ", and sampling it on a GPU is untested" if work.samples else ""
        yield f"a `{work.model.family}` model trains one sequence at a time, which is slow{sampling}"


def _about_data(work: Work, plan: Plan | None, offer: Offer) -> Iterator[str]:
    profile, spec = work.profile, work.spec
    rows = counted(profile.rows.count, "prompt" if spec.has_rollouts else "row")
    yield f"{rows} of {profile.rows.tokens:,.0f} tokens on average, and {counted(profile.cases.count, 'held-out case')}"
    if spec.has_rollouts:
        line = f"every sampled turn uses all its {profile.turn_tokens:,} tokens and is trained"
        if plan and offer.gpu in GPUS:
            short = timeline(
                replace(work, completions=SHORT_COMPLETIONS), plan, GPUS[offer.gpu], offer.provider in CLOUDS
            )
            cost = f" and costs {dollars(short.total * offer.hourly_usd / 3600)}" if offer.hourly_usd else ""
            line += f"; at a quarter of that, the run takes {duration(short.total)}{cost}"
        yield line
    if profile.multi_turn and work.samples:
        yield f"an episode has {TYPICAL_TURNS} turns, with replies as long"
    if spec.environment.id:
        yield "the environment's own code takes no time"


def _about_machine(work: Work, offer: Offer) -> Iterator[str]:
    gpu = work.spec.gpu
    if gpu.count not in COUNTS:
        yield f"a ceiling of {gpu.count} cards is rounded down to {wanted_counts(work.spec)[-1]}"
    if offer.gpu not in GPUS:
        yield f"the speed of {'a CPU' if offer.gpu == CPU else offer.gpu} is not modelled"
    elif GPUS[offer.gpu] is not MEASURED:
        yield f"speed is scaled from measurements on an {MEASURED.name}, by the cards' data sheets"
    if offer.provider in CLOUDS:
        yield f"the machine boots in {duration(BOOT_SECONDS)} and downloads at {DOWNLOAD_RATE / 1e6:.0f} MB/s"
        spot = ", which may be a cheaper interruptible one" if gpu.spot else ""
        yield f"prices are list prices from 2026; just before renting, the live offer replaces them{spot}"
