"""RunPod's REST v2. cloud.py says how to use it."""

import base64
from datetime import UTC, datetime
from typing import ClassVar

import httpx

from flash.providers.runpod import RunPod
from tests.support.fakes.cloud import DAY, FakeCloud, Refusal

# id: GB, dollars per card-hour, most GPUs in a pod, the hosts' CUDA
CARDS = {
    "NVIDIA GeForce RTX 4090": (24, 0.69, 8, "13.0"),
    "NVIDIA GeForce RTX 5090": (32, 1.19, 8, "12.8"),
    "NVIDIA L40S": (48, 0.99, 2, "13.0"),
    "NVIDIA A100-SXM4-40GB": (40, None, 0, "13.0"),
    "NVIDIA A100-SXM4-80GB": (80, 2.19, 8, "13.1"),
    "NVIDIA H100 80GB HBM3": (80, 4.39, 8, "13.0"),
    "NVIDIA H200": (141, 5.29, 8, "13.0"),
    "NVIDIA RTX A4000": (16, 0.25, 8, "13.0"),
}
SOLD_OUT = (
    "There are no longer any instances available with the requested specifications. Please refresh and try again."
)


def problem(status, detail, **headers):
    body = {"title": httpx.codes.get_reason_phrase(status), "status": status, "detail": detail}
    return httpx.Response(status, json=body, headers={"Content-Type": "application/problem+json", **headers})


class FakeRunPod(FakeCloud):
    name = "runpod"
    provider_class = RunPod
    base = "/v2"
    first_ip = 50
    booting = "PROVISIONING"
    running = "RUNNING"
    limits: ClassVar = {"any": (60, 60)}
    routes = (
        ("GET", "/catalog/gpus", "offers", "catalog"),
        ("POST", "/pods", "launch", "launch"),
        ("GET", "/pods", "list", "list"),
        ("DELETE", r"/pods/(\w+)", "terminate", "delete"),
        ("POST", r"/pods/(\w+)/action", "stop", "act"),
        ("GET", "/billing/pods", "billing", "billing"),
    )
    restart_seconds = 5
    retry_after = 3
    paginates = True
    own_key_may = ("terminate", "stop")

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.cards = dict(CARDS)
        self.sold_out = set()
        self.refusals = {}
        """The status and the words with which a launch of a GPU is refused."""

    def take(self, offer):
        self.sold_out.add(offer.key)

    def catalog(self, request):
        optional = dict.fromkeys(("include", "product", "count", "cloud", "minCudaVersion"), str)
        query = self.fields(dict(request.url.params), {}, optional)
        if "include" in query and "product" not in query:
            return problem(400, "include requires product")
        gpus = []
        for card, (memory, price, most, cuda) in self.cards.items():
            gpu = {"id": card, "name": card.removeprefix("NVIDIA "), "memory": memory}
            gpu |= {"price": {"secure": price, "community": 0.2}, "maxCount": {"secure": most, "community": 8}}
            if query.get("include") == "AVAILABILITY":
                stocked = self._in_stock(card, int(query.get("count", 1)), query.get("minCudaVersion"))
                gpu["availability"] = "LOW" if stocked else "NONE"
                gpu["cudaVersions"] = [{"version": cuda, "available": stocked}]
            gpus.append(gpu)
        return httpx.Response(200, json={"gpus": gpus})

    def _in_stock(self, card, count, least_cuda):
        _, _, most, cuda = self.cards[card]
        return card not in self.sold_out and count <= most and float(cuda) >= float(least_cuda or 0)

    def launch(self, request):
        if len(request.content) > 102_400:
            return problem(413, "the body is too large")
        optional = {"cloud": str, "disk": int, "env": dict, "entrypoint": list, "cmd": list, "ports": list}
        body = self.body(request, {"name": str, "image": str, "gpu": dict}, optional | {"mounts": dict})
        volume = (
            self.fields(body["mounts"]["persistent"], {"size": int, "path": str})["size"] if "mounts" in body else 0
        )
        gpu = self.fields(body["gpu"], {"id": str, "count": int}, {"minCudaVersion": str})
        env = body.get("env", {})
        if len(env) > 50 or not all(isinstance(value, str) for value in env.values()):
            return self.invalid(f"env must hold at most 50 strings: {env}")
        if gpu["id"] not in self.cards:
            return problem(400, f"unknown GPU type {gpu['id']}")
        if gpu["id"] in self.refusals:
            return problem(*self.refusals[gpu["id"]])
        if not self.has_credit:
            return problem(402, "Your account balance is too low to rent a pod")
        if not self._in_stock(gpu["id"], gpu["count"], gpu.get("minCudaVersion")) or self.strikes("stale_stock"):
            raise Refusal(problem(400, SOLD_OUT))
        machine = self.create(
            body["name"],
            self.cards[gpu["id"]][1] * gpu["count"],
            (body.get("disk", 0) + volume) * 0.10 / 720,
            volume_usd=volume * 0.20 / 720,
            request=body,
            image=body["image"],
            command=[*body.get("entrypoint", ["the-images-entry-point"]), *body.get("cmd", [])],
        )
        return httpx.Response(201, json=self._pod(machine))

    def start_worker(self, machine, when):
        machine.variables = machine.request["env"] | {"RUNPOD_POD_ID": machine.id, "RUNPOD_API_KEY": machine.own_key}
        if "22/tcp" in machine.request.get("ports", ()):
            self.map_ssh_port(machine)
        super().start_worker(machine, when)

    def list(self, request):
        query = self.fields(dict(request.url.params), {}, {"limit": str, "cursor": str})
        try:
            limit = int(query.get("limit", 100))
            cursor = query.get("cursor", "+/=")
            assert 1 <= limit <= 1000 and cursor.startswith("+/=")  # A cursor that was not URL-encoded loses these.
            after = base64.b64decode(cursor[3:], validate=True).decode()
        except (ValueError, AssertionError):
            return self.invalid("bad limit or cursor")
        recent = [one for one in self.machines if one.gone_at and one.gone_at > self.clock.time() - 60]
        rest = sorted((one for one in self.listed() + recent if one.id > after), key=lambda one: one.id)
        if not self.paginates:
            return httpx.Response(200, json={"pods": [self._pod(one) for one in rest[:limit]]})
        page = rest[: min(limit, self.page_size)]
        cursor = "+/=" + base64.b64encode(page[-1].id.encode()).decode() if len(page) < len(rest) else None
        paging = {"hasNextPage": bool(cursor), "nextCursor": cursor}
        return httpx.Response(200, json={"pods": [self._pod(one) for one in page], "pagination": paging})

    def delete(self, request, pod):
        if not (machine := self.find(pod)):
            return problem(404, "pod not found")
        self.destroy(machine)
        return httpx.Response(204)

    def act(self, request, pod):
        action = self.body(request, {"action": str})["action"]
        if action not in ("stop", "start"):
            return self.invalid("this fake only stops and starts pods")
        if not (machine := self.find(pod)):
            return problem(404, "pod not found")
        if (machine.status == "EXITED") != (action == "start"):
            return problem(409, f"the pod's status is {machine.status}")
        if action == "stop":
            self.stop(machine)
        elif machine.is_gpu_taken:
            return problem(400, "There are not enough free GPUs on the host machine to start this pod.")
        else:
            self.restart(machine)
        return httpx.Response(200, json=self._pod(machine))

    def billing(self, request):
        query = self.fields(dict(request.url.params), {"startTime": str, "endTime": str, "bucketSize": str})
        if query["bucketSize"] != "day":
            return self.invalid("this fake has only days")
        since, until = (datetime.fromisoformat(query[name]).timestamp() for name in ("startTime", "endTime"))
        records = [
            {"podId": pod.id, "startTime": datetime.fromtimestamp(day, UTC).isoformat(), "totalAmount": usd}
            for pod, day, usd in self.billed_by_day(since // DAY * DAY, until)
        ]
        return httpx.Response(200, json={"records": records, "metadata": {"recordCount": len(records)}})

    def _pod(self, machine):
        status = "TERMINATED" if machine.gone_at else machine.status
        ports = [{"private": 19123, "public": 60001, "type": "http", "ip": "100.65.0.1"}]  # RunPod's web terminal.
        if machine.public_ssh:
            ports.append({"private": 22, "public": machine.public_ssh[1], "type": "tcp", "ip": machine.public_ssh[0]})
        return {
            "id": machine.id,
            "name": machine.name,
            "status": status,
            "gpu": machine.request.get("gpu"),
            "disk": machine.request.get("disk", 0),
            "mounts": machine.request.get("mounts", {}),
            "env": machine.request.get("env", {}),
            "cost": machine.cards_usd,
            "cudaVersion": "13.0",
            "createdAt": datetime.fromtimestamp(machine.created_at, UTC).isoformat().replace("+00:00", "Z"),
            "runtime": {"uptime": 1, "ports": ports} if status == "RUNNING" else None,
        }

    def new_id(self):
        return f"pod{len(self.machines):011d}"

    def rate(self, machine, status):
        return machine.volume_usd if status == "EXITED" else machine.cards_usd + machine.disk_usd

    def stop(self, machine, when=None):
        self.halt(machine, "EXITED", when)

    def break_down(self, machine):
        self.halt(machine, "ERROR")

    def interrupt(self, machine, when=None):
        if status := self.random.choice(["EXITED", "ERROR", None]):
            self.halt(machine, status, when)
        else:
            self.destroy(machine, when)

    def after_exit(self, machine):
        self.schedule(machine, self.clock.time() + self.restart_seconds, self.start_worker)

    def scoped_key_opens(self, bearer, kind, machine_id=None):
        if not (owner := next((one for one in self.machines if one.own_key == bearer), None)):
            return False
        if owner.id != machine_id or kind not in self.own_key_may:
            raise Refusal(problem(403, "the key's scope does not allow this"))
        return True

    def bad_key(self):
        return problem(401, "invalid API key")

    def throttled(self):
        return problem(429, "rate limit exceeded", **{"Retry-After": str(self.retry_after)})

    def invalid(self, detail):
        return problem(422, detail)

    def internal_error(self, status):
        return httpx.Response(status, json={"title": "Internal Server Error", "status": 500, "detail": "try later"})
