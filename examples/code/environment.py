"""A coding task: the model writes a small function, and is rewarded by the share of its tests that pass."""

import random
import re

from flash.envs import EnvironmentSingleTurn, RewardResult, TaskExample, run_code

# What the function is to return, and an expression that does.
TASKS = {
    "x plus {n}": "x + {n}",
    "x minus {n}": "x - {n}",
    "{n} minus x": "{n} - x",
    "x times {n}": "x * {n}",
    "the remainder of x divided by {n}": "x % {n}",
    "the larger of x and {n}": "max(x, {n})",
    "the smaller of x and {n}": "min(x, {n})",
    "whether x is greater than {n}": "x > {n}",
}
INPUTS = [1, 7, 30, 64, 125]
CODE = re.compile(r"^def f\(.*\n(?:[ \t].*\n?|\n)*", re.MULTILINE)


def make_row(wording: str, n: int) -> dict:
    expression = TASKS[wording].format(n=n)
    return {
        "input": f"Write a Python function f(x) that returns {wording.format(n=n)}.",
        "output": f"def f(x):\n    return {expression}",
        "printed": [str(eval(expression, {"x": x})) for x in INPUTS],
    }


class Functions(EnvironmentSingleTurn):
    def __init__(self, rows: int) -> None:
        every_row = [make_row(wording, n) for wording in TASKS for n in range(2, 100)]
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
