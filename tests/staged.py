"""Runs on a World whose worker the test plays: their steps, episodes and verdict."""

import gzip
import json

from flash.core.judging import judge
from flash.core.verdict import Case
from flash.core.wire import CASES_FILE, EPISODES_FILE
from tests.plane import ended, report

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"


class Staged:
    def __init__(self, world, algorithm="grpo", project=None, **train):
        spec = {"model": "Qwen/Qwen3-0.6B", "algorithm": algorithm, "project": project, "train": train}
        spec["environment"] = {"dataset": "rows.csv", "reward": "exact"}
        self.world, self.id = world, world.submit(**{key: value for key, value in spec.items() if value}).json()["id"]
        self.attend()

    def attend(self):
        """As the worker of the next machine that is rented."""
        orders, before = self.world.machines.orders, len(self.world.machines.orders)
        while len(orders) == before:
            self.world.wait(5, every=5)
        self.worker, self._sent = self.world.client(orders[-1].variables["FLASH_WORKER_TOKEN"]), 0

    def send(self, *events):
        for start in range(0, len(events), 1000):
            answer = report(self.worker, *(some := events[start : start + 1000]), first=self._sent)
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

    def finish(self, metric, scores):
        """`scores` has a pair for each case."""
        cases = [
            Case(input=f"case {at}", expected=MARKUP, before={"score": old}, after={"score": new, "answer": MARKUP})
            for at, (old, new) in enumerate(scores)
        ]
        files = {CASES_FILE: self._put("".join(case.model_dump_json() + "\n" for case in cases).encode())}
        verdict = judge(metric, cases).model_dump()
        return self.send({"kind": "judged", "verdict": verdict, "files": files}, ended("completed"))

    def _put(self, content):
        return self.world.upload(content, self.worker, "/worker/artifacts")


def episode(step, row, reward, said="yes", **more):
    entry = {"step": step, "row": f"rows.csv:{row}", "input": f"question {row}", "reward": reward}
    turns = {"messages": [{"role": "assistant", "content": said}], "turns": [{"tokens": [7, 8], "cut_off": False}]}
    return entry | turns | more
