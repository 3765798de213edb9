"""How far a model gets without reading its input. A gain that goes no further shows nothing."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import fmean

from flash.core.messages import answer_of
from flash.core.verdict import Case, Outcome, Targets
from flash.data.prepare import PreparedData
from flash.data.task import Example

# A model gives one answer if it gives it to this share of the cases,
ONE_ANSWER_SHARE = 0.9
# and departs from it in at most this share of as many cases as call for another.
MOST_DEPARTURES = 1 / 3


def score_of_a_constant(cases: Sequence[Case]) -> float | None:
    """Under a stock reward. None where all have one reference, which is then the task."""
    counts = Counter(case.expected for case in cases)
    return max(counts.values()) / len(cases) if len(counts) > 1 else None


def loss_of_guessing(cases: Sequence[Case], targets: Targets) -> float | None:
    """The least loss of a model that ignores its input. None unless most answers are labels, which recur."""
    answers = [
        (tuple(chain.from_iterable(targets[case.id])), case.after.score)
        for case in cases
        if case.before.score is not None and case.after.score is not None
    ]
    counts = Counter(tokens for tokens, _ in answers)
    labels = {tokens: count for tokens, count in counts.items() if count > 1}
    if len(labels) < 2 or 2 * sum(labels.values()) <= len(answers):
        return None
    # A case's loss is a mean over its tokens, so the best guess favours short labels.
    weights = {tokens: count / len(tokens) for tokens, count in labels.items()}
    total = sum(weights.values())
    guessed = {tokens: -math.log(weight / total) / len(tokens) for tokens, weight in weights.items()}
    # An answer that stands once keeps the model's own loss, and so counts for neither side.
    return fmean(guessed.get(tokens, loss) for tokens, loss in answers)


def guessed_preferences(data: PreparedData) -> dict[str, float]:
    """By its id, each held-out pair's score if answers are ranked by their win rates in the training rows.

    Empty unless most pairs are of labels, which recur. Where no label is both good and bad, that ranking is the task.
    """
    pairs = {data.case_ids[row.example.number]: [text for text, _ in _marked(row.example)] for row in data.held_out}
    held_out = set(chain.from_iterable(pairs.values()))
    marks = Counter(mark for example in data.rows.examples() for mark in _marked(example) if mark[0] in held_out)
    rates = {text: marks[text, True] / (marks[text, True] + marks[text, False]) for text, _ in marks}
    of_labels = sum(chosen in rates and rejected in rates for chosen, rejected in pairs.values())
    if 2 * of_labels <= len(pairs) or set(rates.values()) <= {0, 1}:
        return {}
    leads = {name: rates.get(chosen, 0.5) - rates.get(rejected, 0.5) for name, (chosen, rejected) in pairs.items()}
    return {name: float(lead > 0) if lead else 0.5 for name, lead in leads.items()}


def share_of_one_answer(cases: Sequence[Case]) -> float | None:
    """That of the trained model's commonest answer, if it gives hardly another though the cases call for others."""
    answered = [case for case in cases if case.after.answer is not None]
    if not answered:
        return None
    commonest, count = Counter(_said(case.after) for case in answered).most_common(1)[0]
    wanted: list[object] = [case.expected for case in answered if case.expected is not None]
    if not wanted:  # Without references, cases differ where the same answer scores differently.
        scores = (case.after.score for case in answered if _said(case.after) == commonest)
        wanted = [score for score in scores if score is not None]
    others_wanted = 1 - max(Counter(wanted).values()) / len(wanted) if wanted else 0
    share = count / len(answered)
    is_one = share >= ONE_ANSWER_SHARE and 1 - share < MOST_DEPARTURES * others_wanted
    return share if is_one else None


def _marked(example: Example) -> Iterator[tuple[str, bool]]:
    """Its good answer and then its bad one, each with whether it is good."""
    for answer, is_good in ((example.answer, True), (example.rejected, False)):
        if answer:
            yield answer_of(answer[-1]), is_good


def _said(outcome: Outcome) -> str:
    """All its turns, since an agent may end every episode with the same words."""
    turns = [answer_of(message) for message in outcome.messages or () if message["role"] == "assistant"]
    return " ".join(" ".join(turns or [outcome.answer or ""]).casefold().split())
