"""A coding task: the model writes a small function, and is rewarded by the share of its tests that pass."""

import random
import re

from flash.envs import EnvironmentSingleTurn, RewardResult, TaskExample, run_code

# What the function is to return, and an expression that does.
TASKS = {
    "the last {n} items of the list x": "x[-{n}:]",
    "the list x without its first {n} items": "x[{n}:]",
    "the sum of the first {n} items of the list x": "sum(x[:{n}])",
    "how many items of the list x are greater than {n}": "sum(item > {n} for item in x)",
    "the list x with {n} added to each item": "[item + {n} for item in x]",
    "the largest item of the list x, minus {n}": "max(x) - {n}",
}
INPUTS = [random.Random(seed).sample(range(100), 70) for seed in range(3)]
CODE = re.compile(r"^def f\(.*\n(?:[ \t].*\n?|\n)*", re.MULTILINE)


def make_row(wording: str, n: int) -> dict:
    expression = TASKS[wording].format(n=n)
    return {
        "input": f"Write a Python function f(x) that returns {wording.format(n=n)}. Give only the code.",
        "output": f"def f(x):\n    return {expression}",
        "printed": [str(eval(expression, {"x": x})) for x in INPUTS],
    }


class Functions(EnvironmentSingleTurn):
    def __init__(self, rows: int) -> None:
        every_row = [make_row(wording, n) for wording in TASKS for n in range(2, 52)]
        self.dataset = random.Random(0).sample(every_row, rows)

    def score_response(self, example: TaskExample, response_text: str) -> RewardResult:
        function = CODE.search(response_text)
        if not function:
            return RewardResult(0.0, reason="It does not define f.")
        # The results are compared out here. Assertions inside the program could be passed with `exit(0)`.
        result = run_code(f"{function[0]}\nfor x in {INPUTS}:\n    print(f(x))\n", timeout=1)
        if result.exit_code:
            return RewardResult(0.0, reason=result.stderr[-300:])
        passed = sum(map(str.__eq__, result.stdout.splitlines(), example.record["printed"]))
        return RewardResult(passed / len(INPUTS), reason=f"It passed {passed} of {len(INPUTS)} tests.")


def load_environment(rows: int = 300) -> Functions:
    return Functions(rows)
