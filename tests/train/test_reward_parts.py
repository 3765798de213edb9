"""A reward's parts and reason, from the user's code to curves, samples, held-out answers and checks."""

import gzip
import json
from contextlib import closing

import pytest

from flash.cli.output.console import print_table
from flash.client import Client
from flash.core.events import Judged, Saved, Stepped
from flash.core.reward_parts import LONGEST_NAME, LONGEST_REASON, MOST_PARTS
from flash.core.wire import CASES_FILE, EPISODES_FILE
from flash.envs.python_task import PythonTask
from flash.results.curves import Stretch, downsample
from flash.results.rollouts import in_groups
from flash.train.callbacks.alerts import Alerts
from flash.train.callbacks.metrics import RewardCurves
from flash.train.callbacks.rollout_log import RolloutLog
from flash.train.checkpoints.state import AlertState
from flash.train.reporter import Reporter
from flash.train.trainer import StepResult
from tests.serve.test_serving import write_talker
from tests.support.fakes.wandb import FakeWandb
from tests.support.harness.attempts import Played, audited, tables_for, told
from tests.support.harness.checkpoints import write_adapter
from tests.support.harness.control_plane import World, cloud, tar_gz
from tests.support.harness.deployment import Site, saying
from tests.support.harness.http_server import Command, ServedWorld
from tests.support.harness.reported_runs import ReportedRun, episode
from tests.support.harness.scripted import RENDERER, Stage, scripted_stage
from tests.support.harness.tasks import make_spec, write_files
from tests.worker.test_wandb import RUN, Attempted

ENVIRONMENT = """
import itertools, math, os
from flash.envs import EnvironmentSingleTurn, RewardMetric, RewardResult

class Unprintable:
    def __str__(self):
        raise ValueError

class Parts(EnvironmentSingleTurn):
    dataset = [{{"input": f"item {{number}}", "output": "7"}} for number in range(40)]
    calls = itertools.count()

    def start_episode(self, example, prompt_text):
        return [{{"role": "system", "content": {system}}}, {{"role": "user", "content": f"Say {{example.input}}"}}]

    def score_response(self, example, text):
        return {reward}

def load_environment():
    return Parts()
"""
LETTERS = """RewardResult(
    sum(map(str.isalpha, text)) / 8,
    reason=f"{len(text)} characters",
    metrics=[RewardMetric("letters", sum(map(str.isalpha, text))), RewardMetric("[b]never", math.nan)],
)"""
FUNCTIONS = """
import functools
from flash.envs import RewardResult

def length(completions, scale=1):
    return [scale * len(text) for text in completions]

def digits(completions):
    return [1.0 if text.isdigit() else None for text in completions]

def judged(completions):
    return [RewardResult(1, reason="fine", metrics={"tone": 0.5}) for _ in completions]

reward_funcs = [length, functools.partial(length, scale=2), digits, judged, lambda completions: [float("nan")] * 2]
reward_weights = [1, 0.5, 10, 100, 0]
"""


def code(reward, system="'Be brief.'"):
    return ENVIRONMENT.format(reward=reward, system=system)


def curves_of(*steps):
    events = []
    curves = RewardCurves(Reporter(events.append))
    return [curves.measure(episodes) for episodes in steps], [event.text for event in events]


@pytest.fixture
def plane(tmp_path, capsys, monkeypatch):
    world = World(tmp_path, cloud())
    with ServedWorld(world) as served:
        for name, value in {"API_URL": served.url, "API_KEY": "key", "DATA_DIR": str(tmp_path / "user")}.items():
            monkeypatch.setenv(f"FLASH_{name}", value)
        yield world, Command(capsys, monkeypatch)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    tables = tables_for(folder, tiny_model, max_steps=2, eval_examples=3)
    (folder / "env" / "environment.py").write_text(code(LETTERS))
    return Played(folder, tables)


def test_a_real_runs_parts_reach_the_terminal_and_the_client_and_it_passes_its_audit(trained, tiny_model, plane):
    world, flash = plane
    run = ReportedRun(world).step([event.metrics for event in trained.of("stepped")])
    run.save(2, (trained.root / "step-2" / EPISODES_FILE).read_bytes())
    run.finish_with(trained.of("judged")[0].verdict.model_dump(), (trained.root / "verdict" / CASES_FILE).read_bytes())

    last = flash.json("runs", "metrics", run.id)[-1]
    assert last["reward/letters"] == pytest.approx(8 * last["reward"]) and last["reward/[b]never"] is None
    assert "reward/letters" in flash("runs", "metrics", run.id).stdout
    assert Client().curves(run.id).curves["reward/letters"].mean[-1] == last["reward/letters"] > 0

    samples = flash.json("runs", "samples", run.id)
    assert len(samples) == 12
    for sample in samples:
        assert [one["content"] for one in sample["prompt"]] == ["Be brief.", f"Say {sample['input']}"]
        assert sample["parts"] == {"letters": 8 * sample["reward"], "[b]never": None}
        assert sample["expected"] == "7" and sample["reason"].endswith(" characters")
    group = Client().rollouts(run.id).groups[0]
    assert (group.prompt, group.expected) == (samples[0]["prompt"], "7")
    assert (group.episodes[1].parts, group.episodes[1].reason) == (samples[1]["parts"], samples[1]["reason"])

    case = flash.json("runs", "samples", run.id, "--cases", "all")[0]
    assert case["prompt"][1]["content"] == f"Say {case['input']}"
    assert all(case[side]["parts"]["letters"] == 8 * case[side]["score"] for side in ("before", "after"))
    for options in ([], ["--cases", "all"]):
        shown = flash("runs", "samples", run.id, *options).stdout
        for words in ("system: Be brief.", "expected   7", "[b]never -", " characters"):
            assert words in shown

    assert sum("not a finite number" in line.text for line in trained.of("log")) == 1
    assert not told(audited(trained.root, tiny_model), "failed")


@pytest.mark.slow
def test_wandb_gets_the_curves_and_with_samples_the_prompts_parts_and_reasons(trained, tmp_path):
    with FakeWandb() as server:
        attempt = Attempted(tmp_path / "tracker", server)
        for event in trained.events:
            folder = {Saved: trained.root / "step-2", Judged: trained.root / "verdict"}.get(type(event))
            if folder or isinstance(event, Stepped):
                attempt.logger.put(event, folder)
        attempt.end()
        logged = [row["reward/letters"] for row in server.lines(RUN) if "reward" in row]
        (samples,) = server.tables("samples")
        (cases,) = server.tables("verdict")
    assert logged == [step["reward/letters"] for step in trained.metrics]
    for row in samples:
        assert (row["prompt"], row["expected"]) == (f"system: Be brief.\nuser: Say {row['input']}", "7")
        assert json.loads(row["parts"])["letters"] == 8 * row["reward"] and "characters" in row["reason"]
    assert json.loads(cases[0]["parts after"])["letters"] == 8 * cases[0]["score after"]


def test_each_reward_function_is_a_part_before_its_weight(tmp_path):
    with scripted_stage(tmp_path, FUNCTIONS, {"train.jsonl": '{"prompt": "2+2", "answer": "4"}'}) as stage:
        four, five = episodes = stage.play("4", "five")
    assert (four.score.value, five.score.value) == (112, 108)
    assert four.score.parts == {
        "length": 1,
        "length_2": 2,
        "digits": 1,
        "judged": 1,
        "lambda": None,
        "judged/tone": 0.5,
    }
    assert five.score.parts["digits"] is None and five.score.reason == "judged: fine"
    (metrics,), _ = curves_of(episodes)
    assert (metrics["reward/length"], metrics["reward/digits"], metrics["reward/lambda"]) == (2.5, 1, None)


def test_faulty_parts_change_no_score(tmp_path):
    cases = {
        "[RewardMetric('a', success=True), RewardMetric('a', value=3), RewardMetric('', value='x')]": (
            {"a": 1, "a_2": 3, "unnamed": None},
            None,
        ),
        "{'a': math.inf, 'b': 'high', 'c': 10**400, 4: [1]}": (dict.fromkeys("abc4"), "not a finite number"),
        "{'a': 1e308}": ({"a": 1e308}, None),
        "{'\\x1b[2J\\n\\u202ex\\ud83d': 1}": ({"[2J x?": 1}, None),
        "{'n' * 10**6: 1}": ({"n" * LONGEST_NAME: 1}, None),
        "(RewardMetric(str(n), 1) for n in itertools.count())": (
            dict.fromkeys(map(str, range(MOST_PARTS)), 1),
            "more than 32 parts",
        ),
        "5": ({}, "must be a list of RewardMetric"),
        "'abc'": ({}, "must be a list of RewardMetric"),
        "{Unprintable(): 1}": ({}, "must be a list of RewardMetric"),
    }
    with scripted_stage(tmp_path, code("RewardResult(0.5, metrics=eval(text))")) as stage:
        for metrics, (parts, problem) in cases.items():
            episodes = stage.play(metrics, metrics)
            assert (episodes[0].score.value, episodes[0].score.parts) == (0.5, parts)
            (curves,), warnings = curves_of(episodes)
            assert curves == {f"reward/{name}": value for name, value in parts.items()}
            assert [problem in warning for warning in warnings] == ([True] if problem else [])


def test_names_that_never_repeat_get_no_endless_curves_and_crowd_out_no_others(tmp_path):
    reward = "RewardResult(1, metrics={**{f'n{next(self.calls)}': 1 for _ in range(30)}, 'steady': 2})"
    with scripted_stage(tmp_path, code(reward)) as stage:
        steps, warnings = curves_of(*(stage.play(*"abcdefgh") for _ in range(5)))
    assert len(set().union(*steps)) == MOST_PARTS and [step["reward/steady"] for step in steps] == [2] * 5
    assert len(warnings) == 1 and "more than 32 names" in warnings[0]
    attempts = [{f"reward/{number}": 1} for number in range(300)] + [{"tokens": 1}]
    assert "tokens" in downsample([Stretch(range(301), attempts)])
    assert "tokens" in downsample(Stretch([step], [metrics]) for step, metrics in enumerate(attempts))


def test_secrets_are_masked_before_names_and_reasons_are_cut(tmp_path):
    name = f"'n' * {LONGEST_NAME - 5} + os.environ['KEY']"
    reason = f"'r' * {LONGEST_REASON - 5} + os.environ['KEY'] + 'tail' * 10**5"
    root = write_files(
        tmp_path / "env", {"environment.py": code(f"RewardResult(1, reason={reason}, metrics={{{name}: 1}})")}
    )
    spec = make_spec("grpo", id=root)
    with closing(PythonTask(spec.environment, root / "environment.py", secrets={"KEY": "hunter2-hunter2"})) as task:
        (played,) = Stage(spec, task, RENDERER).play("a")
    assert played.score.parts == {"n" * (LONGEST_NAME - 5) + "***": 1}
    assert played.score.reason.endswith("r***ta [cut]")


def test_a_prompt_is_stored_once_for_its_group_unless_an_episode_has_its_own(tmp_path):
    with scripted_stage(tmp_path, code("1", system="f'key hunter2, die {next(self.calls) % 8 == 0}'")) as stage:
        episodes = stage.play(*"abcd", rows=stage.data.rows[:2])
    RolloutLog(tmp_path / EPISODES_FILE, ["hunter2"]).record(1, episodes)
    entries = list(map(json.loads, gzip.decompress((tmp_path / EPISODES_FILE).read_bytes()).splitlines()))
    stored = [group.prompt_of(one)[0]["content"] for group in in_groups(entries) for one in group.episodes]
    assert stored == [one.messages[0]["content"].replace("hunter2", "***") for one in episodes]
    assert len(set(stored)) == 2 and sum("prompt" in entry for entry in entries) < 8


def test_episodes_of_the_first_release_still_show(plane):
    world, flash = plane
    stored = episode(1, 1, 1, out_of_room=False, turn_rewards=None, advantages=[0.5], kl=None, error=None)
    run = ReportedRun(world).save(1, [stored, stored | {"reward": 0, "advantages": [-0.5]}])
    assert "input      question 1" in flash("runs", "samples", run.id).stdout
    (group,) = Client().rollouts(run.id).groups
    assert (group.prompt, group.expected, group.no_signal) == (None, None, None)
    assert [(one.reward, one.parts, one.reason) for one in group.episodes] == [(1, {}, None), (0, {}, None)]


def test_users_text_is_neither_markup_nor_control_codes_in_the_terminal(plane, capsys):
    print_table(["reward/[/b]\x1b[2J"], [[1]])
    assert "reward/[/b]\\x1b[2J" in capsys.readouterr().out
    world, flash = plane
    run = ReportedRun(world).save(1, [episode(1, 1, 1, parts={"[red]\x07": 1}, reason="\x1b]0;x")])
    shown = flash("runs", "samples", run.id).stdout
    assert "[red]\\x07 1" in shown and "\\x1b]0;x" in shown


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ([(0, "boom"), (0, "boom")], "every answer crashed the scorer"),
        ([(0, "boom"), (None, "down")], "every answer crashed the scorer or is unscored"),
        ([(0, "boom"), (0, None)], "1 of 2 answers crashed the scorer, and the others scored no higher"),
        ([(None, "down"), (None, "down")], "no answer could be scored"),
        ([(1, None), (None, "down")], "only one answer has a score"),
        ([(1, None), (1, None)], "its rewards are all alike"),
        ([(1, None), (0, None)], "no turn did better than the others at its place"),
    ],
)
def test_a_group_without_signal_gives_the_true_cause(fields, why):
    entries = [
        episode(1, 1, reward, error=error, advantages=None if reward is None else [0]) for reward, error in fields
    ]
    assert in_groups(entries, "grpo")[0].no_signal == why
    assert in_groups(entries, "opd")[0].no_signal is None


def test_the_warning_of_no_signal_names_crashes_where_they_are_the_cause():
    events = []
    alerts = Alerts(make_spec("grpo", dataset="rows.csv", reward="exact"), 1, Reporter(events.append), AlertState())
    metrics = {"reward": 0, "groups_without_signal": 8, "reward_crashes": 60}
    alerts.on_step_end(StepResult(1, rows=8, metrics=metrics, episodes=[None] * 64, update=None))
    assert [event.text[:48] for event in events] == ["94% of the answers in step 1 crashed the scorer,"]


def test_env_test_shows_the_parts_and_the_reason_for_a_reference_that_loses(tmp_path, capsys, monkeypatch):
    reward = "RewardResult(len(text), reason='too short', metrics={'right': text == '7', 'odd': math.nan})"
    root = write_files(tmp_path / "env", {"environment.py": code(reward)})
    flash = Command(capsys, monkeypatch)
    report = flash.json("env", "test", root)
    assert (report["reference_parts"], report["wrong_parts"]) == ({"right": 1, "odd": None}, {"right": 0, "odd": None})
    shown = flash("env", "test", root).stdout
    assert "reference answers: right 1, odd -." in shown and "too short" in shown and "left out of its curve" in shown


def test_env_eval_gives_a_crash_the_lowest_score_and_leaves_an_outage_unscored(tmp_path, capsys, monkeypatch):
    scorer = """
from flash.envs import EnvironmentSingleTurn, RewardResult

class Numbers(EnvironmentSingleTurn):
    dataset = [{"input": "train", "output": "1"}]
    eval_dataset = [{"input": name, "output": "1"} for name in ("kind", "harsh", "strict", "down")]

    def score_response(self, example, text):
        if example.input == "down":
            raise RuntimeError("the judge is away")
        if example.input == "strict":
            return float(text)
        return RewardResult(2 if example.input == "kind" else -1, reason=example.input, metrics={"length": len(text)})

def load_environment():
    return Numbers()
"""
    model = write_talker(tmp_path / "talker")
    with Site(tmp_path, model) as site:
        monkeypatch.setenv("FLASH_API_URL", site.url)
        monkeypatch.setenv("FLASH_API_KEY", "key")
        site.world.package = site.world.upload(tar_gz({"code/environment.py": scorer.encode()}))
        run = site.trained(write_adapter(model, tmp_path / "adapter", 1), environment={"id": "/code/environment.py"})
        site.deploy(run, name="wordy")
        site.backend.script = saying(site.renderer, "one")
        flash = Command(capsys, monkeypatch)
        (suite,) = flash.json("env", "eval", "wordy", code=1)["suites"]
        shown = flash("env", "eval", "wordy", code=1)
    assert [(case["score"], case["crashed"]) for case in suite["results"]] == [
        (2, False),
        (-1, False),
        (-1, True),
        (None, False),
    ]
    assert (suite["score"], suite["crashed"], suite["errors"], suite["parts"]) == (0, 1, 1, {"length": 3})
    assert suite["results"][0]["reason"] == "kind" and "length 3" in shown.stdout
    assert "1 answer made the scorer fail" in shown.stderr and "the judge is away" in shown.stderr
