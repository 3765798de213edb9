"""A new provider is one file and one line of registration. Both are added to a copy of the package."""

import shutil

from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.paths import ROOT

REGISTRATION = '    "toy": ProviderEntry("flash.providers.toy:Toy", is_cloud=True),\n'
SOURCE = """
from flash.core.machines import Offer
from flash.providers.base import Machine, Provider


class Toy(Provider):
    name = "toy"
    url = "http://127.0.0.1"

    def __init__(self):
        self._machines = {}

    def offers(self, query):
        return [Offer(provider=self.name, gpu="H100 SXM", count=1, memory_gib=79.6, hourly_usd=1.25)]

    def launch(self, request):
        self._machines[request.name] = Machine(request.name, request.name, "running")

    def machines(self):
        return list(self._machines.values())

    def terminate(self, machine):
        self._machines.pop(machine.name, None)
"""


def test_a_spec_names_it_and_it_is_checked_quoted_and_given_a_run(tiny_model, tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "flash", tmp_path / "checkout/flash")
    (package / "providers/toy.py").write_text(SOURCE)
    registry = package / "core/machines.py"
    registry.write_text(registry.read_text().replace("\nPROVIDERS = {\n", "\nPROVIDERS = {\n" + REGISTRATION))

    write_rows(tmp_path / "rows.jsonl", [{"input": f"{n} + 1", "output": str(n + 1)} for n in range(40)])
    spec = write_spec(tmp_path, tiny_model)
    spec.write_text(spec.read_text() + '[gpu]\nprovider = "toy"\n')
    monkeypatch.chdir(tmp_path)
    with Flash(tmp_path / "data", PYTHONPATH=str(package.parent)) as flash:
        (check,) = [one for one in flash.json("doctor", spec)["checks"] if one["subject"] == "toy"]
        assert (check["status"], check["detail"]) == ("ok", "1 offer, 0 open machines")

        quote = flash.train(spec, "--cost")
        assert (quote["provider"], quote["hourly_usd"]) == ("toy", 1.25) and quote["total_usd"] > 0

        run = flash.train(spec, "--background")["id"]
        (attempt,) = wait_until(lambda: flash.status(run)["attempts"])
        assert (attempt["provider"], attempt["gpu"]) == ("toy", "H100 SXM")
        flash("runs", "cancel", run)
        wait_until(lambda: not flash.json("usage")["open_machines"])
        assert flash.status(run)["cost_usd"] > 0, "its listing has no price, so the offer's is billed"
