"""What a checkpoint keeps of how its model was prompted."""

from types import SimpleNamespace

import pytest

from flash.chat.model_source import ModelSource
from flash.core.prompting import PROMPTING_FILE, Prompting
from flash.train.checkpoints.prompt_files import ROWS_COMPARED, shared_prompting, write_prompt_files
from flash.train.reporter import Reporter
from tests.support.harness.scripted import scripted_stage
from tests.support.models.templates import chat

ENVIRONMENT = '''
from flash.envs import EnvironmentSingleTurn

def track(order: int) -> str:
    """Find an order."""

class Orders(EnvironmentSingleTurn):
    tools = (track,)
    dataset = [{"input": f"order {number}", "output": "Oslo"} for number in range(4)]

    def build_prompt_messages(self, example, prompt_text):
        return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": example.input}]

    def score_response(self, example, response_text):
        return 1

def load_environment():
    return Orders()
'''


@pytest.mark.parametrize(
    ("written", "kept"), [("'Be brief. Key: hunter2hunter2'", "Be brief. Key: "), ("'About ' + example.input", None)]
)
def test_an_environments_prompt_and_tools_are_kept_but_no_row_and_no_secret(tmp_path, written, kept):
    events = []
    secrets = ["hunter2hunter2", "brief"]  # The second is too short to be one.
    with scripted_stage(tmp_path, ENVIRONMENT.replace("SYSTEM", written), train={"eval_examples": 0}) as stage:
        write_prompt_files(
            tmp_path / "files", stage.data, ModelSource("m"), stage.renderer, secrets, Reporter(events.append)
        )
    assert [event.code for event in events] == (["masked_prompt"] if kept else [])
    prompting = Prompting.model_validate_json((tmp_path / "files" / PROMPTING_FILE).read_bytes())
    assert [tool["function"]["name"] for tool in prompting.tools] == ["track"]
    assert prompting.system.startswith(kept) if kept else prompting.system is None
    assert not [file for file in (tmp_path / "files").iterdir() if b"hunter2" in file.read_bytes()]


def row(prompt, tools=()):
    return SimpleNamespace(example=SimpleNamespace(prompt=prompt, tools=tools))


def test_a_system_prompt_that_every_other_row_has_is_not_shared():
    rows = [row([{"role": "system", "content": "Be brief."}, *chat("hi")]), row(chat("hi"))] * 2 * ROWS_COMPARED
    assert shared_prompting(rows, None).system is None


@pytest.mark.parametrize(
    ("other", "kept"), [(["name", "parameters"], ["description", "name", "parameters"]), (["name", "description"], [])]
)
def test_the_order_of_tools_keys_is_kept_where_the_rows_agree_on_it(other, kept):
    orders = (other, ["description", "name", "parameters"])
    rows = [row(chat("hi"), [{"type": "function", "function": dict.fromkeys(keys, "x")}]) for keys in orders]
    assert shared_prompting(rows, None).tool_keys == kept
