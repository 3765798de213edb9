"""No machine is left running, none is rented twice, and the ledger is the clouds' own bill.

FLASH_TEST_SIMULATED_RUNS=500 plays the whole set; add -s for the figures.
"""

import os
from collections import Counter, defaultdict

from tests.simulation import RUNS, Simulation

SEEDS = range(int(os.environ.get("FLASH_TEST_SIMULATED_RUNS", "30")) // RUNS)
# Floating point, and the microseconds that the database keeps.
EXACT_USD = 1e-8


def check(simulation):
    """Returns the figures of one seed."""
    world, figures = simulation.world, Counter(simulation.happened)
    runs, usage = world.user.get("/runs").json(), world.user.get("/usage").json()
    assert all(run["ended_at"] for run in runs)
    assert [one.name for one in simulation.ours() if one.gone_at is None] == usage["open_machines"] == []
    assert simulation.rented_twice == []
    assert max(Counter(one.name for one in simulation.ours() if not one.twin).values()) == 1

    billed = defaultdict(lambda: [0.0, 0.0, 0.0])
    for cloud in simulation.clouds:
        figures += cloud.happened
        for machine in cloud.machines:
            if machine.foreign:
                assert (machine.gone_at, machine.status) == (None, cloud.running)
                continue
            key = (*machine.name.split("-")[3:5], cloud.name)
            amounts = cloud.cost(machine), *simulation.doubt(cloud, machine)
            billed[key] = [sum(pair) for pair in zip(billed[key], amounts, strict=True)]
    for run in runs:
        figures[f"ended {run['reason']}"] += 1
        for attempt in run["attempts"]:
            key = run["id"].removeprefix("run-"), str(attempt["number"]), attempt["provider"]
            bill, under, over = billed.pop(key, (0, 0, 0))
            assert bill - under - EXACT_USD <= attempt["cost_usd"] <= bill + over + EXACT_USD, attempt
            error, where = attempt["cost_usd"] - bill, attempt["provider"]
            kinds = {"billed": True, "knowable": under == over == 0, "exact": abs(error) <= EXACT_USD}
            figures.update(f"{where} {kind}" for kind, holds in kinds.items() if holds and bill)
            figures.update({"attempts": 1, f"{where} under": error < -EXACT_USD})
            figures.update({"usd billed": bill, "usd over": max(error, 0), "usd under": max(-error, 0)})
            figures.update({"usd allowed over": over, "usd allowed under": under})
    assert not any(bill for bill, _, _ in billed.values()), "a machine was paid for that no attempt has"
    assert abs(usage["cost_usd"] - sum(run["cost_usd"] for run in runs)) <= EXACT_USD
    return figures


def test_under_faults_and_restarts_nothing_is_left_or_rented_twice_and_the_ledger_is_the_bill(tmp_path):
    figures = Counter()
    for seed in SEEDS:
        (tmp_path / str(seed)).mkdir()
        print(f"seed {seed}")
        figures.update(check(Simulation(tmp_path / str(seed), seed).play()))
    print(*(f"{name}: {value:.6g}" for name, value in sorted(figures.items())), sep="\n")
    assert figures["ended completed"] > len(SEEDS) * RUNS / 2
    met = [
        "crash before launch",
        "crash after launch",
        "lost_reply",
        "failing_delete",
        "interruption",
        "runpod knowable",
    ]
    assert [name for name in met if not figures[name]] == []
