"""Banking77 with default settings, in bf16 and in 4 bits, through `flash train`. `make learn` runs this on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.harness.command import SMOL, Flash, write_spec

pytestmark = [
    pytest.mark.learning,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
ALL_CASES = 3080


def score(folder, public_data, **train):
    folder.mkdir()
    files = {"dataset": "train.csv", "eval_dataset": "test.csv"}
    environment = {key: str(public_data / "banking77" / name) for key, name in files.items()}
    environment |= {"input": "text", "output": "category", "reward": "exact"}
    spec = write_spec(folder, SMOL, environment=environment, max_examples=2000, **train)
    with Flash(folder / "data", FLASH_DEVICE="cuda") as flash:
        verdict = flash.train(spec)["verdict"]
    print(f"\n{train}:", {name: verdict[name] for name in ("cases", "before", "after", "label")})
    return verdict["after"]


def test_it_reaches_three_quarters_with_no_setting(public_data, tmp_path):
    assert score(tmp_path / "default", public_data) >= 0.75


def test_4_bits_are_within_two_points_of_bf16(public_data, tmp_path):
    def score_in(quantization):
        return score(tmp_path / quantization, public_data, quantization=quantization, eval_examples=ALL_CASES)

    with ThreadPoolExecutor() as threads:
        whole, packed = threads.map(score_in, ["none", "4bit"])
    assert packed >= whole - 0.02
