"""An evaluation's attempt: its cases, its local models and its APIs."""

import json
import os
from functools import partial

import pytest

from flash.cli.commands.evaluate import model_tables
from flash.client.jobs import evaluation_spec
from flash.common.retries import Backoff
from flash.core.errors import CapError, InputError, ScoringError
from flash.core.states import Reason
from flash.core.wire import TRAINED_FILE, RemainingBudget
from flash.data.task import Example
from flash.spec.validation import parse_spec
from flash.train.jobs import evaluation
from flash.train.jobs.child_process import ChildEndedError, run_apart
from flash.train.reporter import Reporter
from tests.support.fakes.chat_api import FakeChatApi, completion
from tests.support.harness.attempts import Played, tables_for
from tests.support.harness.command import EXAMPLES, write_rows
from tests.support.harness.jobs import RUN, lay_out_job
from tests.support.models.tiny import byte_tokenizer, write_model
from tests.train import test_preference_runs as preferences

KEY = "sk-a-key-for-one-url"


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(evaluation, "run_apart", lambda work, reporter: work(reporter))
    monkeypatch.setattr("flash.common.model_api.client.BACKOFF", Backoff(first=0))


def evaluate(folder, tables, models, **inputs):
    events = []
    workspace = lay_out_job(folder / "job", evaluation_spec(parse_spec(tables), models), **inputs)
    evaluation.run_evaluation(workspace, "cpu", Reporter(events.append))
    return events[-1].evaluation


def exact(folder, model):
    tables = tables_for(folder, model, "sft", reward=None, eval_examples=12)
    tables["environment"]["reward"] = "exact"
    return tables


@pytest.mark.parametrize("algorithm", ["sft", "grpo", "dpo"])
def test_it_gives_a_runs_own_verdict_for_its_start_and_its_end(tiny_model, tmp_path, algorithm):
    train = {"eval_examples": 8, "max_steps": 3, "learning_rate": 0.01}
    if algorithm == "dpo":
        tables = preferences.tables_for(preferences.write_preferences(tmp_path, "dpo"), tiny_model, "dpo", **train)
    else:
        reward = None if algorithm == "sft" else "sum(map(ord, text)) % 11 / 10"
        tables = tables_for(tmp_path, tiny_model, algorithm, reward=reward, **train)
    run = Played(tmp_path / "run", tables)
    verdict = run.of("judged")[0].verdict
    found = evaluate(tmp_path, tables, [str(tiny_model), RUN], checkpoint=run.root / "step-3")
    (pair,) = found.pairs
    assert verdict.before != verdict.after
    assert (found.metric, found.cases, found.left_out) == (verdict.metric, verdict.cases, 0)
    assert [one.score for one in found.models] == pytest.approx([verdict.before, verdict.after])
    assert (pair.gain, pair.low, pair.high) == pytest.approx((verdict.gain, verdict.low, verdict.high))
    assert len(pair.regressions) == len(verdict.regressions)
    assert all(one.low <= one.score <= one.high for one in found.models)


def test_cases_that_a_checkpoint_was_trained_on_are_left_out_with_their_near_duplicates(tiny_model, tmp_path):
    tables = tables_for(tmp_path, tiny_model, "sft", reward=None, max_steps=1)
    checkpoint = Played(tmp_path / "run", tables).root / "step-1"
    long = "my card was swallowed by the machine at the station this morning and I need it back today"
    with (checkpoint / TRAINED_FILE).open("a") as trained:
        trained.write(f"\n{Example(0, None, f'{long}, please', [], []).key}\n")
    fresh = ["what is a bond", "close my account", "where to find fees"]
    inputs = {"dataset": [f"{long}, please", *map(str, range(9))], "eval_dataset": ["ITEM 3", long, *fresh]}
    for key, texts in inputs.items():
        rows = [{"input": text, "output": "abc"} for text in texts]
        tables["environment"][key] = str(write_rows(tmp_path / f"{key}.jsonl", rows))
    del tables["train"]["eval_examples"]
    found = evaluate(tmp_path, tables, [RUN], checkpoint=checkpoint)
    assert (found.cases, found.left_out) == (3, 2) and found.caveats[0].startswith(f"2 cases left out, since {RUN}")
    cases = (tmp_path / "job/verdict/cases.jsonl").read_text().splitlines()
    assert {json.loads(case)["input"] for case in cases} == set(fresh)

    write_rows(tmp_path / "eval_dataset.jsonl", [{"input": f"item {n}", "output": "abc"} for n in range(5)])
    with pytest.raises(InputError, match="fewer than two cases are held out from every model"):
        evaluate(tmp_path / "again", tables, [RUN], checkpoint=checkpoint)


def test_a_kto_pair_of_two_prompts_is_never_scored_as_if_it_had_one(tiny_model, tmp_path):
    rows = [{"prompt": f"{n**7:x}", "completion": ["nah", "yes"][n % 2], "label": bool(n % 2)} for n in range(20, 60)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    tables = preferences.tables_for(file, tiny_model, "kto", eval_examples=4, max_steps=2, learning_rate=0.01)
    checkpoint = Played(tmp_path / "run", tables).root / "step-2"
    revisions = {"same": {}, "named": {"revision": "main"}}  # A client's spec and a checkpoint name it differently.
    for name, revision in revisions.items():
        evaluate(tmp_path / name, tables | revision, [RUN], checkpoint=checkpoint)
    assert len({(tmp_path / name / "job/verdict/cases.jsonl").read_text() for name in revisions}) == 1
    template = "{# another #}" + byte_tokenizer().chat_template
    with pytest.raises(InputError, match="another chat template or tokenizer"):
        evaluate(tmp_path / "other", tables | {"chat_template": template}, [RUN], checkpoint=checkpoint)


def test_losses_in_other_tokens_are_not_compared(tiny_model, tmp_path):
    other = write_model(tmp_path / "other", tokenizer=byte_tokenizer(reverse=True))
    tables = tables_for(tmp_path, tiny_model, "sft", reward=None, eval_examples=4)
    found = evaluate(tmp_path, tables, [str(tiny_model), str(other)])
    assert [one.unscored for one in found.models] == [0, 0]
    assert not found.pairs and "cannot be compared" in found.caveats[0]
    with pytest.raises(InputError, match=r"gives no log-probs.*set environment\.reward"):
        evaluate(tmp_path / "api", tables, ["a@http://127.0.0.1:9/v1"])


def test_an_api_is_retried_and_a_case_that_it_refuses_widens_the_interval(tiny_model, tmp_path):
    asked = []

    def answer(body):
        if "max_tokens" in body:
            return 400, {"error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}
        if "temperature" in body:
            return 400, {"error": "Unsupported value: 'temperature' does not support 0 with this model."}
        asked.append(body["messages"])
        if body["messages"] == asked[0]:
            return 400, {"error": "filtered"}
        return [(429, {}, ("Retry-After", "0")), "no completion", completion("abc")][asked.count(body["messages"]) - 1]

    with FakeChatApi(answer) as moody, FakeChatApi(lambda _: completion("abc")) as steady:
        models = [f"org/m@v1@{moody.url}", {"model": f"m@{steady.url}", "api_key_env": "KEY"}]
        found = evaluate(tmp_path, exact(tmp_path, tiny_model), models, secrets={"KEY": KEY})
    first, second = found.models
    assert (first.score, first.unscored, second.score, second.unscored) == (1, 1, 1, 0) and first.low < second.low
    assert (first.cost_usd, second.cost_usd, second.input_tokens) == (0, None, 1200)
    assert {(key, body["model"]) for key, body in moody.seen} == {(None, "org/m@v1")}
    assert any("no temperature of 0" in caveat for caveat in found.caveats)


def test_a_complaint_that_quotes_a_prompt_changes_no_option_and_an_error_with_status_200_is_retried(
    tiny_model, tmp_path
):
    asked = []

    def answer(body):
        asked.append(body["messages"])
        if body["messages"] == asked[0]:
            return 400, {"error": "Unsupported content: 'what temperature kills a cat'"}
        return completion("abc") if asked.count(body["messages"]) > 1 else {"error": "overloaded"}

    with FakeChatApi(answer) as api:
        found = evaluate(tmp_path, exact(tmp_path, tiny_model), [{"model": f"m@{api.url}", "concurrency": 1}])
    assert found.models[0].unscored == 1 and api.seen[-1][1]["temperature"] == 0
    assert not any("temperature of 0" in caveat for caveat in found.caveats)


def test_a_key_follows_no_redirect_and_is_in_no_error(tiny_model, tmp_path):
    with (
        FakeChatApi(lambda _: completion("abc")) as other,
        FakeChatApi(lambda _: (307, KEY, ("Location", f"{other.url}/chat/completions?{KEY}"))) as api,
        pytest.raises(ScoringError, match=r"a redirect to \S+\?\*\*\*;"),
    ):
        model = {"model": f"m@{api.url}", "api_key_env": "KEY"}
        evaluate(tmp_path, exact(tmp_path, tiny_model), [model], secrets={"KEY": KEY})
    assert api.seen[0][0] == f"Bearer {KEY}" and not other.seen


def test_an_apis_fee_stays_under_the_cap(tiny_model, tmp_path):
    tables = exact(tmp_path, tiny_model)
    tables["train"]["max_completion_tokens"] = 20
    with FakeChatApi(lambda _: completion("abc")) as api, pytest.raises(CapError):
        model = {"model": f"m@{api.url}", "input_usd_per_million": 0.0, "output_usd_per_million": 1000.0}
        evaluate(tmp_path, tables, [model], purse=RemainingBudget(usd=0.055, hourly_usd=0))
    assert len(api.seen) == 4  # Each costs a cent, and may have cost two.


def test_an_api_plays_an_episode_with_tools(tiny_model, tmp_path):
    def answer(body):
        if body["messages"][-1]["role"] == "tool":
            return completion("done")
        function = {"name": body["tools"][0]["function"]["name"], "arguments": "{}"}
        return completion(None, "tool_calls", tool_calls=[{"id": "call_1", "type": "function", "function": function}])

    tables = {"model": str(tiny_model), "environment": {"id": str(EXAMPLES / "tools")}, "algorithm": "grpo"}
    with FakeChatApi(answer) as api:
        found = evaluate(tmp_path, tables | {"train": {"eval_examples": 2}}, [f"m@{api.url}"])
    *_, called, result = api.seen[-1][1]["messages"]
    assert called["tool_calls"][0]["function"]["arguments"] == "{}" and result["tool_call_id"] == "call_1"
    assert (len(api.seen), found.models[0].unscored) == (4, 0)


def test_the_environment_does_not_get_an_apis_key_that_is_the_teachers_too(tiny_model, tmp_path):
    tables = tables_for(tmp_path, tiny_model, "opd", reward="float('KEY' in __import__('os').environ)", eval_examples=4)
    with FakeChatApi(lambda _: completion("abc")) as api:
        tables["train"] |= {"teacher_model": str(tiny_model), "teacher_url": api.url, "teacher_api_key_env": "KEY"}
        found = evaluate(tmp_path, tables, [{"model": f"m@{api.url}", "api_key_env": "KEY"}], secrets={"KEY": KEY})
    assert found.models[0].score == 0


def test_a_key_is_named_for_one_url():
    models = ["a@https://one.example/v1", "b@https://one.example/v1/", "c@https://two.example/v1", "org/model"]
    tables = model_tables(models, ["https://one.example/v1=ONE"], [], None)
    assert [one.get("api_key_env") for one in tables] == ["ONE", "ONE", None, None]
    for key, cause in {KEY: "several APIs", f"https://one.example={KEY}": "none of the models"}.items():
        with pytest.raises(InputError, match=cause) as refusal:
            model_tables(models, [key], [], None)
        assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        (["https://one.example/v1"], "NAME@URL"),
        ([f"a@https://me:{KEY}@one.example/v1"], "no credentials"),
        ([{"model": "a@https://one.example/v1", "api_key_env": KEY}], "not a variable's name"),
        ([{"model": "a@https://one.example/v1", "api_key_env": "HF_TOKEN"}], "reserved"),
        (["org/model", "org/model"], "named twice"),
        ([], "at least 1"),
    ],
)
def test_a_model_that_is_named_wrongly_is_refused(models, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        evaluation_spec(parse_spec({"model": "org/model", "environment": {"dataset": "rows.csv"}}), models)
    assert KEY not in str(refusal.value)


@pytest.mark.slow
def test_a_models_own_process_passes_on_its_events_and_its_failure():
    events = []
    assert run_apart(partial(Reporter.info, text="loaded"), Reporter(events.append)) is None
    assert [event.text for event in events] == ["loaded"]
    with pytest.raises(ChildEndedError) as failure:
        run_apart(os.fspath, Reporter(events.append))
    assert failure.value.ending.reason is Reason.TRAINER_CRASHED
