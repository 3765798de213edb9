"""The checks that stand beside a gain, in a run's verdict and between two models of an evaluation."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flash.cli.output.evaluation import show_evaluation
from flash.common.workspace import Workspace
from flash.core.provenance import PROVENANCE_FILE, Provenance, read_provenance
from flash.core.sample import Sample
from flash.core.verdict import Outcome
from flash.data.prepare import prepare
from flash.data.tables.rows import Row
from flash.results.evaluation import Measured
from flash.spec.jobs import ModelSpec
from flash.train.callbacks.provenance import provenance_of
from flash.train.evaluation.preferences import _outcome
from flash.train.evaluation.verdicts import held_out_targets, paired_cases, verdict_of
from flash.train.jobs.cases import Cases
from flash.train.jobs.evaluation import _compare, _evaluated_cases
from flash.worker.attempt import fetch_inputs
from tests.support.harness.command import write_rows
from tests.support.harness.scripted import RENDERER
from tests.support.harness.tasks import load_task, make_spec

JUDGE = {"reward": "judge", "judge": {"url": "http://127.0.0.1:9/v1", "model": "wise", "rubric": "Be right."}}
RUN = "run-0000abcd/step-1"
_chance = random.Random(0)
LABELS = _chance.choices("abcd", [7, 1, 1, 1], k=400)
ROWS = [{"input": f"say {number}", "output": label} for number, label in enumerate(LABELS)]
PAIRS = [
    {"prompt": row["input"], "chosen": row["output"], "rejected": _chance.choice("abcd".replace(row["output"], ""))}
    for row in ROWS
]
MARKS = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]


def prepared(folder, rows, algorithm="sft", **environment):
    file = write_rows(folder / "rows.jsonl", rows)
    spec = make_spec(algorithm, dataset=file, train={"eval_examples": 100}, **environment)
    return prepare(spec, load_task(spec, folder), RENDERER, set())


def outcomes(data, model):
    return {data.case_ids[row.example.number]: model(row) for row in data.cases}


def verdict(data, start, trained, *provenance):
    return verdict_of(data, paired_cases(data, outcomes(data, start), outcomes(data, trained)), 1, *provenance)


def evaluation(folder, data, models):
    measured = [
        Measured(ModelSpec(model=name), outcomes(data, model), 1, targets=held_out_targets(data))
        for name, model in models.items()
    ]
    return _compare(Cases(data, 0, []), _evaluated_cases(data, measured), measured, Workspace(folder))


def saying(answer):
    """None for the right one."""

    def model(row):
        truth = LABELS[int(row.example.input.split()[1])]
        return Outcome(score=float(answer in (None, truth)), answer=answer or truth)

    return model


def ranking(log_ratio, answer=None):
    """`log_ratio` gets an answer and whether it is the good one. A reward's cases are answered with `answer`."""

    def model(row):
        if row.example.suite:
            return answer(row)
        chosen, rejected = (one[-1]["content"] for one in (row.example.answer, row.example.rejected))
        return _outcome(row, log_ratio(chosen, True), log_ratio(rejected, False))

    return model


def unmoved(*_):
    return 0


def knowing(_, is_good):
    return is_good


@pytest.mark.parametrize(("algorithm", "rows"), [("dpo", PAIRS), ("kto", MARKS)])
def test_preferring_the_label_that_mostly_wins_is_guessing(tmp_path, algorithm, rows):
    data = prepared(tmp_path, rows, algorithm)
    chance = random.Random(0)
    guessing = ranking(lambda answer, _: 9 * (answer == "a") + 5 * chance.random())
    guessed = verdict(data, ranking(unmoved), guessing)
    assert guessed.after > guessed.constant  # By luck.
    assert guessed.label == "better, but guessing does as well" and "how often it wins" in guessed.regressions[0]
    learnt = verdict(data, ranking(unmoved), ranking(knowing))
    assert (learnt.label, learnt.regressions) == ("better (ranking only)", [])


@pytest.mark.parametrize("answers", [lambda n: (f"yes {n}", f"nah {n}"), lambda n: (["yes", "yep"][n % 2], "nah")])
def test_free_text_and_answers_that_are_always_good_are_no_labels(tmp_path, answers):
    rows = [{"prompt": f"say {n}", "chosen": answers(n)[0], "rejected": answers(n)[1]} for n in range(200)]
    assert verdict(prepared(tmp_path, rows, "dpo"), ranking(unmoved), ranking(knowing)).label == "better"


def test_a_reward_that_fell_beside_the_accuracy_is_in_the_label(tmp_path):
    data = prepared(tmp_path, PAIRS, "dpo", reward="exact")
    slips = {row.example.number for row in data.suites["exact"][:2]}
    slipping = ranking(knowing, lambda row: saying("z" if row.example.number in slips else None)(row))
    found = verdict(data, ranking(unmoved, saying(None)), slipping)
    assert (found.label, found.regressions) == ("better (suite exact fell)", [])
    assert found.caveats == ["suite exact fell from 1 to 0.98, though not clearly"]


@pytest.mark.parametrize("rows", [ROWS, [{"input": row["input"]} for row in ROWS]], ids=["references", "none"])
def test_one_answer_to_every_case_fails_the_gate_under_any_reward(tmp_path, rows):
    data = prepared(tmp_path, rows, "grpo", **JUDGE)
    found = verdict(data, saying("Well"), saying("a"))
    assert found.label == "better, but with one answer to nearly every case" and "100%" in found.regressions[0]
    assert verdict(data, saying("Well"), saying(None)).label == "better"


@pytest.mark.parametrize("rare", [0, 0.04])
def test_one_answer_passes_where_nearly_every_case_calls_for_it(tmp_path, rare):
    rows = [row | {"output": "b" if number < rare * len(ROWS) else "a"} for number, row in enumerate(ROWS)]
    data = prepared(tmp_path, rows, **JUDGE)
    assert verdict(data, saying("Well"), lambda row: Outcome(score=1, answer=row.example.expected)).label == "better"


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_the_digest_covers_the_tokens_and_the_reference_model(tmp_path, algorithm):
    data = prepared(tmp_path, PAIRS if algorithm == "dpo" else ROWS, algorithm)
    model = ranking(knowing) if algorithm == "dpo" else lambda _: Outcome(score=1)

    def digest(**changes):
        return verdict(replace(data, **changes), model, model).digest

    longer = [
        Row(
            row.example,
            row.prompt,
            [Sample([*one.tokens, 7], [*one.trained, len(one.tokens)], []) for one in row.samples],
        )
        for row in data.held_out
    ]
    in_4_bits = data.spec.model_copy(update={"train": data.spec.train.model_copy(update={"quantization": "4bit"})})
    assert digest() == digest(held_out=data.held_out[::-1]) != digest(held_out=longer)
    assert (digest(spec=in_4_bits) != digest()) == (algorithm == "dpo")


def test_provenance_is_handed_on_and_reaches_the_label(tmp_path):
    first = make_spec("grpo", dataset="d", train={"init_from_adapter": "some/adapter"}, **JUDGE)
    saved = provenance_of(first, tmp_path).model_dump_json()

    def download(checkpoint, folder, names):
        folder.mkdir()
        for name in names:
            (folder / name).write_text(checkpoint.files.get(name, ""))

    workspace = Workspace(tmp_path / "work")
    unused = dict.fromkeys(("package", "resume", "teacher", "best", "rows")) | {"adapters": [], "folders": {}}
    unused["trials"] = []
    init = SimpleNamespace(files={PROVENANCE_FILE: saved})
    assignment = SimpleNamespace(init=init, model_dump_json=lambda **_: "", **unused)
    fetch_inputs(SimpleNamespace(download_checkpoint=download), assignment, workspace)

    data = prepared(tmp_path, ROWS, **JUDGE)
    found = verdict(data, saying("Well"), saying(None), provenance_of(data.spec, workspace.init))
    assert (found.label, len(found.caveats)) == ("better (trained on its judge, outside adapter)", 2)
    assert provenance_of(data.spec, tmp_path) == read_provenance(tmp_path) == Provenance()
    assert verdict(data, saying("Well"), saying(None), Provenance(judges=["another"])).label == "better"


@pytest.mark.parametrize(("order", "result"), [(1, "better"), (-1, "worse")])
def test_an_evaluations_pair_has_the_checks_of_whichever_is_ahead(tmp_path, capsys, order, result):
    data = prepared(tmp_path, ROWS, reward="exact")
    found = evaluation(tmp_path, data, dict([("base", saying("Well")), (RUN, saying("a"))][::order]))
    (pair,) = found.pairs
    (regression,) = verdict(data, saying("Well"), saying("a")).regressions
    assert pair.label == f"{result}, but guessing does as well"
    assert pair.regressions == pair.caveats == [f"{RUN}: {regression}"]
    show_evaluation(found)
    shown = " ".join(capsys.readouterr().out.split())
    assert ", but guessing does as well: a gain of" in shown and regression in shown


def test_an_evaluations_pair_knows_of_length_suites_and_provenance(tmp_path):
    rows = [{"prompt": row["input"], "chosen": "yes, yes", "rejected": "yes"} for row in ROWS]
    folder = Workspace(tmp_path).adapter(RUN)
    folder.mkdir(parents=True)
    (folder / PROVENANCE_FILE).write_text(Provenance(outside_start=True).model_dump_json())
    models = {"base": ranking(unmoved, saying(None)), RUN: ranking(knowing, saying("z"))}
    (pair,) = evaluation(tmp_path, prepared(tmp_path, rows, "dpo", reward="exact"), models).pairs
    assert pair.label == "better, but perhaps only by length, but a suite got worse (outside adapter)"
