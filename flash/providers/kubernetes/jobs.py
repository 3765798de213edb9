"""A machine as a Job with a Secret, and a Job as a machine."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from flash.core.machines import CPU
from flash.providers.base import LaunchRequest, Machine
from flash.providers.kubernetes.api import Json
from flash.providers.kubernetes.nodes import RESOURCE

LABEL, PRICE = "flash/machine", "flash/hourly-usd"
_HOPELESS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


class KubernetesSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FLASH_KUBERNETES_", env_ignore_empty=True)

    namespace: str = Field(default="", pattern=r"^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$")
    context: str | None = None
    card_hourly_usd: float = Field(default=0, ge=0, allow_inf_nan=False)
    cpu_runs: int = Field(default=0, ge=0)
    runtime_class: str | None = None
    models: Path | None = None
    models_claim: str | None = None
    pending_seconds: float = Field(default=300, ge=0)


def job_for(order: LaunchRequest, settings: KubernetesSettings) -> Json:
    worker: Json = {
        "name": "worker",
        "image": order.image,
        "command": [word.replace("$", "$$") for word in order.command],  # Or the kubelet would expand $(NAME).
        "envFrom": [{"secretRef": {"name": order.name}}],
        "resources": {"requests": {"ephemeral-storage": f"{order.disk_gb}G"}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod: Json = {
        "containers": [worker],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        "restartPolicy": "Never",
        "runtimeClassName": settings.runtime_class,
        "automountServiceAccountToken": False,  # A user's code runs here.
        "enableServiceLinks": False,  # A Service's variables could pass for settings, as FLASH_PORT would.
        "shareProcessNamespace": True,  # The worker is then not process 1, which ignores signals and must reap orphans.
    }
    if order.offer.gpu == CPU:
        worker["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]  # vLLM's image asks for every GPU.
    else:
        worker["resources"]["limits"] = {RESOURCE: str(order.offer.count)}
        pod["nodeSelector"] = json.loads(order.offer.key)
        pod["tolerations"] = [{"key": RESOURCE, "operator": "Exists"}]
    if settings.models:
        worker["volumeMounts"].append({"name": "models", "mountPath": str(settings.models), "readOnly": True})
        pod["volumes"].append({"name": "models", "persistentVolumeClaim": {"claimName": settings.models_claim}})
    labels = {LABEL: order.name, "app.kubernetes.io/managed-by": "flash"}
    return {
        "metadata": {"name": order.name, "labels": labels, "annotations": {PRICE: str(order.offer.hourly_usd)}},
        "spec": {
            "backoffLimit": 0,  # The server makes the next attempt, with a new token.
            "ttlSecondsAfterFinished": 3600,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def secret_for(order: LaunchRequest, job: Json) -> Json:
    """The Job owns it, so that it goes when the Job does."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": order.name, "uid": job["metadata"]["uid"]}
    metadata = {"name": order.name, "labels": {LABEL: order.name}, "ownerReferences": [owner]}
    return {"metadata": metadata, "immutable": True, "stringData": dict(order.variables)}


def machine_of(job: Json, pod: Json | None, pending_seconds: float) -> Machine:
    about = job["metadata"]
    created_at = datetime.fromisoformat(about["creationTimestamp"])
    state, detail = _state(job, pod, overdue=(datetime.now(UTC) - created_at).total_seconds() > pending_seconds)
    return Machine(
        about["name"], about["name"], state, float(about.get("annotations", {}).get(PRICE, 0)), created_at, detail
    )


def is_over(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _state(
    job: Json, pod: Json | None, overdue: bool
) -> tuple[Literal["starting", "running", "failed", "ending"], str]:
    if "deletionTimestamp" in job["metadata"]:
        return "ending", ""
    if pod is None:
        if job["status"].get("failed") or job["status"].get("succeeded"):
            return "failed", "its pod was deleted"
        refused = "the Job has made no pod; its events say why, such as a quota or an admission policy"
        return ("failed", refused) if overdue else ("starting", "")
    status = pod["status"]
    worker: Json = next((one["state"] for one in status.get("containerStatuses", []) if one["name"] == "worker"), {})
    if is_over(pod) or "terminated" in worker:
        return "failed", _words(status) or _words(worker.get("terminated", {}))
    if "deletionTimestamp" in pod["metadata"]:
        return "failed", "its pod was deleted"
    if status.get("phase") == "Running":
        return "running", ""
    unscheduled = (
        one for one in status.get("conditions", []) if one["type"] == "PodScheduled" and one["status"] == "False"
    )
    hitch: Json = worker.get("waiting") or next(unscheduled, {})
    stuck = overdue and hitch.get("reason") not in (None, "ContainerCreating", "PodInitializing")  # A pull takes long.
    return "failed" if stuck or hitch.get("reason") in _HOPELESS else "starting", _words(hitch)


def _words(status: Json) -> str:
    code = f"exit status {status['exitCode']}" if "exitCode" in status else None
    return ": ".join(filter(None, [status.get("reason"), code, status.get("message", "").strip()[-500:]]))
