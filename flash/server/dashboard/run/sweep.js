// The overview of a sweep: its trials in one table, and their scores and curves on shared charts.

import { call, runPath } from "../api.js";
import { Chart, swatch } from "../chart.js";
import { Curves } from "../curves.js";
import { fill, h, patch } from "../dom.js";
import { capital, count, counted, NONE, number } from "../format.js";
import { direction } from "../held-out.js";
import { describe, headline } from "../metrics.js";
import { badge, card, runLink, table } from "../parts.js";
import { figures } from "./figures.js";

const COLOURS = 8;

const shortKey = (key) => key.replace(/^train\./, "");
const label = ({ values }) => Object.entries(values).map(([key, value]) => `${shortKey(key)}=${value}`).join(" ");

export function sweepOverview(root, signal) {
  const [tiles, trials, scores, training] = [h("div.tiles"), h("div"), new Chart(), new Chart()];
  // By a trial's id: its curves, and how it stood when they were read.
  const read = new Map();
  for (const chart of [scores, training]) chart.element.classList.add("large");
  fill(root, tiles, trials, scores.element, training.element);

  // Only a trial that is training has new steps, and a new attempt takes some steps again.
  async function curvesOf(trial, run) {
    const standing = JSON.stringify([trial.stopped_at ?? run.step, run.attempts.length]);
    const known = read.get(trial.run);
    if (known?.standing === standing) return known.curves;
    const curves = known?.attempts === run.attempts.length ? known.curves : new Curves();
    try {
      await curves.refresh(await call(runPath(trial.run), { signal }), signal);
    } catch (error) {
      if (error.status !== 404) throw error; // A deleted trial keeps its row and its scores.
    }
    read.set(trial.run, { curves, standing: !curves.isSketch && standing, attempts: run.attempts.length });
    return curves;
  }

  function draw(chart, caption, sweep, lines) {
    const named = lines.map((line, at) => ({ name: label(sweep.trials[at]), colour: at % COLOURS, ...line }));
    const shown = named.filter((line) => line.steps?.length);
    chart.element.hidden = !shown.length;
    if (shown.length) chart.show(caption, shown, false);
  }

  return async (run) => {
    const { sweep } = run;
    patch(tiles, figures(run));
    patch(trials, card("Trials", trialTable(sweep)));
    const hint = `${capital(direction(sweep.metric))}; on ${counted(sweep.cases, "case")} apart from the verdict's`;
    draw(scores, { title: `Validation ${sweep.metric}`, hint }, sweep, sweep.trials.map(scoreLine));
    const curves = await Promise.all(sweep.trials.map((trial) => curvesOf(trial, run)));
    draw(training, describe(headline(run), run.objective), sweep, curves.map((one) => one.lines.get(headline(run))));
    return curves.some((one) => one.isSketch);
  };
}

function scoreLine({ scores }) {
  const values = scores.map((one) => one.score);
  return { steps: scores.map((one) => one.step), mean: values, low: values, high: values, stride: 1 };
}

function trialTable({ trials, best }) {
  const keys = Object.keys(trials[0].values);
  const columns = ["Trial", ...keys.map((key) => [shortKey(key), "figure"]), ["Score", "figure"], ["At step", "figure"], "Outcome"];
  const cells = (trial, at) => [
    [swatch(at % COLOURS), runLink(trial.run)],
    ...keys.map((key) => String(trial.values[key])),
    number(trial.score),
    trial.diverged ? count(trial.stopped_at) : trial.scores.length ? count(trial.scores.at(-1).step) : NONE,
    outcome(trial, best),
  ];
  return table("Trials", columns, trials.map(cells));
}

function outcome({ run, diverged, stopped_at: stoppedAt }, best) {
  if (run === best) return badge("best", "good");
  if (diverged) return badge("diverged", "bad");
  return stoppedAt === null ? badge("in the running", "busy") : badge("stopped early");
}
