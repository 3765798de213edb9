"""A trial's line to the worker, through its sweep's."""

from flash.core.events import Event, OfTrial, TrialEvent
from flash.train.reporter import Reporter


class TrialReporter(Reporter):
    """Its events go to the trial's own run. Its progress becomes the sweep's."""

    def __init__(self, sweep: Reporter, run: str, label: str) -> None:
        super().__init__(self._pass_on)
        self._sweep = sweep
        self._run = run
        self._label = label
        self.other_steps = 0
        """Those that the other trials have taken."""
        self.all_steps = 0

    def progress(self, phase: str, done: int = 0, total: int = 0, detail: str = "") -> None:
        if phase == "training":
            done += self.other_steps
            total = self.all_steps
        self._sweep.progress(phase, done, total, self._label)
        self.tick(detail)

    def tick(self, detail: str | None = None) -> None:
        self._sweep.tick(None if detail is None else f"{self._label}  {detail}".rstrip())

    def _pass_on(self, event: Event) -> None:
        self._sweep.send(OfTrial(run=self._run, event=event) if isinstance(event, TrialEvent) else event)
