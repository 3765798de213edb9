"""Lambda's cloud API. cloud.py says how to use it."""

import shlex
from itertools import pairwise
from typing import ClassVar

import httpx

from flash.providers.lambda_cloud import Lambda
from tests.support.fakes.cloud import FakeCloud

# name: the GPU, GPUs, cents for the machine, GiB of disk, regions with capacity
TYPES = {
    "gpu_1x_a10": ("A10 (24 GB PCIe)", 1, 129, 1400, ["us-east-1"]),
    "gpu_1x_a100_sxm4": ("A100 (40 GB SXM4)", 1, 199, 512, ["us-east-1", "us-west-2"]),
    "gpu_2x_a100": ("A100 (40 GB PCIe)", 2, 398, 1024, ["us-west-2"]),
    "gpu_8x_a100_80gb_sxm4": ("A100 (80 GB SXM4)", 8, 2552, 20480, ["us-midwest-1"]),
    "gpu_1x_h100_pcie": ("H100 (80 GB PCIe)", 1, 379, 1024, []),
    "gpu_1x_h100_sxm5": ("H100 (80 GB SXM5)", 1, 489, 2816, ["us-south-2"]),
    "gpu_4x_h100_sxm5": ("H100 (80 GB SXM5)", 4, 1876, 11264, ["us-south-2"]),
    "cpu_4x_general": ("N/A", 0, 20, 100, ["us-east-1"]),
}
MISSING = "global/object-does-not-exist"


def error(status, code, message):
    return httpx.Response(status, json={"error": {"code": code, "message": message, "request_id": "1"}})


def data(value):
    return httpx.Response(200, json={"data": value})


class FakeLambda(FakeCloud):
    name = "lambda"
    provider_class = Lambda
    base = "/api/v1"
    first_ip = 100
    booting = "booting"
    running = "active"
    billing_seconds = 60
    limits: ClassVar = {"any": (1, 1), "list": (1, 2), "launch": (1, 12)}
    routes = (
        ("GET", "/instance-types", "offers", "types"),
        ("GET", "/ssh-keys", "keys", "list_keys"),
        ("POST", "/ssh-keys", "keys", "add_key"),
        ("POST", "/instance-operations/launch", "launch", "launch"),
        ("GET", "/instances", "list", "list"),
        ("POST", "/instance-operations/terminate", "terminate", "terminate"),
    )
    ending_seconds = 10

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.ssh_keys = ["somebodys-laptop"]
        self.sold_out = set()

    def take(self, offer):
        self.sold_out.add(tuple(offer.key.split("@")))

    def types(self, request):
        return data(
            {
                name: {
                    "instance_type": self._type(name),
                    "regions_with_capacity_available": [
                        {"name": one, "description": one} for one in self._regions(name)
                    ],
                }
                for name in TYPES
            }
        )

    def _regions(self, name):
        return [region for region in TYPES[name][4] if (name, region) not in self.sold_out]

    def _type(self, name):
        card, count, cents, disk, _ = TYPES[name]
        specs = {"gpus": count, "vcpus": 26, "memory_gib": 225, "storage_gib": disk}
        described = {"description": f"{count}x {card}", "gpu_description": card}
        return {"name": name, **described, "price_cents_per_hour": cents, "specs": specs}

    def list_keys(self, request):
        return data([{"id": name, "name": name, "public_key": "ssh-ed25519 AAAA"} for name in self.ssh_keys])

    def add_key(self, request):
        name = self.body(request, {"name": str}, {"public_key": str})["name"]
        if name in self.ssh_keys:
            return self.invalid("An SSH key with this name already exists")
        self.ssh_keys.append(name)
        return data({"id": name, "name": name, "public_key": "ssh-ed25519 AAAA", "private_key": "a private key"})

    def launch(self, request):
        required = {"region_name": str, "instance_type_name": str, "ssh_key_names": list}
        body = self.body(request, required, {"name": str, "user_data": str, "tags": list, "image": dict})
        kind = body["instance_type_name"]
        keys = body["ssh_key_names"]
        if len(keys) != 1 or len(body.get("name", "")) > 64 or len(body.get("user_data", "").encode()) > 1_000_000:
            return self.invalid("exactly one SSH key, a name of 64 characters and 1 MB of user_data are allowed")
        if keys[0] not in self.ssh_keys or kind not in TYPES:
            return error(400, MISSING, f"No SSH key {keys[0]}, or no instance type {kind}")
        if not self.has_credit:
            return error(403, "global/account-inactive", "Your account is inactive.")
        if body["region_name"] not in self._regions(kind) or self.strikes("stale_stock"):
            return error(400, "instance-operations/launch/insufficient-capacity", "Not enough capacity.")
        return data({"instance_ids": [self.create(body.get("name"), TYPES[kind][2] / 100, request=body).id]})

    def start_worker(self, machine, when):
        arguments, exported = self.run_user_data(machine)
        split = arguments.index("--")
        options = [option.partition("=") for option in arguments[:split]]
        assert ("--gpus", "=", "all") in options and "--shm-size" in [name for name, _, _ in options]
        machine.variables = {value: exported[value] for name, _, value in options if name == "--env"}
        machine.image, *rest = arguments[split + 1 :]
        machine.command = [*(value for name, _, value in options if name == "--entrypoint"), *rest]
        if ("--publish", "=", "22:22") in options:  # The firewall opens no other port, and the VM's sshd has this one.
            before = machine.request["user_data"].partition("docker run")[0]
            assert all(f"systemctl disable --now {unit}\n" in before for unit in ("ssh.socket", "ssh.service"))
            machine.public_ssh = (self.public_ip(machine), 22)
        super().start_worker(machine, when)

    def run_user_data(self, machine):
        """The arguments and variables of the script's `docker run`. This reads them; cloud_host.py runs the script."""
        words = shlex.split(machine.request["user_data"])
        pairs = list(pairwise(words))
        exported = dict(value.split("=", 1) for word, value in pairs if word == "export")
        return words[pairs.index(("docker", "run")) + 2 :], exported

    def list(self, request):
        recent = [one for one in self.machines if one.gone_at and one.gone_at > self.clock.time() - 60]
        return data([self._instance(one) for one in self.listed() + recent])

    def terminate(self, request):
        machines = [self.find(one) for one in self.body(request, {"instance_ids": list})["instance_ids"]]
        if not all(machines):
            return error(404, MISSING, "Specified instance does not exist.")
        for machine in machines:
            if machine.status != "terminating":
                self.halt(machine, "terminating")
                self.schedule(machine, self.clock.time() + self.ending_seconds, self.destroy)
        return data({"terminated_instances": [self._instance(one) for one in machines]})

    def _instance(self, machine):
        final = "terminated" if machine.status == "terminating" else "preempted"
        return {
            "id": machine.id,
            **({"name": machine.name} if machine.name else {}),
            "status": final if machine.gone_at else machine.status,
            **({"ip": self.public_ip(machine)} if machine.status == "active" else {}),
            "region": {"name": machine.request.get("region_name", "us-east-1"), "description": ""},
            "instance_type": self._type(machine.request.get("instance_type_name", "gpu_1x_a10")),
            "tags": [],
            "jupyter_token": f"jupyter-token-of-{machine.id}",
        }

    def new_id(self):
        return f"{len(self.machines):032x}"

    def rate(self, machine, status):
        return machine.cards_usd

    def break_down(self, machine):
        self.halt(machine, "unhealthy")

    def interrupt(self, machine, when=None):
        if self.random.random() < 0.5:
            self.halt(machine, "unhealthy", when)
        else:
            self.destroy(machine, when)

    def bad_key(self):
        return error(401, "global/invalid-api-key", "API key was invalid, expired, or deleted.")

    def throttled(self):
        return error(429, "global/rate-limited", "Too many requests.")

    def invalid(self, detail):
        return error(400, "global/invalid-parameters", detail)

    def internal_error(self, status):
        return error(status, "global/unknown", "Something went wrong.")
