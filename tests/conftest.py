import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.command import Flash
from tests.tiny import write_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def flash(tmp_path_factory):
    """The real command, with an embedded plane that the tests share."""
    with Flash(tmp_path_factory.mktemp("data")) as command:
        yield command


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("FLASH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs Banking77, GSM8K and Glaive: set FLASH_TEST_DATA to the folder that holds them")
    return folder.resolve()
