"""`flash gpus`."""

from flash.cli.options import Json


def gpus(json: Json = False) -> None:
    """List the GPU classes, with each cloud's list price and GPU counts."""
    from flash.cli.output import console
    from flash.core.machines import CLOUDS
    from flash.plan.gpus import GPUS, listed_offers

    if json:
        offers = [offer for cloud in CLOUDS for offer in listed_offers(cloud)]
        sizes = ("name", "memory_gib", "tflops", "bandwidth", "nvlink")
        fields = {"provider", "count", "hourly_usd"}
        console.print_json(
            [
                {key: getattr(gpu, key) for key in sizes}
                | {"offers": [offer.model_dump(include=fields) for offer in offers if offer.gpu == gpu.name]}
                for gpu in GPUS.values()
            ]
        )
        return
    rows = [
        [gpu.name, gpu.memory_gib, gpu.tflops, gpu.bandwidth, *(_price(gpu.prices.get(cloud, {})) for cloud in CLOUDS)]
        for gpu in GPUS.values()
    ]
    console.print_table(["GPU", "GiB", "TFLOP/s", "GB/s", *CLOUDS], rows)
    console.note(
        "Dollars a card-hour (the highest, where counts differ), and GPU counts.\n"
        "These are list prices from 2026; a run pays the live price.",
        "dim",
    )


def _price(by_count: dict[str, float]) -> str:
    return f"{max(by_count.values()):.2f} ({'/'.join(by_count)})" if by_count else "-"
