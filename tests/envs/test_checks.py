"""What `flash env test` finds."""

import json

import pytest

from flash.cli.preflight.environment import check_in_place, find_subject, require_trainable
from flash.core.errors import InputError
from tests.support.harness.command import write_rows
from tests.support.harness.tasks import write_files

ENVIRONMENT = """
import time

class Task:
    def score_response(self, example, text):
        return {reward}

def load_environment({parameters}):
    {body}
    return Task()
"""
ROWS = [{"input": f"question {number}", "output": str(number)} for number in range(50)]


@pytest.fixture
def check(tmp_path):
    def check(reward="text == example.output", rows=ROWS, files=None, settings=(), parameters="", body="pass"):
        code = ENVIRONMENT.format(reward=reward, parameters=parameters, body=body)
        lines = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
        write_files(tmp_path, {"environment.py": code, "dataset/train.jsonl": lines, **(files or {})})
        spec, _ = find_subject(str(tmp_path), [f"environment.{setting}" for setting in settings])
        return check_in_place(spec, "grpo", tmp_path)

    return check


def found(report):
    return [
        (problem.where.file, problem.where.line, problem.severity, problem.stops_training)
        for problem in report.problems
    ]


def test_a_row_that_fails_for_several_answers_counts_once(check):
    assert f"(and {len(ROWS) - 1} more like it" in check(reward="missing_name").problems[0].message


def test_a_sound_environment_passes_with_every_reference_scored(check):
    report = check(rows=[{"input": f"q{number}", "output": str(number)} for number in range(4500)])
    assert (report.ok, report.problems, report.rows, report.references_scored) == (True, [], 4500, 4500)
    assert (report.reference_reward, report.wrong_reward) == (1, 0)


@pytest.mark.parametrize("reward", ["1.0", "0", "len(example.input)", "bool(text)"])
def test_a_constant_reward_stops_grpo_unless_forced(check, reward):
    report = check(reward)
    assert found(report) == [("environment.py", None, "error", True)]
    with pytest.raises(InputError, match=r"the reward is constant(.|\n)*--force"):
        require_trainable(report, force=False)
    assert "constant" in require_trainable(report, force=True)[0]


def test_a_reward_that_only_wants_its_own_form_is_not_called_constant(check):
    report = check("f'<answer>{example.output}</answer>' in text")
    assert report.ok
    assert "gives the reference answer 0" in report.problems[0].message
    report = check("'please' in text", rows=["a", "b"])
    assert (report.ok, "may be constant" in report.problems[0].message) == (True, True)


def test_a_reward_that_an_empty_answer_satisfies_is_named(check):
    (problem,) = check("text in example.output").problems
    assert "gives the reference answer 1, and the wrong answer '' 1" in problem.message


def test_a_tool_that_fails_on_the_references_calls_is_found(check):
    turns = [
        {"role": "assistant", "function_call": {"name": "add", "arguments": {}}},
        {"role": "assistant", "content": "1"},
    ]
    report = check(rows=[{"input": "a", "output": turns}], body="def add(): return oops\n    Task.tools = [add]")
    assert "a tool failed on the reference's own call: Error: NameError" in report.problems[0].message


def test_the_same_input_under_another_system_prompt_is_no_duplicate(check):
    assert check(rows=[row | {"system": name} for row in ROWS for name in "ab"]).problems == []


def test_a_held_out_file_is_used_only_if_the_environment_takes_rows_as_they_are(check):
    loads = "from flash.envs import load_records; Task.dataset = [{} for r in load_records('dataset/train.jsonl')]"
    files = {"dataset/val.jsonl": '{"input": "new", "output": "1"}'}
    assert check(files=files, body=loads.format("r")).held_out == 1
    report = check(files=files, body=loads.format("r | dict(input='Solve: ' + r['input'])"))
    assert (report.held_out, report.notes[0][:19]) == (0, "val.jsonl: not used")


def test_a_reward_that_is_not_finite_on_one_row_is_found_there(check):
    report = check("float('nan') if example.output == '41' else text == example.output")
    assert set(found(report)) == {("dataset/train.jsonl", 42, "error", False)}
    assert "returned nan, not a finite number" in report.problems[0].message


def test_none_is_a_warning_unless_every_wrong_answer_gets_it(check):
    report = check("None if example.output == '41' else text == example.output")
    assert found(report) == [("dataset/train.jsonl", 42, "warning", False)]
    assert "returned None, so such an episode is left out" in report.problems[0].message
    (problem,) = check("text == example.output or None").problems
    assert (problem.severity, "a wrong answer needs a low score" in problem.message) == ("error", True)


def test_a_reward_that_fails_on_wrong_answers_is_found(check):
    report = check("int(text) == int(example.output)")
    assert not report.ok
    assert "fails on the answer ''" in report.problems[0].message


def test_a_hanging_reward_is_found_at_its_row(check):
    report = check("time.sleep(600) if example.output == '7' else 1", settings=["timeout_seconds=1"])
    assert found(report) == [("dataset/train.jsonl", 8, "error", False)]
    assert "did not answer within 1 s" in report.problems[0].message


def test_a_crash_is_found_at_its_row(check):
    (problem,) = check("__import__('os')._exit(3) if example.output == '30' else 1").problems
    assert (problem.where.line, "exit status 3" in problem.message) == (31, True)
    body = "Task.sft_completion = lambda _, example: __import__('os')._exit(3) if example.output == '20' else []"
    assert found(check(body=body)) == [("dataset/train.jsonl", 21, "error", True)]


def test_a_slow_reward_is_named_and_is_not_run_on_every_row(check, monkeypatch):
    for name, value in {"REFERENCE_SECONDS": 0.1, "SAMPLE_SECONDS": 0.1, "SLOW_SECONDS": 0.04}.items():
        monkeypatch.setattr(f"flash.envs.checks.reward.{name}", value)
    report = check("time.sleep(0.05) or text == example.output")
    assert (report.ok, report.references) == (True, 50)
    assert report.references_scored < 10
    assert "the reward is slow" in report.problems[0].message


@pytest.mark.parametrize(
    ("parameters", "body", "is_read"),
    [
        ("level=1", "pass", False),
        ("**_", "pass", False),
        ("**options", "options.get('lvl')", False),
        ("level=1", "Task.f = lambda: level", True),
        ("**options", "options.get('level')", True),
    ],
)
def test_a_parameter_that_nothing_reads(check, parameters, body, is_read):
    report = check(settings=["params.level=3"], parameters=parameters, body=body)
    assert [problem.message for problem in report.problems] == [
        "environment.params.level is set, but nothing reads it"
    ] * (not is_read)


def test_duplicates_and_rows_shared_with_the_held_out_set(check):
    rows = [*ROWS, {"input": "Question  3", "output": "3"}, ROWS[4], {"input": "question 5", "output": "6"}]
    report = check(rows=rows, files={"dataset/eval.csv": "input,output\nnew,1\nQUESTION 9,9\n"})
    assert (report.ok, report.rows, report.held_out) == (True, 53, 2)
    assert list(map(str, report.problems)) == [
        "dataset/train.jsonl line 51: a duplicate of dataset/train.jsonl line 4 (and 1 more like it: line 52)",
        "dataset/train.jsonl line 53: a duplicate input, with another output than dataset/train.jsonl line 6",
        "dataset/eval.csv line 3: this held-out input is also in the training set, at dataset/train.jsonl line 10; "
        "the verdict leaves it out",
    ]


def test_every_unreadable_row_is_listed_and_cannot_be_forced(check):
    report = check(rows='{"input": "a", "output": "b"}\n{oops\n\n{"input": ""}\n{"input": "c", "tools": 3}\n')
    assert [line for _, line, severity, _ in found(report) if severity == "error"] == [2, 5]
    assert (report.rows, report.dropped) == (4, {"empty input": 1})
    with pytest.raises(InputError, match="line 2: not valid JSON"):
        require_trainable(report, force=True)


@pytest.mark.parametrize(("chance", "is_stable"), [("random", True), ("random.Random()", False)])
def test_rows_that_come_out_otherwise_each_time(check, chance, is_stable):
    body = f"import random; Task.dataset = [dict(input=str(n), output='a') for n in {chance}.sample(range(99), 50)]"
    assert ["seed whatever" in problem.message for problem in check(body=body).problems] == [True] * (not is_stable)


def test_code_that_does_not_load_is_a_problem_at_its_line(check):
    assert found(check(body="1 / 0")) == [("environment.py", 9, "error", True)]


def test_the_command_takes_a_folder_with_its_spec_and_secrets_or_a_data_file(flash, tmp_path):
    code = "import os\n" + ENVIRONMENT.format(
        reward="text == example.output", parameters="n", body="assert os.environ['JUDGE'] == str(n)"
    )
    spec = 'model = "m"\n[environment]\nid = "."\nsecrets = ["JUDGE"]\nparams = { n = 1 }'
    write_files(tmp_path, {"environment.py": code, "spec.toml": spec, ".env": "JUDGE=1234567"})
    write_rows(tmp_path / "hard.jsonl", ROWS)
    report = flash.json("env", "test", tmp_path, "--split", "hard", "--param", "n=1234567")
    assert (report["ok"], report["rows"], report["problems"]) == (True, 50, [])
    (problem,) = flash.json("env", "test", tmp_path / "spec.toml", code=1)["problems"]
    assert (problem["file"], problem["line"], "AssertionError" in problem["message"]) == ("environment.py", 10, True)
    shown = flash("env", "test", tmp_path / "hard.jsonl", "--set", "environment.reward=number").stdout
    assert shown.splitlines()[-1] == "Passed."
