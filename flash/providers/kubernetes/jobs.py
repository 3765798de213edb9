"""A machine as a Job with a Secret, a gang as an indexed Job, and a Job as a machine."""

import json
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from flash.core.gang import NODE_ADDRESS, NODE_RANK
from flash.core.machines import CPU
from flash.providers.base import LaunchRequest, Machine, MachineStatus
from flash.providers.gangs import state_of_gang
from flash.providers.kubernetes.api import Json
from flash.providers.kubernetes.nodes import RESOURCE

LABEL = "flash/machine"
PRICE = "flash/hourly-usd"
INDEX = "batch.kubernetes.io/job-completion-index"
_HOPELESS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


class KubernetesSettings(BaseSettings):
    """The FLASH_KUBERNETES_* variables."""

    model_config = SettingsConfigDict(env_prefix="FLASH_KUBERNETES_", env_ignore_empty=True)

    namespace: str = Field(default="", pattern=r"^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$")
    context: str | None = None
    card_hourly_usd: float = Field(default=0, ge=0, allow_inf_nan=False)
    cpu_runs: int = Field(default=0, ge=0)
    runtime_class: str | None = None
    models: Path | None = None
    models_claim: str | None = None
    pending_seconds: float = Field(default=300, ge=0)


def job_for(request: LaunchRequest, settings: KubernetesSettings) -> Json:
    """The Job's manifest."""
    worker: Json = {
        "name": "worker",
        "image": request.image,
        "command": [word.replace("$", "$$") for word in request.command],  # Or the kubelet would expand $(NAME).
        "envFrom": [{"secretRef": {"name": request.name}}],
        "resources": {"requests": {"ephemeral-storage": f"{request.disk_gb}G"}},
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
    if request.offer.gpu == CPU:
        worker["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]  # vLLM's image asks for every GPU.
    else:
        worker["resources"]["limits"] = {RESOURCE: str(request.offer.per_node)}
        pod["nodeSelector"] = json.loads(request.offer.key)
        pod["tolerations"] = [{"key": RESOURCE, "operator": "Exists"}]
    if settings.models:
        worker["volumeMounts"].append({"name": "models", "mountPath": str(settings.models), "readOnly": True})
        pod["volumes"].append({"name": "models", "persistentVolumeClaim": {"claimName": settings.models_claim}})
    labels = {LABEL: request.name, "app.kubernetes.io/managed-by": "flash"}
    job: Json = {
        "metadata": {"name": request.name, "labels": labels, "annotations": {PRICE: str(request.offer.hourly_usd)}},
        "spec": {
            "backoffLimit": 0,  # The server makes the next attempt, with a new token.
            "ttlSecondsAfterFinished": 3600,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
    if request.offer.nodes > 1:
        job["spec"] |= {"completionMode": "Indexed", "completions": request.offer.nodes}
        job["spec"]["parallelism"] = request.offer.nodes
        worker["env"] = [_from_field(NODE_RANK, f"metadata.annotations['{INDEX}']")]
        worker["env"].append(_from_field(NODE_ADDRESS, "status.podIP"))
        # Two pods on one node would not see each other's GPUs, and would leave other runs too few nodes.
        apart = {"labelSelector": {"matchLabels": {LABEL: request.name}}, "topologyKey": "kubernetes.io/hostname"}
        pod["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    return job


def network_policy_for(request: LaunchRequest, job: Json) -> Json:
    """Only a gang's own pods reach its ports, which have no authentication."""
    gang = {"matchLabels": {LABEL: request.name}}
    rules = {"podSelector": gang, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": gang}]}]}
    return {"metadata": _owned_by(job), "spec": rules}


def secret_for(request: LaunchRequest, job: Json) -> Json:
    """The worker's variables. No pod starts without it."""
    return {"metadata": _owned_by(job), "immutable": True, "stringData": dict(request.variables)}


def size_of(job: Json) -> int:
    """How many pods it runs at once."""
    return job["spec"].get("parallelism", 1)


def machine_of(job: Json, pods: list[Json], pending_seconds: float) -> Machine:
    """A Job and its pods, as a machine."""
    about = job["metadata"]
    created_at = datetime.fromisoformat(about["creationTimestamp"])
    overdue = (datetime.now(UTC) - created_at).total_seconds() > pending_seconds
    # Once a pod has failed, the Job deletes the others. The first says why.
    pods = sorted(pods, key=lambda pod: "deletionTimestamp" in pod["metadata"])
    states = [_state(job, pod, overdue) for pod in [*pods, *[None] * (size_of(job) - len(pods))]]
    state, detail = state_of_gang(states, size_of(job))
    hourly_usd = float(about.get("annotations", {}).get(PRICE, 0))
    return Machine(about["name"], about["name"], state, hourly_usd=hourly_usd, created_at=created_at, detail=detail)


def is_over(pod: Json) -> bool:
    """Whether all its containers have ended."""
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _owned_by(job: Json) -> Json:
    """The metadata of an object that goes when the Job does."""
    name = job["metadata"]["name"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
    return {"name": name, "labels": {LABEL: name}, "ownerReferences": [owner]}


def _from_field(variable: str, path: str) -> Json:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _state(job: Json, pod: Json | None, overdue: bool) -> tuple[MachineStatus, str]:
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
    conditions = status.get("conditions", [])
    unscheduled = (one for one in conditions if one["type"] == "PodScheduled" and one["status"] == "False")
    hitch: Json = worker.get("waiting") or next(unscheduled, {})
    stuck = overdue and hitch.get("reason") not in (None, "ContainerCreating", "PodInitializing")  # A pull takes long.
    return "failed" if stuck or hitch.get("reason") in _HOPELESS else "starting", _words(hitch)


def _words(status: Json) -> str:
    code = f"exit status {status['exitCode']}" if "exitCode" in status else None
    return ": ".join(filter(None, [status.get("reason"), code, status.get("message", "").strip()[-500:]]))
