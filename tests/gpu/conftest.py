import pytest
import torch

from tests.support.models.tiny import write_model


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Large enough for the GPU's kernels, which want heads of 32 or more."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "head_dim": 128}
    return write_model(tmp_path_factory.mktemp("small"), initializer_range=0.05, **sizes)
