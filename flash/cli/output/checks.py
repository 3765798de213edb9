"""What `flash doctor` and `flash runs audit` have found."""

from typing import TYPE_CHECKING

from flash.cli.output import console
from flash.core.checkup import Check, Checkup
from flash.core.wording import counted

if TYPE_CHECKING:
    from flash.audit.findings import AuditReport

_DOCTOR_STYLES = {"ok": "green", "off": "dim", "warning": "yellow", "failed": "bold red"}
_AUDIT_STYLES = {"passed": "green", "failed": "bold red", "unchecked": "yellow"}
# Programs read the subjects in `--json`, so those keep their names.
_LABELS = {"plane": "server", "server": "server libraries", "trainer": "trainer extra", "cards": "GPUs"}


def label_of(check: Check) -> str:
    """What its subject is called in the terminal."""
    return _LABELS.get(check.subject, check.subject)


def words_of(check: Check) -> str:
    """What was found, and what to do about it."""
    return "; ".join(filter(None, [check.detail.rstrip("."), check.advice]))


def show_checkup(checkup: Checkup) -> None:
    """`flash doctor`."""
    width = max(len(label_of(check)) for check in checkup.checks)
    for check in checkup.checks:
        line = f"{label_of(check):{width}}  {words_of(check)}".replace("\n", "\n" + " " * (width + 11))
        console.labelled(f"{check.status:9}", _DOCTOR_STYLES[check.status], line)
    failed = sum(check.status == "failed" for check in checkup.checks)
    console.say(f"\n{counted(failed, 'check')} failed." if failed else "\nNo check failed.")


def show_audit(report: "AuditReport") -> None:
    """`flash runs audit`."""
    for one in report.checks:
        console.labelled(f"{one.status:<10}", _AUDIT_STYLES[one.status], f"{one.name:<12} {one.detail}")
    failed = dict.fromkeys(one.name for one in report.checks if one.status == "failed")
    left = dict.fromkeys(one.name for one in report.checks if one.status == "unchecked")
    if failed:
        console.say(f"\n{report.run} failed its audit: {', '.join(failed)}.", "bold red")
    else:
        rest = f", but not all could be checked: {', '.join(left)}" if left else ""
        console.say(f"\n{report.run} passed its audit{rest}.", "bold yellow" if left else "bold green")
