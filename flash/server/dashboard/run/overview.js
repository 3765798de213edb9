// A run's figures and curves.

import { Chart } from "../chart.js";
import { Curves } from "../curves.js";
import { fill, h, patch } from "../dom.js";
import { count } from "../format.js";
import { describeCurve } from "../held-out.js";
import { headline, inOrder, isRewardPart } from "../metrics.js";
import { checkbox, empty } from "../parts.js";
import { bestCheckpoint, figures } from "./figures.js";
import { isJob, showJob } from "./job.js";
import { sweepOverview } from "./sweep.js";

export function overviewTab(root, { signal }) {
  const [curves, charts] = [new Curves(), new Map()];
  const [tiles, best, tools, grid, foot] = [h("div.tiles"), h("div.best"), h("div.row.wraps"), h("div.charts"), h("div")];
  let smooth = false;
  let showSweep = null;
  fill(root, tiles, best, tools, grid, foot);

  function draw(run) {
    const names = inOrder(curves.lines.keys(), headline(run));
    // A count of mishaps that stays at zero is good news, but no curve.
    const isFlat = (name) => name !== names[0] && !isRewardPart(name) && [...curves.lines.get(name).low, ...curves.lines.get(name).high].every((value) => !value);
    const shown = names.filter((name) => !isFlat(name));
    for (const name of shown) if (!charts.has(name)) charts.set(name, new Chart());
    const elements = shown.map((name) => charts.get(name).element);
    if (elements.length !== grid.children.length || elements.some((one, at) => one !== grid.children[at])) fill(grid, elements);
    for (const name of shown) charts.get(name).show(describeCurve(name, [run]), [curves.lines.get(name)], smooth);

    const thinned = curves.isSketch
      ? `This is one step in ${count(curves.stride)}. The others are being read…`
      : curves.stride > 1 && `Each point is the mean of ${count(curves.stride)} steps. The band spans their lowest and highest.`;
    const toggle = checkbox("Smooth", smooth, (checked) => draw(run, (smooth = checked)));
    grid.ariaBusy = String(curves.isSketch);
    patch(tools, shown.length > 0 && [h("h2", "Curves"), h("span.muted.grows", thinned), toggle]);
    const flat = names.filter(isFlat).map((name) => describeCurve(name, [run]).title.toLowerCase());
    patch(foot, flat.length > 0 && !curves.isSketch && h("p.muted", `Zero at every step: ${flat.join(", ")}.`));
  }

  return async (run) => {
    if (run.sweep) return (showSweep ??= sweepOverview(root, signal))(run);
    if (isJob(run)) return showJob(root, run);
    patch(tiles, figures(run));
    patch(best, run.best && bestCheckpoint(run));
    if (await curves.refresh(run, signal)) draw(run);
    if (curves.isSketch || curves.lines.size) return curves.isSketch;
    if (run.kind === "serving") patch(foot, h("p.muted", "This run is the machine of ", h("a", { href: "#/deployments" }, "deployments"), ", and trains nothing."));
    else if (run.ended_at) patch(foot, empty("No curves", "This run has taken no step."));
    else patch(foot, empty("No steps yet", "The curves begin once the model is loaded and the held-out cases are scored."));
  };
}
