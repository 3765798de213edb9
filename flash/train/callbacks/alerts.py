"""Looks at a run after each step, and says once what is going wrong. docs/watch.md gives the rules."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from pydantic import BaseModel

from flash.core.events import Metrics, Warned
from flash.core.verdict import Verdict
from flash.spec.schema import RunSpec
from flash.train.reporter import Reporter

# Steps that are looked at together. A shorter run is looked at whole, when it ends.
WINDOW = 10
FEWEST_GROUPS = 8
MOST_WITHOUT_SIGNAL = 0.9
MOST_CUT_OFF = 0.5
MOST_CRASHED = 0.5
# A collapse is to this share of the first steps' entropy, and to fewer nats a token than this.
LEAST_ENTROPY_SHARE, LEAST_ENTROPY = 0.1, 0.1
MOST_GAP, GAP_STEPS = 0.1, 3
# What training pushes on, and which way.
_AIM = {"sft": ("loss", -1), "grpo": ("reward", 1), "opd": ("kl", -1)}
_COUNTS = ("groups_without_signal", "cut_off", "reward_crashes", "groups", "episodes")
_WATCHED = ("loss", "reward", "kl", "entropy", "sampler_gap", *_COUNTS)


class AlertState(BaseModel):
    """It is saved with each checkpoint, so that a resumed run is watched as an unbroken one."""

    first: list[Metrics] = []
    recent: list[Metrics] = []
    at_peak: list[Metrics] = []
    """The steps that led up to the best held-out score."""
    raised: list[str] = []


class Alerts:
    def __init__(self, spec: RunSpec, steps: int, reporter: Reporter, memory: AlertState) -> None:
        self._spec, self._steps, self._reporter, self.memory = spec, steps, reporter, memory
        self._step = 0

    def stepped(self, step: int, metrics: Metrics, groups: int, episodes: int) -> None:
        self._step, memory, counts = step, self.memory, {"groups": groups, "episodes": episodes}
        memory.recent = [*memory.recent[1 - WINDOW :], {name: (metrics | counts).get(name) for name in _WATCHED}]
        memory.first = memory.first if step > WINDOW // 2 else list(memory.recent)
        if not self._spec.has_rollouts:
            return
        self._look_at_gap()
        if len(memory.recent) == WINDOW or step == self._steps:
            self._look_at_cut_off()
            # A task that is mastered as the run ends leaves no signal and no entropy either, and all is well.
            if self._steps - step >= WINDOW or not self._has_progressed(memory.first):
                self._look_at_signal()
                self._look_at_entropy()

    def peaked(self) -> None:
        self.memory.at_peak = self.memory.recent[-WINDOW // 2 :]

    def held_out_compared(self, step: int, since: int, change: Verdict) -> None:
        """`change` is from the weights of step `since` to those of `step`."""
        earlier = self.memory.at_peak if since else self.memory.first
        if change.result != "worse" or not self._has_progressed(earlier):
            return
        self._step, (name, sign), train = step, _AIM[self._spec.algorithm], self._spec.train
        old, new = (fmean(_values(some, name)) for some in (earlier, self.memory.recent[-WINDOW // 2 :]))
        key = "train.max_steps" if train.max_steps else "train.epochs"
        way_out = "Take RUN/best" if train.eval_every and since else "" if train.eval_every else "Set train.eval_every"
        moved = "climbed" if sign > 0 else "fell"
        cause = "gaming the reward or " * (self._spec.algorithm == "grpo")
        self._raise(
            "held_out_falling",
            f"held-out {change.metric} got worse since {f'step {since}' if since else 'the start'} "
            f"({change.before:.3g} to {change.after:.3g}) while the training {name} {moved} "
            f"({old:.3g} to {new:.3g}): the model is {cause}overfitting its rows. "
            f"{f'{way_out}, or lower' if way_out else 'Lower'} {key} or train.learning_rate",
            [key, "train.learning_rate", *["train.eval_every"] * (not train.eval_every)],
        )

    def _look_at_gap(self) -> None:
        gaps = _values(self.memory.recent[-GAP_STEPS:], "sampler_gap")
        if len(gaps) >= min(GAP_STEPS, self._steps) and min(gaps) > MOST_GAP:
            self._raise(
                "sampler_drift",
                f"the sampler's log-probs are {fmean(gaps):.2g} a token from the trainer's, so steps train on what "
                "another policy sampled. Raise train.temperature or lower train.learning_rate; `flash runs audit` "
                "tells whether the sampler got the right weights",
                ["train.temperature", "train.learning_rate"],
            )

    def _look_at_cut_off(self) -> None:
        recent = self.memory.recent
        # Over the later half too: a model that is learning to end in time needs no more room.
        share, lately = (_share(some, "cut_off", "episodes") for some in (recent, recent[len(recent) // 2 :]))
        if min(share, lately) > MOST_CUT_OFF and _total(recent, "episodes") >= FEWEST_GROUPS:
            loss = "are not distilled" if self._spec.algorithm == "opd" else "are scored unfinished"
            self._raise(
                "cut_off",
                f"{share:.0%} of the answers {self._lately} were cut off, and {loss}. Raise "
                f"train.max_completion_tokens from {self._spec.train.max_completion_tokens}, or ask for brevity",
                ["train.max_completion_tokens"],
            )

    def _look_at_signal(self) -> None:
        recent, share = self.memory.recent, _share(self.memory.recent, "groups_without_signal", "groups")
        if self._spec.algorithm != "grpo" or share <= MOST_WITHOUT_SIGNAL or _total(recent, "groups") < FEWEST_GROUPS:
            return
        crashed = _share(recent, "reward_crashes", "episodes")
        if crashed > MOST_CRASHED:
            return self._raise(
                "no_signal",
                f"{crashed:.0%} of the answers {self._lately} crashed the scorer, so {share:.0%} of the groups teach "
                "nothing. Make the reward give partial credit to answers that it cannot read; the log has a traceback",
                [],
            )
        rewards = _values(recent, "reward")
        fact = f"in {share:.0%} of the groups {self._lately} all answers got the same reward, which teaches nothing"
        fact += f" (mean reward {fmean(rewards):.3g}). " if rewards else ". "
        if self._has_progressed(self.memory.first):
            advice = "The model may have mastered these rows: lower train.max_steps, or bring harder ones"
            return self._raise("no_signal", fact + advice, ["train.max_steps"])
        advice = "Give partial credit, raise train.group_size, or start from an SFT run with train.init_from_adapter"
        self._raise("no_signal", fact + advice, ["train.group_size", "train.init_from_adapter"])

    def _look_at_entropy(self) -> None:
        first, recent = _values(self.memory.first, "entropy"), _values(self.memory.recent[-WINDOW // 2 :], "entropy")
        if first and recent and fmean(recent) < min(LEAST_ENTROPY, LEAST_ENTROPY_SHARE * max(first)):
            pull = ["train.kl_penalty_coef"] * (self._spec.algorithm == "grpo")
            self._raise(
                "entropy_collapse",
                f"entropy has fallen from {max(first):.2g} to {fmean(recent):.2g} a token, so the model tries no "
                f"other answers. Lower train.learning_rate, or raise {' or '.join(['train.temperature', *pull])}",
                ["train.learning_rate", "train.temperature", *pull],
            )

    def _has_progressed(self, earlier: list[Metrics]) -> bool:
        """Whether the latest steps are better than those, by more than their standard error."""
        name, sign = _AIM[self._spec.algorithm]
        old, new = _values(earlier, name), _values(self.memory.recent[-WINDOW // 2 :], name)
        if min(len(old), len(new)) < 2:
            return False
        return sign * (fmean(new) - fmean(old)) > math.sqrt(variance(old) / len(old) + variance(new) / len(new)) + 1e-9

    @property
    def _lately(self) -> str:
        count = len(self.memory.recent)
        return f"in steps {self._step - count + 1} to {self._step}" if count > 1 else f"in step {self._step}"

    def _raise(self, code: str, text: str, keys: list[str]) -> None:
        if code not in self.memory.raised:
            self.memory.raised.append(code)
            self._reporter.send(Warned(code=code, step=self._step, text=text, keys=keys))


def _values(steps: Sequence[Metrics], name: str) -> list[float]:
    """Bounded, so that their squares stay finite."""
    return [max(-1e100, min(float(value), 1e100)) for step in steps if (value := step.get(name)) is not None]


def _total(steps: Sequence[Metrics], name: str) -> float:
    return sum(_values(steps, name))


def _share(steps: Sequence[Metrics], part: str, whole: str) -> float:
    return _total(steps, part) / (_total(steps, whole) or 1)
