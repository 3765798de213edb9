"""Makes a metric, `reward/NAME`, of each part of the reward."""

from collections.abc import Sequence

from flash.core.events import Metrics
from flash.core.reward_parts import CURVE_PREFIX, MOST_PARTS, mean_parts
from flash.train.reporter import Reporter
from flash.train.rollouts.episode import Episode


class RewardCurves:
    """Keeps the names that have a curve, so that a reward which names its parts anew cannot add more without end."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._names: list[str] = []
        self._has_told_of_problem = False

    def measure(self, episodes: Sequence[Episode]) -> Metrics:
        """The means over a step's scored episodes, which are also those of `reward`."""
        every = [episode.score.parts for episode in episodes if episode.score.value is not None]
        new_names = [name for name in mean_parts(every) if name not in self._names]
        self._names += new_names[: MOST_PARTS - len(self._names)]
        if set[str]().union(*every).difference(self._names):
            self._reporter.warn_once(
                f"the reward's parts have more than {MOST_PARTS} names, and only {MOST_PARTS} get a curve. "
                "Keep what differs between answers out of the names, and put it in `reason`"
            )
        problems = [episode.score.parts_problem for episode in episodes if episode.score.parts_problem]
        if problems and not self._has_told_of_problem:
            self._has_told_of_problem = True
            self._reporter.warn(problems[0])
        means = mean_parts({name: parts.get(name) for name in self._names} for parts in every)
        return {CURVE_PREFIX + name: means.get(name) for name in self._names}
