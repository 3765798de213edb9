"""Loading a model's files from a folder."""

import json

import pytest
from transformers import AutoConfig

from flash.chat.model_source import ModelSource
from flash.core.errors import InputError


@pytest.mark.parametrize("sizes", [{"hidden_size": "576"}, {"hidden_size": None}, {"num_attention_heads": 0}])
def test_a_senseless_size_in_the_config_is_a_plain_error(tmp_path, sizes):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    with pytest.raises(InputError, match=r"config\.json .* is not valid"):
        ModelSource(str(tmp_path)).load(AutoConfig)
