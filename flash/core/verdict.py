"""Did the model get better? The same held-out cases before and after, with a paired 95% interval."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, FiniteFloat, computed_field

from flash.core.messages import Message
from flash.core.reward_parts import Parts
from flash.core.wording import counted

LOWER_IS_BETTER = ("loss", "kl")
PREFERENCE_ACCURACY = "preference_accuracy"
# In nats a token. Chosen answers often fall a little under DPO; by this much, the model would no longer give them.
MOST_CHOSEN_FALL = 0.5
# In nats. The least update has a direction, so odds that moved by less than about a tenth count as a tie.
LEAST_MARGIN = 0.1

Result = Literal["better", "worse", "no clear change"]
Targets = dict[str, list[list[int]]]
"""By a held-out case's id, the trained tokens of each of its Samples."""


def pair_score(margin: float) -> float:
    """1 if the odds of the chosen answer rose, 0 if they fell, and 0.5 for a tie."""
    return 0.5 if abs(margin) < LEAST_MARGIN else float(margin > 0)


class Outcome(BaseModel):
    """One case under one set of weights."""

    score: float | None
    """None where it could not be scored."""
    answer: str | None = None
    cut_off: bool = False
    limit: Literal["user", "flash"] | None = None
    """Whose limit cut it off. None also where going on could not have helped, as with an answer that loops."""
    crashed: bool = False
    """The answer itself made the scorer fail, and so has the lowest score."""
    error: str | None = None
    """How the scorer failed."""
    messages: list[Message] | None = None
    """What followed the prompt, where that was more than the answer."""
    prompt: list[Message] | None = None
    """Only where it is not its case's."""
    parts: Parts = {}
    """Of the reward, by name."""
    reason: str | None = None
    """What the reward said of it."""


class Case(BaseModel):
    """One held-out case, before and after training."""

    id: str = ""
    """A digest of its input and its reference."""
    cluster: str = ""
    """The same for cases that are not independent, as the requests of one conversation are."""
    input: str
    prompt: list[Message] | None = None
    """The messages that its answers were sampled from. A verdict's `examples` leave them out."""
    expected: str | None
    suite: str | None = None
    before: Outcome
    after: Outcome
    best: Outcome | None = None
    """Under `RUN/best`, where that is not the last step."""


class Counts(BaseModel):
    """How many cases, before training and after it."""

    before: int = 0
    after: int = 0

    def __bool__(self) -> bool:
        return bool(self.before or self.after)

    def __str__(self) -> str:
        return f"{counted(self.before, 'answer')} before training and {self.after:,} after"


class PreferenceChecks(BaseModel):
    """What stands behind a preference accuracy."""

    margin: FiniteFloat
    """How far the log-odds of the chosen answer against the rejected one have risen, in the mean."""
    chosen_per_token: FiniteFloat
    """How far the log-prob of a chosen answer's token has risen, in the mean."""
    towards_longer: FiniteFloat | None
    """Of the pairs that differ in length and are no tie, the share that moved towards the longer answer."""
    length_controlled_low: FiniteFloat | None
    """The lower bound of the gain once length favours neither answer. None where too few pairs allow for that."""
    prompt_controlled_low: FiniteFloat | None = None
    """The same once both answers are scored after both prompts. None where no pair has two prompts."""
    swapped_high: FiniteFloat | None = None
    """The upper bound of those pairs' gain with each answer after the other's prompt."""
    over_guessing_low: FiniteFloat | None = None
    """The lower bound of the gain over ranking answers by their win rates. None unless the answers are labels."""

    @property
    def length_may_explain(self) -> bool:
        return self.length_controlled_low is None or self.length_controlled_low <= 0

    @property
    def prompts_may_explain(self) -> bool:
        """Answers that suit only their own prompts weaken the control too, but a swap does not reverse them."""
        low, high = self.prompt_controlled_low, self.swapped_high
        return low is not None and high is not None and low <= 0 and high < 0

    def length_caveat(self) -> str:
        share = self.towards_longer or 0
        kind = "longer" if share >= 0.5 else "shorter"
        control = "no clear gain is left once length is allowed for"
        if self.length_controlled_low is None:
            control = "too few held-out pairs go the other way to allow for length"
        return (
            f"the model may have learnt only to make its answers {kind}: it moved towards the {kind} one in "
            f"{max(share, 1 - share):.0%} of the pairs, and {control}"
        )


class Verdict(BaseModel):
    """A verdict without a `digest` is from a release that kept none of the counts."""

    metric: str
    before: FiniteFloat
    after: FiniteFloat
    """These two are means over the cases that were scored both times."""
    gain: FiniteFloat
    """Above zero is better, also for metrics that fall as the model improves."""
    low: FiniteFloat
    high: FiniteFloat
    """The interval holds however the unscored and unfinished cases would have gone."""
    cases: int
    result: Result
    at_worst: Result | None = None
    """The result if all of those cases had gone against the trained model."""
    clusters: int | None = None
    """How many of the cases are independent of each other."""
    digest: str | None = None
    """Of the cases and the metric. Only verdicts with the same one rank their runs."""
    unscored: Counts | None = None
    """The scorer failed, and the answer was not the cause."""
    crashed: Counts | None = None
    """The answer made the scorer fail."""
    cut_off: Counts | None = None
    over_limit: Counts | None = None
    """Of those cut off, the ones that met a limit in the spec. They are scored as they stood."""
    unfinished: Counts | None = None
    """Of those cut off, the ones that were still going at Flash's own limit."""
    constant: FiniteFloat | None = None
    """The best score without reading the input: under a stock reward, or else where the answers are labels."""
    one_answer: FiniteFloat | None = None
    """Set where the model gives nearly all cases one answer, though they call for different ones: its share."""
    outside_start: bool = False
    """The run goes back to an adapter that was trained elsewhere, on rows that Flash has not seen."""
    trained_on_judge: bool = False
    """The judge that gave its scores also gave rewards to the run, or to one that it started from."""
    preferences: PreferenceChecks | None = None
    """For DPO and KTO."""
    examples: list[Case]
    suites: list["Verdict"] = []
    """One for each suite of an `evaluations.py`."""
    unjudged_suites: list[str] = []
    """Suites with fewer than two cases that were scored both times."""
    step: int | None = None
    """That of the weights which were judged."""
    best: "Verdict | None" = None
    """The verdict on `RUN/best`, where that is not the last step."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def caveats(self) -> list[str]:
        """Whatever weakens it. These are shown wherever it is."""
        return [*self.regressions, *self._doubts()]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def regressions(self) -> list[str]:
        """The caveats that fail `--require-gain`, whatever the gain."""
        found = self._suite_regressions()
        if self._is_no_better_than_constant():
            guess = "giving the commonest reference to every case scores"
            if self.metric == "loss":
                guess = "guessing each answer by how common it is has a loss of"
            elif self.preferences:
                guess = "the model is not clearly ahead of ranking each answer by how often it wins, which scores"
            found.append(f"{guess} {self.constant:.3g}, so the model may have learnt only the answers' form")
        elif self._gives_one_answer():
            found.append(f"the model gives one answer to {self.one_answer:.0%} of the cases, which call for others too")
        if self.preferences and self._may_be_length_alone():
            found.append(self.preferences.length_caveat())
        if self._may_be_prompts_alone():
            found.append(
                "the model may have learnt only which prompts get good marks: no clear gain is left once the good and "
                "the bad answer follow the same prompt"
            )
        if self.preferences and self._has_lost_the_chosen():
            found.append(
                f"the chosen answers' log-probs fell too, by {-self.preferences.chosen_per_token:.2g} a token, so the "
                "model may give neither answer; lower train.learning_rate, or raise train.beta"
            )
        return found

    def _may_be_length_alone(self) -> bool:
        checks = self.preferences
        return self.result == "better" and bool(
            checks and checks.towards_longer is not None and checks.length_may_explain
        )

    def _may_be_prompts_alone(self) -> bool:
        return self.result == "better" and bool(self.preferences and self.preferences.prompts_may_explain)

    def _has_lost_the_chosen(self) -> bool:
        return bool(self.preferences and self.preferences.chosen_per_token < -MOST_CHOSEN_FALL)

    def _is_no_better_than_constant(self) -> bool:
        if self.result != "better" or self.constant is None:
            return False
        if self.preferences and self.preferences.over_guessing_low is not None:
            return self.preferences.over_guessing_low <= 0
        return self.after >= self.constant if self.metric in LOWER_IS_BETTER else self.after <= self.constant

    def _gives_one_answer(self) -> bool:
        return self.result == "better" and self.one_answer is not None

    def _pleases_its_judge(self) -> bool:
        return self.result == "better" and self.trained_on_judge

    def _only_ranks_labels(self) -> bool:
        """What it writes could have been scored, and was not."""
        if self.result != "better" or self.suites or self.regressions:
            return False
        return self.preferences is not None and self.constant is not None

    def _fallen_rewards(self) -> list["Verdict"]:
        """Beside a preference accuracy that rose. One that fell clearly is a regression."""
        if self.result != "better" or not self.preferences:
            return []
        return [suite for suite in self.suites if suite.gain < 0 and "worse" not in (suite.result, suite.at_worst)]

    def _suite_regressions(self) -> list[str]:
        found = [f"the suite {name} could not be scored" for name in self.unjudged_suites]
        for suite in self.suites:
            if suite.result == "worse":
                found.append(f"{suite.metric} got worse, from {suite.before:.3g} to {suite.after:.3g}")
            elif suite.at_worst == "worse":
                found.append(f"{suite.metric} may have got worse: too many of its cases are unscored or unfinished")
        return found

    @computed_field  # type: ignore[prop-decorator]
    @property
    def label(self) -> str:
        """The result with its caveats in a few words, as in `better (12 unscored)`."""
        label: str = self.result
        if self._is_no_better_than_constant():
            label += ", but guessing does as well"
        elif self._gives_one_answer():
            label += ", but with one answer to nearly every case"
        if self._may_be_length_alone():
            label += ", but perhaps only by length"
        if self._may_be_prompts_alone():
            label += ", but perhaps only by the prompts"
        if self.result == "better" and self._has_lost_the_chosen():
            label += ", but the chosen answers fell too"
        if self._suite_regressions():
            change = "got" if any(suite.result == "worse" for suite in self.suites) else "may have got"
            label += f", {'and' if self.result == 'worse' else 'but'} a suite {change} worse"
        marks = ", ".join(self._marks())
        return f"{label} ({marks})" if marks else label

    def summary(self) -> str:
        return (
            f"Held-out {self.metric} went from {self.before:.4g} to {self.after:.4g} on {self.cases:,} cases, "
            f"a gain of {self.gain:+.4g} (95% interval {self.low:+.4g} to {self.high:+.4g}): {self.label}."
        )

    def _marks(self) -> Iterator[str]:
        """Answers before training and after it need not be of the same cases, so both counts are given: `3+12`."""
        named = {"unscored": self.unscored, "unfinished": self.unfinished, "crashed": self.crashed}
        for name, counts in (named | {"cut off": self.over_limit}).items():
            if counts:
                sides = [f"{count:,}" for count in (counts.before, counts.after) if count]
                yield f"{'+'.join(sides)} {name}{'' if counts.after else ' before training'}"
        if self._has_many_related_cases():
            yield f"{self.clusters:,} of {self.cases:,} independent"
        if self._pleases_its_judge():
            yield "trained on its judge"
        if self.outside_start:
            yield "outside adapter"
        if self._only_ranks_labels():
            yield "ranking only"
        for suite in self._fallen_rewards():
            yield f"{suite.metric} fell"

    def _has_many_related_cases(self) -> bool:
        """A few are usual in any test set, and hardly widen the interval."""
        return self.clusters is not None and self.clusters < 0.9 * self.cases

    def _doubts(self) -> Iterator[str]:
        allowed_for = "the interval holds however they would have gone"
        if self._pleases_its_judge():
            yield "the model was trained to please the judge that scored it, so read some of its answers"
        if self._only_ranks_labels():
            yield 'it may rank the labels better and yet write the wrong ones; set environment.reward = "exact" to see'
        for suite in self._fallen_rewards():
            yield f"{suite.metric} fell from {suite.before:.3g} to {suite.after:.3g}, though not clearly"
        if self.unscored:
            yield f"{self.unscored} could not be scored; {allowed_for}"
        if self.unfinished:
            advice = "To count long answers as they stand, set train.max_completion_tokens"
            yield f"{self.unfinished} had not ended at Flash's limit; {allowed_for}. {advice}"
        if self.crashed:
            yield f"{self.crashed} made the scorer fail, and have the lowest score"
        if self.over_limit:
            yield f"{self.over_limit} were cut off at the spec's limit or the model's, and are scored as they stood"
        if self.outside_start:
            yield "the model goes back to an adapter that was trained elsewhere, which may have seen these cases"
        if self._has_many_related_cases():
            related = "cases of one conversation or document, and near-duplicates,"
            yield f"{related} count as one: {self.clusters:,} are independent"
