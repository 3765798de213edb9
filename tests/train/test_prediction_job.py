"""A prediction's attempt, and the file that the client fills from its parts."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.client.predictions import PredictionFile, base_tables, prediction_spec, require_writable, trained_tables
from flash.core.errors import ConflictError, InputError
from flash.core.prediction import Prediction
from flash.spec.validation import parse_spec
from flash.train.jobs import prediction
from flash.train.reporter import Reporter
from tests.support.harness.attempts import Played
from tests.support.harness.command import write_rows
from tests.support.harness.jobs import RUN, lay_out_job

SHOUTING = """
from flash.envs import EnvironmentSingleTurn

class Shouting(EnvironmentSingleTurn):
    def build_prompt_messages(self, example, prompt_text):
        return [{"role": "user", "content": example.input.upper() + "!"}]

    def sft_completion(self, example):
        return [{"role": "assistant", "content": example.record["label"]}]

    def score_response(self, example, text):
        return len(set(text))

def load_environment():
    return Shouting()
"""
LOCAL = SimpleNamespace(downloaded=lambda digest, _: nullcontext(digest))  # A file's path stands for its digest.


def predict(folder, tables, file, *overrides, **inputs):
    events = []
    workspace = lay_out_job(folder, prediction_spec(tables, file, "prediction", overrides), **inputs)
    prediction.run_prediction(workspace, "cpu", Reporter(events.append))
    parts = [event.part for event in events if event.kind == "predicted"]
    lines = b"".join((workspace.part(part.first) / part.name).read_bytes() for part in parts).splitlines()
    return [json.loads(line) for line in lines], parts


def test_every_row_comes_back_in_order_and_a_later_attempt_gives_just_the_rest(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "SHORTEST_PART_SECONDS", 0)
    rows = [{"id": n, "input": "é\u2028" + "ab"[n % 2] * (n * 7 % 23), "more": {"a": [None]}} for n in range(150)]
    rows[3]["input"] = ""
    rows[4] = {"id": 4, "note": "no input"}
    rows[149]["input"] = "x" * 100_000
    file = write_rows(tmp_path / "rows.jsonl", rows)
    settings = (base_tables(str(tiny_model)), file, "train.max_completion_tokens=3")
    whole, parts = predict(tmp_path / "whole", *settings)
    assert [{key: value for key, value in row.items() if key != "prediction"} for row in whole] == rows
    assert [row["id"] for row in whole if row["prediction"] is None] == [3, 4, 149]
    assert len(parts) > 1 and sum(part.unanswered for part in parts) == 3
    assert predict(tmp_path / "rest", *settings, rows_done=70)[0] == whole[70:]
    assert predict(tmp_path / "last", *settings, rows_done=149)[0] == whole[149:]


@pytest.mark.parametrize("has_code", [False, True])
def test_a_checkpoint_is_prompted_as_its_run_was(tiny_model, tmp_path, has_code):
    rows = [{"text": f"{n**5:x}", "label": f"{n**5:x}"[-2:], "system": "Say its end."} for n in range(20, 60)]
    environment = {"dataset": str(write_rows(tmp_path / "rows.jsonl", rows)), "input": "text", "output": "label"}
    (tmp_path / "env").mkdir()
    (tmp_path / "env/environment.py").write_text(SHOUTING)
    environment |= {"id": str(tmp_path / "env")} if has_code else {"reward": "contains"}
    train = {"max_steps": 2, "learning_rate": 1e-3, "eval_examples": 8, "max_completion_tokens": 5}
    tables = {"model": str(tiny_model), "environment": environment, "train": train}
    run = Played(tmp_path / "run", tables)
    cases = [json.loads(line) for line in (run.root / "verdict/cases.jsonl").read_bytes().splitlines()]
    saved = SimpleNamespace(id=RUN, files={file.name: file for file in (run.root / "step-2").iterdir()})
    trained = trained_tables(LOCAL, SimpleNamespace(spec=parse_spec(tables).to_tables()), saved)
    file = tmp_path / "new.csv"
    file.write_text("\n".join(["text", *(case["input"] for case in cases)]))
    asked = []
    add = prediction.TransformersSampler.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prediction.TransformersSampler, "add", lambda *given: (asked.append(given[2]), add(*given)))
        found, _ = predict(tmp_path / "job", trained, file, checkpoint=run.root / "step-2")
    renderer = Renderer.load(ModelSource(str(tiny_model)))
    assert sorted(one.prompt for one in asked) == sorted(renderer.prompt(case["prompt"]) for case in cases)
    assert [row["prediction"] for row in found] == [case["after"]["answer"] for case in cases]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"input": "a"}\n{"input": \n{"input": "b"}\n', "line [23]"),
        ('{"input": "a", "prediction": "mine"}\n', "--column"),
        ('{"body": "a"}\n', r"none of the columns \(body\) .* input; name the input's column with --input$"),
        ('{"input": ""}\n', "no row can be answered"),
    ],
)
def test_a_file_that_would_lose_something_is_refused(tiny_model, tmp_path, text, cause):
    (tmp_path / "rows.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        predict(tmp_path / "job", base_tables(str(tiny_model)), tmp_path / "rows.jsonl")


def test_the_file_is_completed_from_any_byte_and_other_rows_are_never_replaced(tmp_path):
    files = {f"rows-{n}": write_rows(tmp_path / f"part-{n}", [{"n": n}, {"n": n + 1}]) for n in (2, 0)}
    run = SimpleNamespace(id=RUN, verdict_files=files, prediction=Prediction(rows=4, done=4))
    whole = write_rows(tmp_path / "whole", [{"n": n} for n in range(4)]).read_bytes()
    out = tmp_path / "out.jsonl"
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        PredictionFile(LOCAL, out).catch_up(run)
        assert out.read_bytes() == whole
    for other in (b"mine", whole + b"mine"):
        out.write_bytes(other)
        with pytest.raises(ConflictError, match="other rows"):
            PredictionFile(LOCAL, out).catch_up(run)
        assert out.read_bytes() == other


@pytest.mark.parametrize("name", ["out.csv", "out.XLSX", "out.jsonl.gz"])
def test_json_lines_are_not_written_under_another_formats_name(tmp_path, name):
    with pytest.raises(InputError, match="JSON Lines"):
        require_writable(tmp_path / name, tmp_path / "rows.csv")


def test_a_secret_is_masked_in_a_prediction_and_a_placeholder_is_not(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "answer_of", lambda _: "the latest open-sesame")
    file = write_rows(tmp_path / "rows.jsonl", [{"input": "a"}])
    settings = (base_tables(str(tiny_model)), file, "train.max_completion_tokens=1")
    (row,), _ = predict(tmp_path / "job", *settings, secrets={"SHORT": "test", "LONG": "open-sesame"})
    assert row["prediction"] == "the latest ***"
