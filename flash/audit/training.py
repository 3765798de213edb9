"""What the record says of a run's steps: each update reached the sampler, and something was learnt."""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterator

from flash.audit.bundle import AuditBundle, BundlePart
from flash.audit.findings import AuditCheck, failed, passed_unless, some_of, unchecked
from flash.audit.inputs import NO_RECORD
from flash.core.audit_record import LONGEST_ENTRY, SamplingRound, Update
from flash.core.wire import EPISODES_FILE
from flash.core.wording import counted

_NO_SIGNAL = {
    "loss": "no row had a token to train on",
    "reward": "the rewards within every group were constant",
    "kl": "the teacher never differed from the student, or no answer could be distilled",
}


def check_training(bundle: AuditBundle) -> Iterator[AuditCheck]:
    """The checks `hand-overs`, `episodes` and `learning`."""
    if rounds := list(bundle.entries(SamplingRound)):
        versions = counted(len({one.version for one in rounds}), "version")
        detail = f"every weight sync reached the sampler, by the checksums of {versions} of its weights"
        yield from passed_unless(_weight_syncs(rounds), "hand-overs", detail)
    if bundle.records and bundle.spec.has_rollouts:
        yield from _episodes(bundle)
    yield from _learning(bundle)


def _weight_syncs(rounds: list[SamplingRound]) -> Iterator[AuditCheck]:
    for one in rounds:
        if one.is_stale:
            holder = "a GPU's sampler" if len(one.digests) > 1 else "the sampler"
            detail = f"the weight sync after step {one.version} was skipped: {holder} kept its earlier weights"
            yield failed("hand-overs", detail)
        elif len(one.digests) > 1 and not one.split:
            yield failed("hand-overs", f"after step {one.version}, the GPUs' samplers held different weights")


def _episodes(bundle: AuditBundle) -> list[AuditCheck]:
    found = []
    total = 0
    for part in (part for part in bundle.checkpoints if part.name in bundle.records):
        entries = bundle.records[part.name]
        read = {(one.version, one.weights) for one in entries if isinstance(one, SamplingRound)}
        try:
            named = _versions(part)
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
            found.append(failed("episodes", f"{part.name}/{EPISODES_FILE} cannot be read"))
            continue
        total += named.total()
        for step, version, weights in named:
            if version != step - 1 or (version, weights) not in read:
                detail = f"episodes of step {step} name version {version} ({weights}), which the sampler did not hold"
                found.append(failed("episodes", detail))
        if lacking := sorted({one.step for one in entries if isinstance(one, Update)} - {one[0] for one in named}):
            found.append(failed("episodes", f"{part.name} has no episodes of step {some_of(lacking)}"))
    return passed_unless(found, "episodes", f"{counted(total, 'episode')}, each sampled on-policy")


def _versions(part: BundlePart) -> Counter[tuple[int, int | None, str | None]]:
    with gzip.open(part.folder / EPISODES_FILE) as lines:
        episodes = map(json.loads, iter(lambda: lines.readline(LONGEST_ENTRY), b""))
        return Counter((int(one["step"]), one.get("version"), one.get("weights")) for one in episodes)


def _learning(bundle: AuditBundle) -> list[AuditCheck]:
    updates = list(bundle.entries(Update))
    if real := sum(one.signal and one.moved for one in updates):
        detail = f"{real:,} of {counted(len(updates), 'step')} had a learning signal and an update from it"
        return passed_unless([], "learning", detail)
    if len(updates) != (bundle.checkpoints[-1].step if bundle.checkpoints else 0):
        return [unchecked("learning", f"whether a step had both a signal and an update: {NO_RECORD}")]
    if not any(one.signal for one in updates):
        return [failed("learning", f"no step had a learning signal: {_NO_SIGNAL[bundle.spec.info.objective]}")]
    if not any(one.signal and one.applied for one in updates):
        return [failed("learning", "no step with a signal was applied: each gradient was zero or not finite")]
    cause = "weight decay was the only update" if bundle.spec.train.weight_decay else "the weights never moved"
    advice = "see train.max_grad_norm and train.learning_rate"
    return [failed("learning", f"{cause}, although there was a signal; {advice}")]
