"""How long the dashboard takes to open a long run: `python -m benchmarks.plane.dashboard`. It needs Chromium."""

import argparse
import random
import shutil
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, sync_playwright
from sqlalchemy import delete, insert, update

from benchmarks.plane.replica import open_in, replica
from benchmarks.plane.stored import fill, run_id
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import LogRow, RunRow, StepRow

# Those of a GRPO step.
_MEASURED = ["loss", "grad_norm", "learning_rate", "reward", "completion_tokens", "seconds", "tokens_per_second"]
_MEASURED += ["sampler_gap", "entropy"]
_COUNTED = ["reward_failures", "cut_off", "groups_without_signal", "tokens"]
# From the start of the navigation until the frame after the one that has them all.
_DRAWN = """([selector, count]) => new Promise((done) => {
  const look = () => document.querySelectorAll(selector).length < count
    ? requestAnimationFrame(look) : requestAnimationFrame(() => done(performance.now() / 1000));
  look();
})"""


def store_steps(plane: ControlPlane, run: str, steps: int) -> None:
    """Each with its event and its line of the log, as a worker's report stores them."""
    draw = random.Random(0)
    with plane.engine.begin() as connection:
        connection.execute(delete(StepRow).where(StepRow.run_id == run))
        connection.execute(update(RunRow).where(RunRow.id == run).values(step=steps, steps=steps))
        for step in range(1, steps + 1):
            metrics = {name: draw.gauss(step / steps, 0.1) for name in _MEASURED}
            metrics |= {name: draw.randrange(64) for name in _COUNTED}
            metrics["grad_norm"] += 20 * (step == steps // 3)
            connection.execute(insert(StepRow), {"run_id": run, "step": step, "metrics": metrics})
            event = {"run_id": run, "kind": "step", "level": "", "text": "", "data": {"metrics": metrics}}
            line = {"run_id": run, "kind": "log", "level": "detail", "text": f"step {step}/{steps}", "data": None}
            connection.execute(insert(LogRow), [event, line])


def seconds_to_draw(browser: Browser, link: str, selector: str, count: int, click: str | None = None) -> float:
    """With an empty cache, or from a click on the page that `link` opens."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.goto(link, wait_until="commit")
        clicked = page.locator(click).evaluate("(link) => (link.click(), performance.now() / 1000)") if click else 0
        return page.evaluate(_DRAWN, [selector, count]) - clicked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=7)
    asked = parser.parse_args()
    with TemporaryDirectory() as scratch, sync_playwright() as playwright:
        plane = open_in(Path(scratch))
        key = fill(plane, ended=1, live=0)
        store_steps(plane, run_id(0), asked.steps)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        place = f"/runs/{run_id(0)}"
        curves = len(_MEASURED + _COUNTED)
        views = {
            "curves, by their link": (place, "polyline", curves, None),
            "curves, once every step is in them": (place, "[aria-busy=false] > .chart polyline", curves, None),
            "curves, from the list": ("/", "polyline", curves, "a.id"),
            "log, by its link": (f"{place}/log", ".log > div", 1, None),
        }
        with replica(Path(scratch)) as (port, _):
            for name, (start, selector, count, click) in views.items():
                link = f"http://127.0.0.1:{port}/dashboard/#key={key}&to={start}"
                times = [seconds_to_draw(browser, link, selector, count, click) for _ in range(asked.repeats)]
                spread = f"median {statistics.median(times):.2f} s, slowest {max(times):.2f} s"
                print(f"{asked.steps:,} steps, {name}: first {times[0]:.2f} s, {spread}")


if __name__ == "__main__":
    main()
