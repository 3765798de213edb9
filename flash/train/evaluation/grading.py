"""Has a judge grade held-out answers that were sampled earlier, while it was deferred."""

from contextlib import AbstractContextManager, nullcontext

from flash.core.verdict import Outcome
from flash.data.prepare import PreparedData
from flash.data.task import Task
from flash.envs.judge.task import JudgedTask
from flash.train.reporter import Reporter


def without_judge(task: Task | None) -> AbstractContextManager[None]:
    """Meanwhile, a judge is asked nothing."""
    return task.deferred() if isinstance(task, JudgedTask) else nullcontext()


def with_grades(
    task: JudgedTask, data: PreparedData, outcomes: dict[str, Outcome], reporter: Reporter, phase: str
) -> dict[str, Outcome]:
    """`outcomes`, by their cases' ids, with the judge's scores and reasons."""
    examples = {data.case_ids[row.example.number]: row.example for row in data.sampled_cases}
    answers = {name: (one, answer) for name, one in examples.items() if (answer := outcomes[name].answer) is not None}
    judged = dict(outcomes)
    reporter.progress(phase, 0, len(answers))
    scores = task.score_alone(list(answers.values()), on_wait=reporter.tick)
    for done, (name, score) in enumerate(zip(answers, scores, strict=True), 1):
        error = score.error and f"{examples[name].where}: {score.error}"
        graded = {"score": score.value, "reason": score.reason, "error": error, "crashed": score.crashed}
        judged[name] = outcomes[name].model_copy(update=graded)
        reporter.tick(f"{done}/{len(answers)} answers")
    reporter.tick("")
    return judged
