"""What `--dry-run` adds for a run that would rent, or log in to a host: all that `flash doctor` finds in its way."""

from pathlib import Path

from flash.cli.output.checks import label_of, words_of
from flash.cli.preflight.doctor import check_secrets, check_server
from flash.client.login import shared_url
from flash.common.settings import load_settings
from flash.core.checkup import Check
from flash.core.errors import InputError
from flash.core.machines import CLOUDS
from flash.spec.schema import RunSpec


def missing_for_renting(spec: RunSpec, spec_folder: Path) -> list[Check]:
    """The checks that fail. A run that is not known to rent starts no server for this."""
    url = shared_url()
    providers = spec.gpu.named_providers or ([] if url else load_settings().default_providers)
    if {*CLOUDS, "ssh"}.isdisjoint(providers):
        return []
    checks = [*check_secrets(spec, spec_folder), *check_server(url, spec).needed_checks]
    return [check for check in checks if check.status == "failed"]


def refuse(missing: list[Check], beside: InputError | None = None) -> None:
    """Raises if anything is missing. `beside` is a fault of the spec or its data, which is told in the same error."""
    if missing:
        lines = [f"  {label_of(check)}: {words_of(check)}" for check in missing]
        other = [str(beside)] if beside and not any(str(beside) in check.detail for check in missing) else []
        raise InputError("\n".join([*other, "this run could not get a machine yet:", *lines])) from beside
