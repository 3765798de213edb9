"""The server's part of `flash doctor`. It asks each provider for its listing and its offers, and launches nothing."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from sqlalchemy import func, select

from flash.common.addresses import reach_of
from flash.core.accounts import OPERATORS
from flash.core.checkup import Check, Checkup, Examination
from flash.core.errors import InputError, first_line
from flash.core.machines import COUNTS, CPU, PROVIDERS
from flash.core.wording import counted
from flash.plan.gpus import GPUS
from flash.plan.placement import rank
from flash.providers.base import BillingApi, DeclinedError, OfferQuery, Provider, ProviderError
from flash.providers.cloud_api import CloudApi
from flash.providers.registry import provider_class
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import OPEN, MachineRow
from flash.server.placement.offers import known_offers
from flash.server.placement.readiness import Models, model_obstacles, obstacles
from flash.server.pool.members import all_members, view_member
from flash.server.runs.views import view_lineage
from flash.spec.schema import GpuSpec, RunSpec
from flash.spec.validation import parse_spec


def examine(plane: ControlPlane, org: str, asked: Examination) -> Checkup:
    """Checks the providers, the URL that workers call, and the spec if there is one."""
    spec = parse_spec(asked.spec) if asked.spec is not None else None
    needed: list[str] = [*((spec and spec.gpu.named_providers) or plane.default_providers)]
    if org == OPERATORS:
        with ThreadPoolExecutor(len(PROVIDERS)) as threads:
            checks = list(threads.map(lambda name: _check_provider(plane, name, needed, spec), PROVIDERS))
        if spec and "ssh" in needed and "ssh" in plane.providers:
            checks += _check_hosts(plane.providers["ssh"], spec.gpu)
        if asked.billing:
            checks += [_check_billing(plane, name) for name in needed if name in plane.providers]
    else:  # Others learn nothing of the operator's machines, and cannot use up a cloud's rate limit.
        checks = [_check_offered(plane, name) for name in dict.fromkeys([*plane.providers, *needed])]
    # What would stop a run is asked of the code that stops it, so that the two cannot disagree.
    # One that is needed and not set up counts too, so that all that it lacks is told at once.
    in_question = dict.fromkeys([*plane.providers, *needed])
    remote = [one for one in in_question if PROVIDERS[one].is_cloud or provider_class(one).capabilities.in_cluster]
    checks += _check_obstacles("workers' URL", {name: obstacles(plane, name) for name in remote})
    url = plane.settings.public_url or ""
    if url.startswith("http:") and reach_of(url) == "public":
        detail = f"{url} is not HTTPS, so workers' tokens and runs' secrets cross the internet in the clear"
        checks.append(Check(subject="workers' URL", status="warning", detail=detail, advice="put TLS in front of it"))
    if spec:
        checks += _check_spec(plane, org, spec, needed, asked)
    return Checkup.of(checks, needed)


def _check_offered(plane: ControlPlane, name: str) -> Check:
    if name in plane.providers:
        return Check(subject=name, status="ok", detail="this server offers it")
    return Check(subject=name, status="failed", detail="this server does not offer it", advice="ask its operator")


def _check_provider(plane: ControlPlane, name: str, needed: Sequence[str], spec: RunSpec | None) -> Check:
    provider = plane.providers.get(name)
    if provider is None:
        cause = plane.unconfigured.get(name, "it is not set up")
        with plane.reads.begin() as session:
            stranded = session.scalar(select(func.count()).where(OPEN, MachineRow.provider == name))
        untouched = name not in needed and "is not set" in cause and not stranded
        advice = "set it where the server starts" if "is not set" in cause else "mend that where the server starts"
        if stranded:
            cause += f", so {counted(stranded, 'open machine')} there cannot be watched or ended"
        return Check(subject=name, status="off" if untouched else "failed", detail=cause, advice=advice)
    hosts = tuple(spec.gpu.hosts or ()) if spec else ()
    if provider_class(name).capabilities.is_dialled and not hosts:
        return Check(subject=name, status="off", detail="no host is named", advice="check a spec with `gpu.hosts`")
    try:
        machines = provider.machines()
        offers = provider.offers(OfferQuery(COUNTS, hosts=hosts))
    except Exception as error:  # One provider's fault must not hide the others' lines.
        advice = "check that it is up, and that the server can reach it"
        if isinstance(error, DeclinedError):
            is_explained = not isinstance(provider, CloudApi) or "_API_KEY" in str(error)
            advice = "" if is_explained else "check its key and account"
        return Check(subject=name, status="failed", detail=first_line(error), advice=advice)
    capabilities = provider_class(name).capabilities
    prefix = "" if capabilities.runs_processes else plane.machine_prefix
    ours = [one for one in machines if one.name.startswith(prefix)]
    free = sum(one.available for one in offers)
    seen = counted(len(offers), "offer") + (f" ({free} free)" if free < len(offers) else "")
    accepted = "key accepted, " if isinstance(provider, CloudApi) else ""
    detail = f"{accepted}{seen}, {counted(len(ours), 'open machine')}"
    if capabilities.has_members:
        return _check_members(plane, name, detail, used=name in needed, needed=bool(spec) and list(needed) == [name])
    if not offers:
        return Check(subject=name, status="warning", detail=detail, advice="runs wait until it has a machine")
    if unknown := {one.gpu for one in offers} - {*GPUS, CPU}:
        detail += f"; `flash gpus` has no class {' or '.join(sorted(unknown))}"
        return Check(subject=name, status="warning", detail=detail, advice="runs there get no estimated time or price")
    return Check(subject=name, status="ok", detail=detail)


def _check_hosts(provider: Provider, gpu: GpuSpec) -> list[Check]:
    """A run goes on without the hosts that fail, so nothing else names them."""
    hosts = tuple(gpu.hosts or ())

    def fault_of(host: str) -> str | None:
        try:
            provider.offers(OfferQuery(COUNTS, hosts=(host,)))
        except ProviderError as error:
            return first_line(error)
        return None

    with ThreadPoolExecutor() as threads:
        faults = dict(zip(hosts, threads.map(fault_of, hosts), strict=True))
    working = tuple(host for host in hosts if not faults[host])
    if not working:  # The provider's own line says why.
        return []
    checks = [Check(subject="host", status="warning", detail=fault) for fault in faults.values() if fault]
    if gpu.nodes > 1 and all(one.nodes == 1 for one in provider.offers(OfferQuery(COUNTS, nodes=2, hosts=working))):
        advice = "a gang needs alike hosts, each logged in to at a private address or with one in FLASH_GANG_ADDRESS"
        checks.append(Check(subject="host", status="warning", detail="no two can form a gang", advice=advice))
    return checks


def _check_billing(plane: ControlPlane, name: str) -> Check:
    provider = plane.providers[name]
    if not isinstance(provider, BillingApi):
        return Check(subject="billing", status="off", detail=f"{name} has no billing API, so costs are by listed rates")
    now = plane.clock()
    try:
        provider.billed(now - timedelta(days=1), now)
    except ProviderError as error:
        advice = "let the key read billing, or costs stay by listed rates"
        return Check(subject="billing", status="warning", detail=first_line(error), advice=advice)
    return Check(subject="billing", status="ok", detail=f"the billing API of {name} answers in its documented form")


def _check_members(plane: ControlPlane, name: str, seen: str, used: bool, needed: bool) -> Check:
    with plane.sessions.begin() as session:
        members = [view_member(session, member, plane.clock()) for member in all_members(session)]
    away = [f"{member.name} is {member.state}" for member in members if member.state in ("silent", "outdated")]
    detail = ", ".join([counted(len(members), "member"), seen, *away]) if members else "no machine has joined"
    if members and not away:
        return Check(subject=name, status="ok", detail=detail)
    advice = f"run `flash worker join URL` {'there, with the same Flash as the server' if away else 'on one'}"
    if needed and len(away) == len(members):
        return Check(subject=name, status="failed", detail=detail, advice=advice)
    return Check(subject=name, status="warning" if used or away else "off", detail=detail, advice=advice)


def _check_spec(plane: ControlPlane, org: str, spec: RunSpec, names: Sequence[str], asked: Examination) -> list[Check]:
    teacher = None
    checks = []
    try:
        with plane.sessions.begin() as session:
            spec, _, teacher = view_lineage(session, org, spec)
        offers = [known_offers(plane, spec, [name], asked.device) for name in names]
        if offers and all(offers):  # Only the [gpu] keys are judged: memory depends on the data.
            rank(spec, None, [offer for some in offers for offer in some])
    except InputError as error:
        checks.append(Check(subject="spec", status="failed", detail=str(error), advice="change the spec"))
    models = Models(spec, teacher, plane.hub_token(org, asked.hf_token))
    models = models._replace(uploaded=[name for _, name, _ in models.named()])  # As `flash train` would see to.
    found = {name: model_obstacles(plane, name, models) for name in names if not PROVIDERS[name].is_local}
    return checks + _check_obstacles("workers' model", found)


def _check_obstacles(subject: str, found: dict[str, list[str]]) -> list[Check]:
    """An obstacle's own words say what to do."""
    texts = dict.fromkeys(text for some in found.values() for text in some)
    checks = [Check(subject=subject, status="failed", detail=text) for text in texts]
    if clear := [name for name, some in found.items() if not some]:
        checks.append(Check(subject=subject, status="ok", detail=f"no obstacle for {', '.join(clear)}"))
    return checks
