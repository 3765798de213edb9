"""What an audit has found."""

from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel

Status = Literal["passed", "failed", "unchecked"]
# In the report's order. `hand-overs` is the check of the weight syncs from the trainer to the sampler.
INPUT_CHECKS = ("spec", "environment", "model", "tokenizer")
NAMES = (*INPUT_CHECKS, "teacher", "checkpoints", "hand-overs", "episodes", "weights", "log-probs", "learning")
MOST_ALIKE = 5


class AuditCheck(BaseModel):
    """One line of the report."""

    name: str
    status: Status
    detail: str


class AuditReport(BaseModel):
    """What `flash runs audit` prints."""

    run: str
    ok: bool
    """Nothing has failed."""
    complete: bool
    """Nothing was left unchecked."""
    checks: list[AuditCheck]


def failed(name: str, detail: str) -> AuditCheck:
    """A check that found a fault."""
    return AuditCheck(name=name, status="failed", detail=detail)


def unchecked(name: str, detail: str) -> AuditCheck:
    """A check that could not be made."""
    return AuditCheck(name=name, status="unchecked", detail=detail)


def passed_unless(found: Iterable[AuditCheck], name: str, detail: str) -> list[AuditCheck]:
    """`found`, after a pass if there is a `detail` to give and none of them has failed."""
    found = list(found)
    is_clean = detail and all(one.status != "failed" for one in found)
    return [AuditCheck(name=name, status="passed", detail=detail), *found] if is_clean else found


def report_of(run: str, checks: Iterable[AuditCheck]) -> AuditReport:
    """The distinct checks in order, with at most MOST_ALIKE of each name and status."""
    distinct = {(one.name, one.status, one.detail): one for one in checks}.values()
    alike: dict[tuple[str, str], list[AuditCheck]] = {}
    shown = []
    for one in sorted(distinct, key=lambda one: NAMES.index(one.name)):
        group = alike.setdefault((one.name, one.status), [])
        group.append(one.model_copy())
        if len(group) <= MOST_ALIKE:
            shown.append(group[-1])
    for group in alike.values():
        if len(group) > MOST_ALIKE:
            group[MOST_ALIKE - 1].detail += f" (and {len(group) - MOST_ALIKE:,} more such)"
    statuses = {one.status for one in shown}
    return AuditReport(run=run, ok="failed" not in statuses, complete="unchecked" not in statuses, checks=shown)


def some_of(names: Sequence[object], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
