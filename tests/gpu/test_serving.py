"""The tests of tests/serve/test_serving.py and test_completions.py, with vLLM as the inference engine.

`-n 2 --dist loadscope` runs both models together.
"""

import pytest

from tests.gpu.cut_down import SIZES
from tests.serve import test_completions, test_serving
from tests.serve.test_serving import TestLinearAttentionAndImages, serve, write_talker  # noqa: F401
from tests.support.models.families import write_family


class TestText(test_serving.TestText, test_completions.TestCompletions):
    """One class, so that vLLM starts once for both."""


def on_the_gpu(folder, model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASH_SERVE_CACHE_GIB", "2")
        patch.setenv("FLASH_COMPILE", "0")
        for site in serve(folder, model, "cuda"):
            assert site.backend.name == "vLLM"
            yield site


@pytest.fixture(scope="class")
def site(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "initializer_range": 0.05}
    yield from on_the_gpu(tmp_path_factory.mktemp("site"), write_talker(tmp_path_factory.mktemp("talker"), **sizes))


@pytest.fixture(scope="class")
def seeing(tmp_path_factory):
    sizes = SIZES["qwen3_5"] | {"vocab_size": 2048, "vision": {"hidden_size": 128, "initializer_range": 0.1}}
    model = write_family(tmp_path_factory.mktemp("eyes"), "qwen3_5", **sizes)
    yield from on_the_gpu(tmp_path_factory.mktemp("site"), model)
