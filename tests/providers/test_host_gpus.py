"""What Flash makes of the driver's answers."""

import pytest

from flash.core.machines import COUNTS
from flash.providers.base import ProviderError
from flash.providers.host.gpus import gpu_offers, host_memory_gib, installed_gpus, read_gpus
from flash.providers.local import detect_device
from tests.support.fakes.nvidia_smi import H100, RTX, uuid, write_answers, write_nvidia_smi


@pytest.fixture(autouse=True)
def all_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        (f"{uuid(2)},{uuid(1)[:9]}", [2, 1]),
        ("NoDevFiles", []),
    ],
)
def test_only_visible_gpus_count(tmp_path, monkeypatch, visible, indices):
    monkeypatch.setenv("PATH", write_nvidia_smi(tmp_path, H100, H100, RTX))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.uuid for card in installed_gpus()] == [uuid(index) for index in indices]
    assert detect_device() == ("cuda" if indices else "cpu")


def test_only_like_gpus_are_offered_together(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", write_nvidia_smi(tmp_path, RTX, ("Acme, Inc. Z9", 16384), RTX, RTX))
    offers = gpu_offers("local", installed_gpus(), [uuid(0), uuid(3)], COUNTS)
    assert [(offer.gpu, offer.count, offer.memory_gib, offer.available) for offer in offers] == [
        ("RTX 4090", 1, 23.99, True),
        ("RTX 4090", 2, 23.99, False),
        ("Acme, Inc. Z9", 1, 16, True),
    ]


def test_a_broken_or_absent_driver_gives_no_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", write_answers(tmp_path, "Failed to initialize NVML: version mismatch", status=18))
    assert installed_gpus() == []
    with pytest.raises(ProviderError, match="version mismatch"):
        read_gpus()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert read_gpus() == []


def test_a_gpu_without_memory_of_its_own_has_the_computers(tmp_path, monkeypatch):
    answer = f"0, {uuid(0)}, [N/A], 580.95.05, [N/A], NVIDIA GB10\nWARNING: infoROM is corrupted"
    monkeypatch.setenv("PATH", write_answers(tmp_path, answer, status=14))
    assert [card.memory_gib for card in installed_gpus()] == [host_memory_gib()]


def test_a_split_gpu_is_its_slices_one_at_a_time(tmp_path, monkeypatch):
    rows = [f"{index}, {uuid(index)}, [Insufficient Permissions], 580.1, Enabled, {H100[0]}" for index in (0, 1)]
    listing = [
        f"GPU 0: {H100[0]} (UUID: {uuid(0)})",
        "  MIG 2g.20gb     Device  0: (UUID: MIG-aa)",
        "  MIG 2g.20gb     Device  1: (UUID: MIG-bb)",
        f"GPU 1: {H100[0]} (UUID: {uuid(1)})",
        "  MIG 1g.10gb     Device  0: (UUID: MIG-cc)",
    ]
    monkeypatch.setenv("PATH", write_answers(tmp_path, "\n".join(rows), "\n".join(listing)))
    offers = gpu_offers("local", installed_gpus(), [], COUNTS)
    assert [(offer.gpu, offer.count, offer.memory_gib) for offer in offers] == [
        (f"{H100[0]} MIG 2g.20gb", 1, 19),
        (f"{H100[0]} MIG 1g.10gb", 1, 9.5),
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bb")
    assert [card.uuid for card in installed_gpus()] == ["MIG-bb"]
