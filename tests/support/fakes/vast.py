"""Vast.ai's API. cloud.py says how to use it."""

import itertools
import json
import operator
from collections import Counter
from typing import ClassVar

import httpx

from flash.providers.vast import Vast
from tests.support.fakes.cloud import FakeCloud, Refusal

# machine_id: the GPU, GPUs, MiB of each, dollars an hour for them all, what differs from a good host
HOSTS = {
    **{100 + n: ("RTX 4090", 1, 24564, 0.40 + n / 100, {}) for n in range(6)},
    110: ("RTX 4090", 1, 49140, 0.30, {}),
    111: ("RTX 4090", 1, 24564, 0.20, {"cuda_max_good": 12.8}),
    112: ("RTX 4090", 1, 24564, 0.21, {"verified": False}),
    113: ("RTX 4090", 1, 24564, 0.22, {"disk_space": 6.0}),
    114: ("RTX 4090", 1, 24564, 0.23, {"reliability2": 0.6}),
    115: ("RTX 4090", 1, 24564, 0.24, {"duration": 900.0}),
    116: ("RTX 4090", 3, 24564, 1.10, {}),
    117: ("RTX 4090", 2, 24564, 0.85, {}),
    108: ("RTX 4090", 1, 24564, 0.25, {"inet_down": 40.0}),
    109: ("RTX 4090", 1, 24564, 0.26, {"cpu_ram": 8000}),
    118: ("RTX 4090", 1, 24564, 0.25, {"direct_port_count": 0}),
    120: ("A100 SXM4", 1, 40960, 0.66, {}),
    121: ("A100 SXM4", 1, 81920, 1.70, {}),
    130: ("H100 SXM", 1, 81559, 2.40, {}),
    131: ("H100 SXM", 4, 81559, 9.60, {}),
    132: ("H100 SXM", 8, 81559, 19.20, {}),
    140: ("RTX 3060", 1, 12288, 0.05, {}),
}
STORAGE_USD_PER_GB_MONTH = 0.2
OPERATORS = {
    **{"eq": operator.eq, "neq": operator.ne, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt},
    **{"lte": operator.le, "in": lambda a, b: a in b, "notin": lambda a, b: a not in b},
}


def error(status, code, message):
    return httpx.Response(status, json={"success": False, "error": code, "msg": message})


class FakeVast(FakeCloud):
    name = "vast"
    provider_class = Vast
    base = "/api"
    first_ip = 150
    booting = "loading"
    running = "running"
    page_size = 25
    limits: ClassVar = {"offers": (10, 60), "launch": (1, 4.5), "list": (1, 1), "terminate": (1, 3)}
    routes = (
        ("POST", "/v0/bundles/", "offers", "search"),
        ("PUT", r"/v0/asks/(\d+)/", "launch", "launch"),
        ("GET", "/v1/instances/", "list", "list"),
        ("DELETE", r"/v0/instances/(\d+)/", "terminate", "delete"),
        ("PUT", r"/v0/instances/(\d+)/", "stop", "set_state"),
        ("GET", "/v0/charges/", "billing", "charges"),
    )

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._ask_ids = itertools.count(5000)
        self.asks = {next(self._ask_ids): host for host in HOSTS}
        self.changes = {}
        """By host: fields that replace those of its offer."""
        self.broken_hosts = set()
        """Their containers cannot be created."""

    def take(self, offer):
        del self.asks[int(offer.key.partition("@")[0])]

    def _ask(self, ask, disk_gb):
        host = self.asks[ask]
        card, count, mib, usd, differences = HOSTS[host]
        return {
            **{"id": ask, "machine_id": host, "gpu_name": card, "num_gpus": count, "gpu_ram": mib},
            **{"cpu_ram": 128000 * count, "inet_down": 1600.0},
            **{"disk_space": 900.0, "cuda_max_good": 13.0, "bw_nvlink": 0.0, "reliability2": 0.99, "duration": 3e6},
            **{"dph_base": usd, "dph_total": usd + disk_gb * STORAGE_USD_PER_GB_MONTH / 720, "min_bid": usd / 2},
            **{"storage_cost": STORAGE_USD_PER_GB_MONTH, "inet_up_cost": 0.004, "inet_down_cost": 0.003},
            **{"rentable": True, "rented": False, "verified": True, "datacenter": False, "direct_port_count": 99},
            **differences,
            **self.changes.get(host, {}),
        }

    def search(self, request):
        filters = json.loads(request.content)
        kind = filters.pop("type", "on-demand")
        order = filters.pop("order", [])
        limit = filters.pop("limit", 64)
        disk_gb = filters.pop("allocated_storage", 5)
        found = [self._ask(ask, disk_gb) for ask in self.asks]
        try:
            assert kind in ("on-demand", "ondemand", "bid")
            for name, tests in filters.items():
                found = [one for one in found if all(OPERATORS[how](one[name], to) for how, to in tests.items())]
            for name, direction in reversed(order):
                found.sort(key=operator.itemgetter(name), reverse=direction == "desc")
        except (AssertionError, AttributeError, KeyError, TypeError) as fault:
            return self.invalid(f"bad search: {fault!r}")
        return httpx.Response(200, json={"offers": found[:limit]})

    def launch(self, request, ask):
        optional = {"label": str, "env": dict, "runtype": str, "args": list, "onstart": str}
        optional |= {"cancel_unavail": bool, "price": float, "image_login": str}
        body = self.body(request, {"client_id": str, "image": str, "disk": int | float}, optional)
        env = body.get("env", {})
        arguments = body.get("args", [])
        if len(" ".join(arguments)) + len(body.get("onstart", "")) > 4096 or len(body.get("label", "")) > 256:
            return self.invalid("len(args) > 4096, or len(label) > 256")
        if body["disk"] < 8 or sum(len(name) + len(value) for name, value in env.items()) > 32_768:
            return self.invalid(f"the disk is too small, or env is too large: {env}")
        if body.get("runtype") != "args":
            return self.invalid("this fake has no ssh mode")
        if not self.has_credit:
            return error(400, "insufficient_credit", "Your account lacks credit; see the billing page.")
        ask = int(ask)
        if ask in self.asks and self.strikes("stale_stock"):
            self.asks[next(self._ask_ids)] = self.asks.pop(ask)
        if ask not in self.asks:
            taken = [error(404, "invalid_args", "error 404/3603: no_such_ask"), error(410, "no_such_ask", "Gone")]
            raise Refusal(self.random.choice(taken))
        offer = self._ask(ask, body["disk"])
        machine = self.create(
            body.get("label"),
            body.get("price", offer["dph_base"]),
            offer["dph_total"] - offer["dph_base"],
            request=body,
            image=body["image"],
            command=[body.get("onstart", "the-images-entry-point"), *arguments],
            extra={"host": self.asks.pop(ask)},
        )
        outbid = "price" in body and (body["price"] < offer["min_bid"] or self.strikes("low_bid"))
        if outbid:
            self.halt(machine, None)
            machine.extra = machine.extra | {"intended": "stopped"}
        elif offer["machine_id"] in self.broken_hosts:
            self.halt(machine, "created")
            machine.extra = machine.extra | {"message": f"OCI runtime create failed: with variables {env}"}
        return httpx.Response(200, json={"success": not outbid, "new_contract": int(machine.id)})

    def start_worker(self, machine, when):
        env = {name: value for name, value in machine.request["env"].items() if not name.startswith("-p ")}
        if "-p 22:22" in machine.request["env"]:
            self.map_ssh_port(machine)
        machine.variables = env | {"CONTAINER_ID": machine.id, "CONTAINER_API_KEY": machine.own_key}
        super().start_worker(machine, when)

    def list(self, request):
        query = self.fields(dict(request.url.params), {}, {"limit": str, "after_token": str})
        limit = int(query.get("limit", 25))
        if limit > 25:
            return self.invalid("limit is at most 25")
        everything = self.listed()
        rest = [one for one in everything if one.id > query.get("after_token", "").removeprefix("+/=")]
        page = rest[: min(limit, self.page_size)]
        paging = {"total_instances": len(everything), "next_token": f"+/={page[-1].id}" if rest[len(page) :] else None}
        return httpx.Response(200, json={"success": True, "instances": [self._instance(one) for one in page], **paging})

    def _instance(self, machine):
        is_mapped = machine.public_ssh and machine.status == "running"
        bindings = [{"HostIp": ip, "HostPort": str(machine.public_ssh[1])} for ip in ("0.0.0.0", "::") if is_mapped]
        return {
            "public_ipaddr": self.public_ip(machine),
            **({"ports": {"22/tcp": bindings}} if bindings else {}),
            "id": int(machine.id),
            "label": machine.name,
            "machine_id": machine.extra.get("host"),
            "actual_status": machine.status,
            "intended_status": machine.extra.get("intended", "running"),
            "status_msg": machine.extra.get("message"),
            "dph_base": machine.cards_usd,
            "dph_total": machine.cards_usd + machine.disk_usd,  # Whatever the status.
            "start_date": machine.created_at,
            "extra_env": list(machine.request.get("env", {}).items()),
        }

    def delete(self, request, contract):
        if not (machine := self.find(contract)):
            return error(404, self.random.choice(["not_found", "no_such_instance"]), "Instance not found")
        self.destroy(machine)
        host = machine.extra.get("host")
        if host and host not in self.asks.values():
            self.asks[next(self._ask_ids)] = host  # The same host, under a new id.
        return httpx.Response(200, json={"success": True})

    def set_state(self, request, contract):
        state = self.body(request, {"state": str})["state"]
        if not (machine := self.find(contract)):
            return error(404, "no_such_instance", "Instance not found")
        is_outbid = "price" in machine.request and machine.status == "stopped"
        machine.extra = machine.extra | {"intended": state}
        if state == "stopped":
            self.stop(machine)
        elif machine.is_gpu_taken or is_outbid:
            return error(
                200, "resources_unavailable", "Required resources are currently unavailable, state change queued"
            )
        elif machine.status in ("stopped", "exited"):
            self.restart(machine)
        return httpx.Response(200, json={"success": True})

    def charges(self, request):
        query = self.fields(dict(request.url.params), {"select_filters": str}, {"limit": str, "after_token": str})
        days = json.loads(query["select_filters"])["day"]
        totals = Counter()
        for machine, _, usd in self.billed_by_day(days["gte"], days["lte"]):
            totals[machine.id] += usd
        results = [{"type": "instance", "source": f"instance-{one}", "amount": usd} for one, usd in totals.items()]
        first = int(query.get("after_token", 0))
        end = first + min(int(query.get("limit", 20)), self.page_size)
        paging = {"total": len(results), "next_token": str(end) if results[end:] else None}
        return httpx.Response(200, json={"success": True, "results": results[first:end], **paging})

    def new_id(self):
        return str(7_000_000 + len(self.machines))

    def rate(self, machine, status):
        if status in (None, "loading", "created"):
            return 0.0
        return machine.disk_usd + (0.0 if status in ("stopped", "exited", "offline") else machine.cards_usd)

    def stop(self, machine, when=None):
        machine.extra = machine.extra | {"intended": "stopped"}
        self.halt(machine, "exited", when)

    def break_down(self, machine):
        self.halt(machine, "exited")

    def interrupt(self, machine, when=None):
        if "price" in machine.request:
            machine.extra = machine.extra | {"intended": "stopped"}
        self.halt(machine, "stopped" if "price" in machine.request else "offline", when)

    after_exit = break_down

    def scoped_key_opens(self, bearer, kind, machine_id=None):
        is_own = any(one.id == machine_id and one.own_key == bearer for one in self.machines)
        return is_own and kind in ("terminate", "stop")

    def bad_key(self):
        return error(404, "auth_error", "Invalid user key")

    def throttled(self):
        return httpx.Response(429, text="API requests too frequent")

    def invalid(self, detail):
        return error(400, "invalid_args", detail)

    def internal_error(self, status):
        return error(status, "server_error", "Something went wrong")
