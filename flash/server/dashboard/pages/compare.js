// Several runs on one chart, with their results and what sets their specs apart.

import { remember, setTitle } from "../address.js";
import { call, list, runPath } from "../api.js";
import { Chart, swatch } from "../chart.js";
import { Curves } from "../curves.js";
import { fill, h, patch } from "../dom.js";
import { count, dollars, NONE, number, runTime, shortModel, signed, specKeys } from "../format.js";
import { live } from "../live.js";
import { describe, headline, inOrder } from "../metrics.js";
import { badge, button, card, checkbox, empty, isLive, runLink, table } from "../parts.js";

export const MOST_COMPARED = 8;

export async function comparePage(root, context) {
  setTitle("Compare");
  const { query, signal } = context;
  const named = (query.get("runs") ?? "").split(",").filter(Boolean).slice(0, MOST_COMPARED);
  const curves = new Map(named.map((id) => [id, new Curves()]));
  let [metric, smooth, runs] = [query.get("metric"), false, []];
  const [tools, chart, body] = [h("div.row.wraps"), new Chart(), h("div.stack")];
  chart.element.classList.add("large");
  fill(root, h("h1", "Compare runs"), tools, chart.element, body);

  function change(action) {
    action();
    remember({ runs: [...curves.keys()].join(), metric });
    refresh();
  }

  function draw() {
    const names = inOrder(new Set([...curves.values()].flatMap((one) => [...one.lines.keys()])), runs[0] && headline(runs[0]));
    const shown = names.includes(metric) ? metric : names[0];
    const others = recent.filter((run) => !curves.has(run.id));
    const add = ({ target }) => change(() => curves.set(target.value, new Curves(), (target.value = "")));
    const pick = ({ target }) => change(() => (metric = target.value));
    patch(
      tools,
      h("select", { "aria-label": "Metric", hidden: !shown, onchange: pick },
        names.map((name) => h("option", { value: name, selected: name === shown }, describe(name).title))),
      h("select", { "aria-label": "Add a run", disabled: !others.length || curves.size >= MOST_COMPARED, onchange: add },
        h("option", { value: "" }, "Add a run…"),
        others.map((run) => h("option", { value: run.id }, `${run.id} · ${run.algorithm.toUpperCase()} · ${shortModel(run.model)}`))),
      h("span.grows"),
      shown && checkbox("Smooth", smooth, (checked) => draw((smooth = checked))),
    );
    const lines = runs.map((run, colour) => ({ name: run.id, colour, ...curves.get(run.id)?.lines.get(shown) }));
    chart.element.hidden = !shown;
    if (shown) chart.show(describe(shown, runs[0].algorithm), lines.filter((line) => line.steps), smooth);
    if (!runs.length) return patch(body, empty("Nothing to compare", "Add runs above, or tick them in the list of runs."));
    const remove = (id) => change(() => curves.delete(id));
    patch(body, card("Results", results(runs, remove)), runs.length > 1 && card("Where their specs differ", differences(runs)));
  }

  const { items: recent } = await list("/runs", 50, { signal });
  const refresh = await live(context, async () => {
    async function load([id, own]) {
      const run = await call(runPath(id), { signal });
      await own.refresh(run, signal);
      return run;
    }
    runs = await Promise.all([...curves].map(load));
    draw();
    if ([...curves.values()].some((one) => one.isSketch)) return 0;
    return runs.some(isLive) ? 2 : 10;
  });
}

function results(runs, remove) {
  const columns = ["Run", "State", ["Steps", "figure"], "Held-out", "Gain, with its 95% interval", ["Time", "figure"], ["Cost", "figure"], ["", "figure"]];
  const cells = ({ id, state, step, verdict, attempts, cost_usd: cost }, colour) => [
    [swatch(colour), runLink(id)],
    badge(state),
    count(step),
    verdict ? [`${number(verdict.before, 3)} → ${number(verdict.after, 3)}`, h("small", `${verdict.metric}, ${count(verdict.cases)} cases`)] : NONE,
    verdict ? [`${signed(verdict.gain, 3)} `, badge(verdict.result), h("small", `${signed(verdict.low, 3)} to ${signed(verdict.high, 3)}`)] : NONE,
    runTime({ attempts }),
    dollars(cost),
    button("Remove", () => remove(id), { class: "quiet", "aria-label": `Remove ${id}` }),
  ];
  const tests = new Set(runs.filter((run) => run.verdict).map(({ verdict }) => `${verdict.metric} ${verdict.cases}`));
  const caution = tests.size > 1 && h("p.muted", "These verdicts differ in their metric or their cases, so they do not rank the runs.");
  return [table("Results", columns, runs.map(cells)), caution];
}

function differences(runs) {
  const specs = runs.map((run) => specKeys(run.spec));
  const keys = [...new Set(specs.flatMap((spec) => [...spec.keys()]))];
  const rows = keys.map((key) => [key, ...specs.map((spec) => spec.get(key) ?? NONE)]).filter(([, ...values]) => new Set(values).size > 1);
  const columns = [["Key", "id"], ...runs.map((run, colour) => [[swatch(colour), run.id], "id breaks"])];
  return rows.length ? table("Differences", columns, rows) : h("p.muted", "Nowhere.");
}
