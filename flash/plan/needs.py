"""What each model of the catalog needs."""

from flash.core.quote import CatalogModel
from flash.plan.catalog import MODELS
from flash.plan.estimate import estimated_profile
from flash.plan.fit import leanest_plan
from flash.plan.memory import GIB, memory_of
from flash.plan.timeline import disk_gb
from flash.plan.work import Work
from flash.spec.algorithms import ALGORITHMS
from flash.spec.validation import parse_spec


def catalog_needs() -> list[CatalogModel]:
    """Each model of the catalog, with the memory and disk that it needs."""
    listed = []
    for name, shape in MODELS.items():
        works = {algorithm: _default_work(name, algorithm) for algorithm in ALGORITHMS}
        memory = {key: round(memory_of(work, leanest_plan(work)).total / GIB, 1) for key, work in works.items()}
        disk = disk_gb(works["sft"].spec, works["sft"].profile)
        weights = round(2 * shape.parameters / GIB, 1)
        listed.append(
            CatalogModel(id=name, parameters=shape.parameters, weights_gib=weights, disk_gb=disk, memory_gib=memory)
        )
    return listed


def _default_work(name: str, algorithm: str) -> Work:
    environment = {"dataset": "any"} | ({"reward": "exact"} if ALGORITHMS[algorithm].objective == "reward" else {})
    train = {"teacher_model": name} if ALGORITHMS[algorithm].objective == "kl" else {}
    spec = parse_spec({"model": name, "algorithm": algorithm, "environment": environment, "train": train})
    return Work(spec, estimated_profile(spec, MODELS[name], MODELS[name] if train else None))
