"""A stand-in for the kubelets of a cluster. It starts each scheduled pod's command as a real process."""

import base64
import re
import threading
from contextlib import suppress

import httpx

from flash.providers.kubernetes.jobs import INDEX
from tests.providers.cluster import PODS, SECRETS
from tests.support.fakes.container import Container

H100_LABELS = {
    "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
    "nvidia.com/gpu.memory": "81559",
    "nvidia.com/cuda.driver-version.major": "580",
}


class Kubelet:
    def __init__(self, cluster, folder, images):
        """`images` gives each image's own variables."""
        self.images = images
        self.containers = {}
        self.lets_pods_go = True
        self._cluster = cluster
        self._folder = folder
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()
        for container in self.containers.values():
            container.kill()

    def add_node(self, name, cards=0, labels=H100_LABELS, ready=True, **spec):
        has = {
            "cpu": "64",
            "memory": "512Gi",
            "pods": "110",
            "ephemeral-storage": "900Gi",
            "nvidia.com/gpu": str(cards),
        }
        status = {"capacity": has, "allocatable": has, "conditions": [{"type": "Ready", "status": str(ready)}]}
        if cards:
            spec.setdefault("taints", [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}])
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels if cards else {})}
        self._cluster("POST", "/api/v1/nodes", {"metadata": metadata, "spec": spec, "status": status})

    def _run(self):
        while not self._stopped.wait(0.1):
            for name, pod in self._cluster.named(PODS).items():
                with suppress(httpx.HTTPError):  # It went meanwhile.
                    if pod["spec"].get("nodeName"):
                        self._tend(f"{PODS}/{name}", pod)

    def _tend(self, path, pod):
        job = pod["metadata"]["labels"]["job-name"]
        fields = {f"metadata.annotations['{key}']": one for key, one in pod["metadata"].get("annotations", {}).items()}
        if index := fields.get(f"metadata.annotations['{INDEX}']"):
            job += f"-{index}"
            fields["status.podIP"] = "127.0.0.1"
        (wanted,) = pod["spec"]["containers"]
        if "deletionTimestamp" in pod["metadata"]:
            if self.lets_pods_go:
                if job in self.containers:
                    self.containers[job].kill()
                self._cluster("DELETE", path, gracePeriodSeconds=0)
            return
        phase, state = self._state(job, wanted, fields)
        shown = (pod["status"].get("containerStatuses") or [{}])[0].get("state", {})
        if pod["status"]["phase"] in ("Pending", "Running") and set(shown) != set(state):
            status = {"name": wanted["name"], "image": wanted["image"], "state": state}
            self._cluster("PATCH", f"{path}/status", {"status": {"phase": phase, "containerStatuses": [status]}})

    def _state(self, job, wanted, fields):
        if wanted["image"] not in self.images:
            message = f'Back-off pulling image "{wanted["image"]}"'
            return "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": message}}
        if job not in self.containers:
            try:
                variables = self._variables(wanted, fields)
            except httpx.HTTPError:
                return "Pending", {"waiting": {"reason": "CreateContainerConfigError", "message": "secret not found"}}
            command = [_expanded(word, variables) for word in wanted["command"]]
            self.containers[job] = Container(self._folder / job, command, self.images[wanted["image"]] | variables)
        container = self.containers[job]
        code = container.status
        if code is None:
            return "Running", {"running": {}}
        ending = {"exitCode": code, "reason": "Error", "message": container.output[-2048:]}
        return ("Failed", {"terminated": ending}) if code else ("Succeeded", {"terminated": {"exitCode": 0}})

    def _variables(self, wanted, fields):
        variables = {}
        for source in wanted.get("envFrom", []):
            data = self._cluster("GET", f"{SECRETS}/{source['secretRef']['name']}")["data"]
            variables |= {name: base64.b64decode(value).decode() for name, value in data.items()}
        for one in wanted.get("env", []):
            if "valueFrom" in one:
                variables[one["name"]] = fields.get(one["valueFrom"]["fieldRef"]["fieldPath"], "")
            else:
                variables[one["name"]] = _expanded(one["value"], variables)
        return variables


def _expanded(text, variables):
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda it: "$" if it[0] == "$$" else variables.get(it[1], it[0]), text)
