"""What an audit has found."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel

Status = Literal["passed", "failed", "unchecked"]
NAMES = (
    *("spec", "environment", "model", "tokenizer", "teacher", "checkpoints"),
    *("hand-overs", "episodes", "weights", "log-probs", "learning"),
)
MOST_ALIKE = 5


class AuditCheck(BaseModel):
    name: str
    status: Status
    detail: str


class AuditReport(BaseModel):
    run: str
    ok: bool
    """Nothing has failed."""
    complete: bool
    """Nothing was left unchecked."""
    checks: list[AuditCheck]


def failed(name: str, detail: str) -> AuditCheck:
    return AuditCheck(name=name, status="failed", detail=detail)


def unchecked(name: str, detail: str) -> AuditCheck:
    return AuditCheck(name=name, status="unchecked", detail=detail)


def passed_unless(found: Iterable[AuditCheck], name: str, detail: str | None) -> list[AuditCheck]:
    """`found`, after a pass if there is a `detail` to tell and none of them has failed."""
    found = list(found)
    is_clean = detail and all(one.status != "failed" for one in found)
    return [AuditCheck(name=name, status="passed", detail=detail or ""), *found] if is_clean else found


def report_of(run: str, checks: Iterable[AuditCheck]) -> AuditReport:
    distinct = list({(one.name, one.status, one.detail): one for one in checks}.values())
    totals, seen, shown = Counter((one.name, one.status) for one in distinct), Counter[tuple[str, str]](), []
    for one in sorted(distinct, key=lambda one: NAMES.index(one.name)):
        kind = one.name, one.status
        seen[kind] += 1
        more = f" (and {totals[kind] - MOST_ALIKE:,} more such)" if totals[kind] > MOST_ALIKE == seen[kind] else ""
        shown += [one.model_copy(update={"detail": one.detail + more})] if seen[kind] <= MOST_ALIKE else []
    statuses = {one.status for one in shown}
    return AuditReport(run=run, ok="failed" not in statuses, complete="unchecked" not in statuses, checks=shown)


def some_of(names: Sequence[object], most: int = 3) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
