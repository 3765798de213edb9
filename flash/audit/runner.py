"""Runs every check on a bundle."""

import os
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import TypeAdapter

from flash.audit.bundle import AuditBundle
from flash.audit.checkpoints import check_checkpoints
from flash.audit.findings import AuditCheck, AuditReport, report_of, unchecked
from flash.audit.inputs import NO_MODEL, check_inputs
from flash.audit.training import check_training


def audit(
    bundle: AuditBundle, model: Path | None, check_weights: Callable[[AuditBundle, Path], list[AuditCheck]]
) -> AuditReport:
    """Every check. `check_weights` makes those that need the `model`."""
    checks = [*check_inputs(bundle, model), *check_checkpoints(bundle), *check_training(bundle)]
    checks += check_weights(bundle, model) if model else weights_unchecked(NO_MODEL)
    if any(one.name == "learning" and one.status == "failed" for one in checks):  # The weights outweigh the record.
        checks = [one for one in checks if one.name != "learning" or one.status == "failed"]
    return report_of(bundle.run.id, checks)


def in_subprocess(bundle: AuditBundle, model: Path, trusts: bool = False) -> list[AuditCheck]:
    """The checks that load the model, in a process of their own: if it runs out of memory, only these are lost."""
    if not (find_spec("torch") and find_spec("peft")):
        return weights_unchecked("that needs torch and PEFT; install Flash with its [train] extra")
    variables = os.environ | {"TQDM_DISABLE": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    with TemporaryDirectory(prefix="flash-") as scratch:
        out = Path(scratch, "checks.json")
        command = [sys.executable, "-P", "-m", "flash.audit.weights", str(bundle.root), str(model), str(out)]
        command += ["trust"] if trusts else []
        process = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        status = process.returncode
        if not status:
            return TypeAdapter(list[AuditCheck]).validate_json(out.read_bytes())
    last = process.stderr.strip().rpartition("\n")[2]
    return weights_unchecked(
        f"the check was ended by signal {-status}, as when memory runs out" if status < 0 else last
    )


def weights_unchecked(why: str) -> list[AuditCheck]:
    """Those checks, left unchecked."""
    return [unchecked("weights", why), unchecked("log-probs", why)]
