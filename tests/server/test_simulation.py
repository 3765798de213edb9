"""No machine is left running, none is rented twice, and the ledger is the clouds' own bill.

Run it with `-m slow`. FLASH_TEST_SIMULATED_RUNS=500 plays the whole set; add -s for the figures.
"""

import os
from collections import Counter, defaultdict

import pytest
from sqlalchemy import select

from flash.server.db.tables.runs import AttemptRow, MachineRow
from tests.support.harness.cloud_simulation import RUNS, Simulation
from tests.support.harness.pool_simulation import HOURLY_USD

SEEDS = range(int(os.environ.get("FLASH_TEST_SIMULATED_RUNS", "30")) // RUNS)
# Floating point, and the microseconds that the database keeps.
EXACT_USD = 1e-8


def check_gang(nodes, attempt):
    """Each of its machines is billed for all the time in which the server knew any of them to be running."""
    assert len({node.name for node in nodes}) == len(nodes) <= attempt["nodes"]
    seconds = max(node.seen_at for node in nodes) - min(node.started_at for node in nodes) if nodes else 0
    assert attempt["seconds"] >= seconds - 1e-3
    assert attempt["cost_usd"] == pytest.approx(attempt["nodes"] * HOURLY_USD * attempt["seconds"] / 3600, abs=1e-6)


def check(simulation):
    """Returns the figures of one seed."""
    world = simulation.world
    figures = Counter(simulation.happened)
    runs = [run for one in simulation.users for run in one.user.get("/runs").json()]
    usages = [one.user.get("/usage").json() for one in simulation.users]
    assert all(run["ended_at"] for run in runs)
    assert [one.name for one in simulation.ours() if one.gone_at is None] == []
    assert not any(usage["open_machines"] for usage in usages)
    assert [name for member in simulation.pool.members for name in member.nodes] == []
    assert simulation.rented_twice == []
    assert max(Counter(one.name for one in simulation.ours() if not one.twin).values()) == 1

    billed = defaultdict(lambda: [0.0, 0.0, 0.0])
    for cloud in simulation.clouds:
        figures += cloud.happened
        for machine in cloud.machines:
            if machine.foreign:
                assert (machine.gone_at, machine.status) == (None, cloud.running)
                continue
            key = machine.name, cloud.name
            amounts = cloud.cost(machine), *simulation.doubt(cloud, machine)
            billed[key] = [sum(pair) for pair in zip(billed[key], amounts, strict=True)]
    with world.plane.reads.begin() as session:
        named = select(AttemptRow.run_id, AttemptRow.number, MachineRow.name).join(MachineRow)
        names = {(run, number): name.partition(".")[0] for run, number, name in session.execute(named)}
    charged = defaultdict(float)  # Over all the attempts that a machine has served.
    for run in runs:
        figures.update({f"ended {run['reason']}": 1, "attempts": len(run["attempts"])})
        for attempt in run["attempts"]:
            if attempt["provider"] == "pool":
                check_gang(simulation.pool.gangs[names[run["id"], attempt["number"]]], attempt)
                figures.update(
                    [f"gang of {attempt['nodes']}", f"gang ended {attempt['reason']}"] * (attempt["nodes"] > 1)
                )
                continue
            charged[names[run["id"], attempt["number"]], attempt["provider"]] += attempt["cost_usd"]
    for (name, where), usd in charged.items():
        bill, under, over = billed.pop((name, where), (0, 0, 0))
        assert bill - under - EXACT_USD <= usd <= bill + over + EXACT_USD, name
        error = usd - bill
        kinds = {"billed": True, "knowable": under == over == 0, "exact": abs(error) <= EXACT_USD}
        figures.update(f"{where} {kind}" for kind, holds in kinds.items() if holds and bill)
        figures.update({f"{where} under": error < -EXACT_USD})
        figures.update({"usd billed": bill, "usd over": max(error, 0), "usd under": max(-error, 0)})
        figures.update({"usd allowed over": over, "usd allowed under": under})
    # A cloud refused the launch and made two machines all the same. The server could only end the second as an orphan.
    refused = {one.name for one in simulation.ours() if one.twin} - simulation.confirmed
    for (name, _), (bill, _, _) in billed.items():
        assert not bill or name in refused, "a machine was paid for that no attempt has"
        figures.update({"orphans paid for": bool(bill), "usd billed": bill, "usd under": bill})
    assert abs(sum(usage["cost_usd"] for usage in usages) - sum(run["cost_usd"] for run in runs)) <= EXACT_USD
    return figures


@pytest.mark.slow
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
        "kept in vain",
        "forward cut",
    ]
    if len(SEEDS) >= 10:
        met += ["gang ended completed", "gang ended worker_lost", "host killed", "host cut off"]
        met += ["parked, and handed over completed", "heard after ten minutes"]
    assert any(name.endswith("handed over") for name in +figures)
    assert [name for name in met if not figures[name]] == []
