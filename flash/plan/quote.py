"""The quote: the best placement, taken apart and explained."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from flash.core.machines import CLOUDS, COUNTS, CPU, LOCAL_PROVIDERS, PROVIDERS, USUAL_CLOUDS, Offer, Placement
from flash.core.profile import ModelShape, Profile
from flash.core.quote import CatalogModel, Choice, Part, Quote
from flash.core.wording import counted, dollars, duration
from flash.plan.api_fees import api_fees, api_usd
from flash.plan.caps import cap_basis, quoted_caps
from flash.plan.catalog import MODELS
from flash.plan.estimate import estimated_profile
from flash.plan.fit import leanest_plan
from flash.plan.gpus import GPUS, MEASURED, listed_offers
from flash.plan.halving import rungs_for
from flash.plan.judge_api import UNPRICED_JUDGE, judge_usage
from flash.plan.memory import GIB, memory_of, offloaded_bytes
from flash.plan.placement import outlasts, plan_of, rank, wanted_counts
from flash.plan.serving import vllm_serves
from flash.plan.teacher_api import CALL_SECONDS, UNPRICED, teacher_usage
from flash.plan.throughput import NETWORK_LATENCY, NETWORK_RATE
from flash.plan.timeline import BOOT_SECONDS, DOWNLOAD_RATE, disk_gb, timeline
from flash.plan.work import TYPICAL_TURNS, Plan, Work
from flash.spec.algorithms import ALGORITHMS
from flash.spec.schema import RunSpec
from flash.spec.sweep import SweepSpec
from flash.spec.validation import parse_spec

ALTERNATIVES = 5
SHORT_COMPLETIONS = 0.25
# Models that share a tokenizer pad their vocabularies differently, by less than this share.
PADDING = 0.02
# So that it can save, the server stops a run this long before its cap, or this share of the cap if that is less.
RESERVED_SECONDS = 140
RESERVED_SHARE = 0.25


def catalog_needs() -> list[CatalogModel]:
    """Each model of the catalog, with the memory and disk that it needs."""
    listed = []
    for name, shape in MODELS.items():
        works = {algorithm: _default_work(name, algorithm) for algorithm in ALGORITHMS}
        memory = {key: round(memory_of(work, leanest_plan(work)).total / GIB, 1) for key, work in works.items()}
        disk = disk_gb(works["sft"].spec, works["sft"].profile)
        weights = round(2 * shape.parameters / GIB, 1)
        listed.append(
            CatalogModel(id=name, parameters=shape.parameters, weights_gib=weights, disk_gb=disk, memory_gib=memory)
        )
    return listed


def _default_work(name: str, algorithm: str) -> Work:
    environment = {"dataset": "any"} | ({"reward": "exact"} if ALGORITHMS[algorithm].objective == "reward" else {})
    train = {"teacher_model": name} if ALGORITHMS[algorithm].objective == "kl" else {}
    spec = parse_spec({"model": name, "algorithm": algorithm, "environment": environment, "train": train})
    return Work(spec, estimated_profile(spec, MODELS[name], MODELS[name] if train else None))


def quoted_providers(spec: RunSpec, defaults: Sequence[str]) -> Sequence[str]:
    """A run that would stay on this machine costs nothing, so whoever asks its price means a rented one."""
    priced = tuple(filter(listed_offers, USUAL_CLOUDS))
    return spec.gpu.named_providers or (priced if set(defaults) <= LOCAL_PROVIDERS else defaults)


def make_quote(spec: RunSpec, profile: Profile, offers: Iterable[Offer], defaults: Sequence[str] = ()) -> Quote:
    """The quote for the best of `offers`. `defaults` are the providers of a spec that names none."""
    offers = list(offers)
    best, *others = rank(spec, profile, offers)
    offer = best.offer
    work = Work(spec, profile, offer.count, best.sharded, nodes=offer.nodes)
    plan = plan_of(work, offer) if offer.gpu != CPU else None
    parts = _parts(work, plan, offer)
    warnings = [*_about_caps(work, best, parts, offers), *_warnings(work, best, plan)]
    warnings += about_unkept_caps(spec.gpu.named_providers or [offer.provider])
    if not spec.gpu.named_providers and offer.provider not in defaults:
        warnings.append(
            f'the spec names no provider, so this is not rented until you set gpu.provider = "{offer.provider}"'
        )
    distinct: dict[tuple[str, str, int, int], Placement] = {}
    for one in (best, *others):
        distinct.setdefault((one.offer.provider, one.offer.gpu, one.offer.count, one.offer.nodes), one)
    return Quote(
        **_choice(work, best).model_dump(),
        steps=work.steps,
        disk_gb=best.disk_gb,
        caps=quoted_caps(spec.gpu, cap_basis(spec, profile), offer.hourly_usd, best.seconds),
        parts=parts | {name: Part(seconds=0, usd=usd) for name, usd in api_fees(work).items()},
        plan=asdict(plan) if plan else None,
        estimated=bool(profile.estimated or guessed_sizes(profile)),
        assumptions=[*_about_data(work, plan, offer), *about_machine(work, offer)],
        warnings=warnings,
        alternatives=[_choice(work, one) for one in list(distinct.values())[1 : 1 + ALTERNATIVES]],
    )


def about_unkept_caps(providers: Iterable[str]) -> list[str]:
    """A warning for each cloud, since at none can a machine both keep its work and end its bill without the server."""
    return [
        f"while the server is off or offline, a machine at {name} stops at the cap and keeps its work, "
        "but its disk bills on until the server is back"
        if PROVIDERS[name].ends_itself
        else f"a machine at {name} cannot end itself: while the server is off or offline, it bills on past any cap"
        for name in providers
        if PROVIDERS[name].is_cloud
    ]


def _choice(work: Work, placed: Placement) -> Choice:
    offer = placed.offer
    machine_usd = placed.total_usd if offer.hourly_usd else 0
    return Choice(
        **offer.model_dump(include={"provider", "gpu", "count", "nodes", "hourly_usd"}),
        **placed.model_dump(include={"sharded", "memory_gib", "step_seconds", "seconds"}),
        total_usd=None if machine_usd is None else machine_usd + api_usd(work),
        outlasts_time_cap=outlasts(work.spec, placed),
    )


def _parts(work: Work, plan: Plan | None, offer: Offer) -> dict[str, Part]:
    if not plan or offer.gpu not in GPUS:
        return {}
    as_one_machine = timeline(replace(work, nodes=1), plan, GPUS[offer.gpu], offer.provider in CLOUDS)
    times = asdict(as_one_machine)
    if work.nodes > 1:
        times["network"] = timeline(work, plan, GPUS[offer.gpu], offer.provider in CLOUDS).total - as_one_machine.total
    times["training"] += times.pop("saves")
    if not work.spec.environment.judge:
        del times["judge"]
    return {name: Part(seconds=seconds, usd=seconds * offer.hourly_usd / 3600) for name, seconds in times.items()}


def _about_caps(work: Work, best: Placement, parts: dict[str, Part], offers: list[Offer]) -> Iterator[str]:
    fees = api_usd(work)
    gpu = work.spec.gpu
    seconds = best.seconds or 0
    usd = (best.total_usd or 0) + fees
    setup = parts.get("setup", Part(seconds=0, usd=0))

    def then(within_setup: bool) -> str:
        if within_setup:
            return "Set-up alone takes more, so nothing would be trained"
        return "It would stop there with a checkpoint, and can be resumed"

    if outlasts(work.spec, best):
        cap = gpu.max_wall_seconds or 0
        yield (
            f"the run needs about {duration(seconds)}, and would outlast its time cap of {duration(cap)} "
            f"(gpu.max_wall_seconds). {then(cap < setup.seconds)}"
        )
        if quicker := _within_caps(work, offers):
            yield (
                f'with gpu.prefer = "time" it would finish within the cap: {duration(quicker.seconds or 0)} and '
                f"{dollars((quicker.total_usd or 0) + fees)} on {quicker.offer.count} x {quicker.offer.gpu}"
            )
    limit = gpu.max_cost_usd
    if limit and usd > limit:
        beyond = f"beyond gpu.max_cost_usd = {limit:g}"
        yield f"the run needs about {dollars(usd)}, {beyond}. {then(limit < setup.usd)}"
    hourly = best.offer.hourly_usd
    paid_for = limit and hourly and (limit - fees) / hourly * 3600
    rooms = {"max_wall_seconds": gpu.max_wall_seconds, "max_cost_usd": paid_for} if parts else {}
    for key, room in rooms.items():
        reserved = min(RESERVED_SECONDS, RESERVED_SHARE * (room or 0))
        if room and seconds <= room < seconds + reserved:
            yield f"gpu.{key} may end the run early: it is stopped {duration(reserved)} before a cap, to save"


def _within_caps(work: Work, offers: list[Offer]) -> Placement | None:
    """Ranking by cost sees only each class's smallest count, though a larger one may keep the caps."""
    spec = work.spec.model_copy(update={"gpu": work.spec.gpu.model_copy(update={"prefer": "time"})})
    first = rank(spec, work.profile, offers)[0]
    affordable = (first.total_usd or 0) + api_usd(work) <= (spec.gpu.max_cost_usd or math.inf)
    return first if first.seconds and affordable and not outlasts(spec, first) else None


def _warnings(work: Work, best: Placement, plan: Plan | None) -> Iterator[str]:
    offer = best.offer
    teacher = work.profile.teacher
    if offer.gpu == CPU:
        weights = 4 * sum(shape.parameters for shape in (work.model, teacher) if shape) / GIB
        if 0 < offer.memory_gib < weights:
            yield f"on a CPU the weights alone take {weights:,.0f} GiB, and this machine has {offer.memory_gib:,.0f}"
    if teacher and abs(teacher.vocabulary / work.model.vocabulary - 1) > PADDING:
        yield (
            f"the teacher's vocabulary has {teacher.vocabulary:,} tokens and the student's {work.model.vocabulary:,}; "
            "a teacher with another tokenizer is aligned by text, and its time is quoted for the student's tokens"
        )
    if work.spec.train.teacher_url and work.spec.train.teacher_input_usd_per_million is None:
        yield UNPRICED
    if work.spec.environment.judge and work.spec.environment.judge.input_usd_per_million is None:
        yield UNPRICED_JUDGE
    if work.profile.estimated:
        yield f"this is an estimate: {work.profile.estimated}"
    yield from guessed_sizes(work.profile)
    if offer.gpu != CPU and work.needs_sampler and not work.model.vllm:
        yield "the run is priced with transformers as its sampler, since the workers' vLLM cannot run this model"
    if plan:
        yield from _about_last_resorts(work, plan)
        work = work.under(plan)
    if offer.count > 1:
        how = "FSDP2" + (" with a tensor-parallel sampler" if work.needs_vllm else "") if best.sharded else "DDP"
        yield f"training on several GPUs ({how}) has not yet run on real ones; its speed and memory are modelled"
    if offer.gpu != CPU and not work.model.packs:
        sampling = "; sampling it on a GPU is untested" if work.needs_sampler and work.model.vllm else ""
        yield (
            f"`{work.model.family}` is not known to pack, so it is priced at one sequence at a time, which is "
            f"slow; the run tests sequence packing at its start, and uses it if the results are the same{sampling}"
        )


def _about_last_resorts(work: Work, plan: Plan) -> Iterator[str]:
    if plan.one_copy:
        yield (
            "vLLM's copy of the weights does not fit beside the trainer's, so transformers samples the verdict, more "
            "slowly; that has not yet run on a GPU, and its speed and memory are modelled"
        )
    if plan.offload:
        host_gib = work.gpus * offloaded_bytes(work, plan, plan.pack_tokens) / GIB
        yield (
            f"the longest rows fit only with their activations offloaded, which takes {host_gib:,.0f} GiB of host "
            "memory; that has not yet run on a GPU, and machines are not chosen by their host memory"
        )


def guessed_sizes(profile: Profile) -> list[str]:
    """A warning for each model that has not been built."""
    return [
        f"the {role} is a `{shape.family}`, which has not been built here: its class and layers are unchecked, and its "
        f"sizes ({shape.parameters / 1e9:.3g}B parameters) are estimates. The command checks them where the `train` "
        "extra is installed"
        for role, shape in (("model", profile.model), ("teacher", profile.teacher))
        if shape and shape.guessed
    ]


def without_vllm(shape: ModelShape) -> list[str]:
    """A note, if the workers' vLLM cannot do all of its work for this model."""
    work = "serves" if shape.vllm else "samples and serves"
    return [] if vllm_serves(shape) else [f"On a GPU, transformers {work} this model, more slowly than vLLM would."]


def _about_data(work: Work, plan: Plan | None, offer: Offer) -> Iterator[str]:
    profile = work.profile
    rows = counted(profile.rows.count, "prompt" if work.spec.has_rollouts else "row")
    yield f"{rows} of {profile.rows.tokens:,.0f} tokens on average, and {counted(profile.cases.count, 'held-out case')}"
    if isinstance(work.spec, SweepSpec):
        rungs = ", ".join(f"{rung.trials} to {rung.share:.0%}" for rung in rungs_for(len(work.spec.points)))
        yield f"the trials train this far into their steps: {rungs}"
        yield "each trial has the largest value of every swept key, and none diverges"
    if work.spec.has_rollouts:
        line = f"every sampled turn uses all its {profile.turn_tokens:,} tokens and is trained"
        if plan and offer.gpu in GPUS:
            less = replace(work, completions=SHORT_COMPLETIONS)
            short = timeline(less, plan, GPUS[offer.gpu], offer.provider in CLOUDS)
            usd = short.total * offer.hourly_usd / 3600 + api_usd(less)
            cost = f" and costs {dollars(usd)}" if usd else ""
            line += f"; at a quarter of that, the run takes {duration(short.total)}{cost}"
        yield line
    if work.sampled_rows > work.rows:
        yield f"dynamic sampling takes the most that it may, {counted(work.sampled_rows, 'prompt')} a step"
    if profile.multi_turn and work.needs_sampler:
        image = f", and an image of {profile.reply_image:,} tokens before each later turn"
        yield f"an episode has {TYPICAL_TURNS} turns, with replies as long{image if profile.reply_image else ''}"
    if profile.images:
        yield "an image costs what its tokens would as text; the vision tower's own time is left out"
    if work.spec.environment.id:
        yield "the environment's own code takes no time"
    if work.spec.train.teacher_url:
        calls = teacher_usage(work)
        yield (
            f"the teacher's API reads {calls.tokens:,.0f} tokens, counted as the student's, "
            f"in {counted(round(calls.number), 'call')} of {duration(CALL_SECONDS)} each"
        )
    yield from about_judge(work)


def about_judge(work: Work) -> Iterator[str]:
    """What a quote assumes of a judge, if there is one."""
    if work.spec.environment.judge:
        asked = judge_usage(work)
        most = f"; if it reasons up to its limit, it costs {dollars(asked.most_usd)}" if asked.most_usd else ""
        yield (
            f"the judge reads {asked.read:,.0f} tokens and writes {asked.written:,.0f}, "
            f"in {counted(round(asked.calls), 'call')} with no rate limit{most}"
        )


def about_machine(work: Work, offer: Offer) -> Iterator[str]:
    """What a quote assumes of the machine."""
    gpu = work.spec.gpu
    if gpu.count not in COUNTS:
        yield f"a ceiling of {gpu.count} GPUs is rounded down to {wanted_counts(work.spec)[-1]}"
    if gpu.nodes > 1 and not PROVIDERS[offer.provider].has_gangs:
        yield f"gpu.nodes has no effect at {offer.provider}, where a run has one machine"
    elif gpu.nodes > 1 and offer.nodes == 1:
        yield f"gpu.nodes is a ceiling, and of the machines on offer a single one is best by {gpu.prefer} (gpu.prefer)"
    if offer.gpu not in GPUS:
        yield f"the speed of {'a CPU' if offer.gpu == CPU else offer.gpu} is not modelled"
    elif GPUS[offer.gpu] is not MEASURED:
        yield f"speed is scaled from measurements on an {MEASURED.name}, by the GPUs' data sheets"
    if offer.nodes > 1 and offer.gpu in GPUS:
        yield (
            f"the network between its {offer.nodes} machines is modelled, not measured: {8 * NETWORK_RATE / 1e9:.0f} "
            f"Gbit/s, {NETWORK_LATENCY * 1e3:g} ms for a small all-reduce, and no fee for traffic"
        )
    if offer.provider in CLOUDS:
        yield f"the machine boots in {duration(BOOT_SECONDS)} and downloads at {DOWNLOAD_RATE / 1e6:.0f} MB/s"
        spot = ", which may be a cheaper interruptible one" if gpu.spot else ""
        if listed_offers(offer.provider):
            yield f"prices are list prices from 2026; just before renting, the live offer replaces them{spot}"
        if not (gpu.max_cost_usd and gpu.max_wall_seconds):
            yield "a default cap follows the machine that is rented; set gpu.max_cost_usd for a fixed limit"
