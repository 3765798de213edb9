"""Many simulated runs, through the real split, rollouts and verdict: `make simulate`.

A simulated model is right with a given chance, and remembers the answer to whatever it was trained on.
"""

import random
from collections import Counter
from functools import cache

import pytest

from flash.core.errors import InputError, ScoringError
from flash.data.prepare import prepare
from flash.data.task import Score
from flash.envs.dataset_task import DatasetTask
from flash.train.evaluation.verdicts import NoVerdictError
from tests.support.harness.command import write_rows
from tests.support.harness.scripted import RENDERER
from tests.support.harness.tasks import make_spec
from tests.support.harness.verdict_trial import Trial

pytestmark = [pytest.mark.simulation, pytest.mark.timeout(3600)]
RUNS_OF_A_KIND = 40
GAINING_RUNS = 100
LETTERS = "abcdefghijklmnopqrstuvwxyz"


class Scored(DatasetTask):
    """Its reward is `self.reward(answer, reference)`, whose errors are reported as an environment's are."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.concurrency = 1
        self.reward = None

    def score(self, sessions):
        if self.reward is None:
            return super().score(sessions)
        try:
            return [Score(float(self.reward(one.response, one.example.expected))) for one in sessions]
        except Exception as error:
            raise InputError(f"Traceback (most recent call last):\n{type(error).__name__}: {error}") from None


class World:
    """Questions begin with a word that only their variants share, and have a random digit as their answer."""

    def __init__(self, folder, seed):
        self.folder = folder
        self.chance = random.Random(seed)
        self.truths = {}

    def words(self, count):
        return " ".join("".join(self.chance.choices(LETTERS, k=7)) for _ in range(count))

    def row(self):
        question = self.words(self.chance.randint(2, 8))
        self.truths[question[:7]] = str(self.chance.randrange(4))
        return {"input": question, "output": self.truths[question[:7]]}

    def open(self, rows, cases=0):
        files = [[write_rows(self.folder / "rows.jsonl", rows)], []]
        if cases:
            files[1] = [write_rows(self.folder / "held.jsonl", [self.row() for _ in range(cases)])]
        spec = make_spec(dataset=files[0][0], reward="number")
        self.task = Scored(spec.environment, *files, True)
        self.trial = Trial(self.task, prepare(spec, self.task, RENDERER, set()))
        return self.trial

    def with_cases(self, count):
        return self.open([self.row() for _ in range(10)], count)

    def models(self, skill, gain=0.0):
        """Whether the start and the trained model know an answer. Training draws half of the cases' luck anew."""
        luck = cache(lambda _: self.chance.random())
        new_luck = cache(lambda name: luck(name) if self.chance.random() < 0.5 else self.chance.random())
        turns = [message for row in self.trial.data.rows for message in row.example.prompt]
        remembered = {message["content"][:7] for message in turns if message["role"] == "user"}
        return (lambda name: luck(name) < skill), (lambda name: name in remembered or new_luck(name) < skill + gain)

    def saying(self, knows, wrong="9", preamble=lambda name: ""):
        return lambda question: preamble(name := question[:7]) + (self.truths[name] if knows(name) else wrong)


def is_equal_number(answer, reference):
    return int(answer) == int(reference)


def wrong_answers_crash_the_scorer(world):
    trial = world.with_cases(100)
    world.task.reward = is_equal_number
    start, trained = world.models(0.6)
    return trial.verdict(world.saying(start), world.saying(trained, wrong="nine"))


def judge_is_down_for_the_answers_that_matter(world):
    """For right answers before training, or wrong ones after it, while the references need no judge."""
    trial = world.with_cases(100)
    start, trained = world.models(0.5)
    share = world.chance.uniform(0.1, 0.6)
    phase = world.chance.choice(["before", "after"])
    is_down = cache(lambda _: world.chance.random() < share)

    def judge(answer, reference):
        name, _, digit = answer.rpartition(" ")
        if name.startswith(phase) and (digit == reference) == (phase == "before") and is_down(name):
            raise ConnectionError("the judge is down")
        return digit == reference

    world.task.reward = judge
    start = world.saying(start, preamble=lambda name: f"before {name} ")
    return trial.verdict(start, world.saying(trained, preamble=lambda name: f"after {name} "))


def scorer_fails_at_random_before_training(world):
    trial = world.with_cases(100)
    start, trained = world.models(0.6)
    share = world.chance.uniform(0.1, 0.6)
    world.task.reward = lambda answer, reference: (answer == reference) / (world.chance.random() > share)
    before = trial.measure(world.saying(start))
    world.task.reward = is_equal_number
    return trial.judge(before, trial.measure(world.saying(trained)))


def request_log(world):
    rows = []
    window = world.chance.choice([4, 99])
    for _ in range(world.chance.randint(40, 120)):
        messages = []
        for row in [world.row() for _ in range(world.chance.randint(2, 5))]:
            messages += [{"role": "user", "content": row["input"]}, {"role": "assistant", "content": row["output"]}]
            rows.append({"messages": messages[-window:]})
    return world.open(rows).verdict(*map(world.saying, world.models(0.25)))


def near_duplicates(world):
    endings = ["", *world.chance.sample([".", "!", " thx", "??", " please", " thank you"], 3)]
    rows = [world.row() for _ in range(world.chance.randint(60, 200))]
    rows = [row | {"input": row["input"] + ending} for row in rows for ending in endings]
    return world.open(rows).verdict(*map(world.saying, world.models(0.25)))


def start_reasons_at_length(world):
    trial = world.with_cases(60)
    start, trained = world.models(0.7)
    most = world.chance.choice([20, 100, 400])
    reasoning = cache(lambda _: world.words(world.chance.randint(most // 2, most)) + " ")
    return trial.verdict(world.saying(start, preamble=reasoning), world.saying(trained))


def few_cases(world):
    return world.with_cases(world.chance.randint(2, 25)).verdict(*map(world.saying, world.models(0.5)))


def few_cases_with_small_gains_and_rare_losses(world):
    trial = world.with_cases(world.chance.randint(2, 25))
    world.task.reward = lambda answer, _: answer
    return trial.verdict(lambda _: "0.9", lambda _: "0" if world.chance.random() < 0.1 else "1")


def gain(world):
    return world.with_cases(500).verdict(*map(world.saying, world.models(world.chance.uniform(0.2, 0.7), 0.1)))


def gain_over_a_start_that_crashes_the_scorer(world):
    trial = world.with_cases(500)
    world.task.reward = is_equal_number
    start, trained = world.models(world.chance.uniform(0.2, 0.7), 0.1)
    return trial.verdict(world.saying(start, wrong="nine"), world.saying(trained))


def results_of(kind, runs, folder):
    results = Counter()
    for number in range(runs):
        try:
            results[kind(World(folder, f"{kind.__name__} {number}")).result] += 1
        except (ScoringError, NoVerdictError):
            results["no verdict"] += 1
    print(f"{kind.__name__}: {dict(results)}")
    return results


def test_a_model_that_has_not_improved_is_seldom_called_better(tmp_path):
    kinds = [
        wrong_answers_crash_the_scorer,
        judge_is_down_for_the_answers_that_matter,
        scorer_fails_at_random_before_training,
        request_log,
        near_duplicates,
        start_reasons_at_length,
        few_cases,
        few_cases_with_small_gains_and_rare_losses,
    ]
    results = sum((results_of(kind, RUNS_OF_A_KIND, tmp_path) for kind in kinds), Counter())
    print(f"better in {results['better']} of {results.total()} runs")
    assert results["better"] <= 0.05 * results.total()
    assert results["no verdict"] <= 0.05 * results.total()


@pytest.mark.parametrize("kind", [gain, gain_over_a_start_that_crashes_the_scorer])
def test_a_gain_of_ten_points_on_500_cases_is_found(tmp_path, kind):
    assert results_of(kind, GAINING_RUNS, tmp_path)["better"] >= 0.9 * GAINING_RUNS
