"""Runs on a World whose worker the test plays: their steps, episodes and verdict."""

import gzip
import json

from flash.core.verdict import Case
from flash.core.wire import ADAPTER_FILES, CASES_FILE, EPISODES_FILE
from flash.results.paired_test import paired_test
from tests.support.harness.control_plane import ended, report

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"
UNSCORED = {"score": None, "error": "the judge is down"}
CRASHED = {"score": 0, "crashed": True, "error": f"ValueError: {MARKUP}"}
UNFINISHED = {"score": 0, "cut_off": True, "limit": "flash"}
# Scores for `finish`.
RISING = [(0, 1)] * 40
JUDGE_DOWN = [(0, 1)] * 28 + [(0, UNSCORED)] * 12
FALLING = [(1, 0)] * 79 + [(0, 0)] * 21
MISHAPS = [*RISING, (1, CRASHED), (0, UNSCORED), (UNFINISHED, 1)]
BEST_EARLIER = [(0, 0, 1)] * 30 + [(0, 0, UNSCORED)] * 2


class ReportedRun:
    def __init__(self, world, algorithm="grpo", project=None, **train):
        spec = {"model": "Qwen/Qwen3-0.6B", "algorithm": algorithm, "project": project, "train": train}
        spec["environment"] = {"dataset": "rows.csv", "reward": "exact"}
        self.world = world
        self.id = world.submit(**{key: value for key, value in spec.items() if value}).json()["id"]
        self.attend()

    def attend(self):
        """As the worker of the next machine that is rented."""
        orders = self.world.machines.orders
        before = len(self.world.machines.orders)
        while len(orders) == before:
            self.world.wait(5, every=5)
        self.worker = self.world.client(orders[-1].variables["FLASH_WORKER_TOKEN"])
        self._sent = 0

    def send(self, *events):
        for start in range(0, len(events), 1000):
            some = events[start : start + 1000]
            answer = report(self.worker, *some, first=self._sent)
            assert answer.is_success, answer.text
            self._sent += len(some)
        return self

    def step(self, metrics, first=1):
        pairs = enumerate(metrics, first)
        return self.send(*({"kind": "stepped", "step": step, "steps": 5000, "metrics": one} for step, one in pairs))

    def save(self, step, episodes):
        """`episodes` are entries, or the file's bytes."""
        if not isinstance(episodes, bytes):
            episodes = gzip.compress("".join(json.dumps(one) + "\n" for one in episodes).encode())
        return self.send({"kind": "saved", "step": step, "final": False, "files": {EPISODES_FILE: self._put(episodes)}})

    def save_adapter(self, step, final=False, best=False):
        files = dict.fromkeys(ADAPTER_FILES, self._put(b"{}"))
        chosen = {"step": step, "metric": "exact", "score": 1, "start": 0, "cases": 9} if best else None
        return self.send({"kind": "saved", "step": step, "final": final, "files": files, "best": chosen})

    def finish(self, metric, scores, **more):
        """The arguments are those of `judged`."""
        return self.finish_with(*judged(metric, scores, **more))

    def finish_with(self, verdict, cases):
        """`verdict` is as a worker sends it. `cases` are Cases, or the file's bytes."""
        if not isinstance(cases, bytes):
            cases = "".join(case.model_dump_json() + "\n" for case in cases).encode()
        files = {CASES_FILE: self._put(cases)}
        return self.send({"kind": "judged", "verdict": verdict, "files": files}, ended("completed"))

    def _put(self, content):
        return self.world.upload(content, self.worker, "/worker/artifacts")


def judged(metric, scores, suites=None, best_step=None, rows="case"):
    """A verdict and its cases. `rows` tells one set of cases from another.

    For each case, `scores` has the outcome before training, that after it and, with `best_step`, that of `RUN/best`.
    An outcome is a score, or the fields of an Outcome. `suites` has the same by each suite's name.
    """
    cases = _cases(scores, rows)
    verdict = paired_test(metric, cases)
    if best_step:
        verdict.best = paired_test(metric, [case.model_copy(update={"after": case.best}) for case in cases])
        verdict.best.step = best_step
    for name, own in (suites or {}).items():
        of_suite = _cases(own, rows, name)
        verdict.suites.append(paired_test(f"suite {name}", of_suite))
        cases += of_suite
    return verdict.model_dump(), cases


def _cases(scores, rows, suite=None):
    cases = []
    for at, outcomes in enumerate(scores):
        fields = [one if isinstance(one, dict) else {"score": one} for one in outcomes]
        sides = dict(zip(("before", "after", "best"), fields, strict=False))
        sides["after"] = {"answer": MARKUP} | sides["after"]
        cases.append(Case(id=f"{rows} {at}", input=f"{rows} {at}", expected=MARKUP, suite=suite, **sides))
    return cases


def episode(step, row, reward, said="yes", **more):
    entry = {"step": step, "row": f"rows.csv:{row}", "input": f"question {row}", "reward": reward}
    turns = {"messages": [{"role": "assistant", "content": said}], "turns": [{"tokens": [7, 8], "cut_off": False}]}
    return entry | turns | more
