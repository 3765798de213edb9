// Several runs on one chart, with their results and what sets their specs apart.

import { remember, setTitle } from "../address.js";
import { call, list, runPath } from "../api.js";
import { Chart, swatch } from "../chart.js";
import { Curves } from "../curves.js";
import { fill, h, patch } from "../dom.js";
import { count, dollars, NONE, number, runTime, shortModel, signed } from "../format.js";
import { describeCurve } from "../held-out.js";
import { live } from "../live.js";
import { headline, inOrder } from "../metrics.js";
import { badge, button, card, checkbox, empty, isLive, notice, prose, runLink, table } from "../parts.js";
import { caveatList, verdictTone } from "../verdicts.js";

export const MOST_COMPARED = 8;
const GAIN = "Gain, with its 95% interval";

export async function comparePage(root, context) {
  setTitle("Compare");
  const { query, signal } = context;
  const named = (query.get("runs") ?? "").split(",").filter(Boolean).slice(0, MOST_COMPARED);
  const curves = new Map(named.map((id) => [id, new Curves()]));
  let [metric, smooth, runs] = [query.get("metric"), false, []];
  let comparison = null;
  let comparedFor = "";
  const [tools, chart, body] = [h("div.row.wraps"), new Chart(), h("div.stack")];
  chart.element.classList.add("large");
  // By id, why the server has no such run.
  const missing = new Map();
  const absence = h("div", { role: "status" });
  fill(root, h("h1", "Compare runs"), absence, tools, chart.element, body);

  function change(action) {
    action();
    remember({ runs: [...curves.keys()].join(), metric });
    refresh();
  }

  function draw() {
    const names = inOrder(new Set(runs.flatMap((run) => [...(curves.get(run.id)?.lines.keys() ?? [])])), runs[0] && headline(runs[0]));
    const shown = names.includes(metric) ? metric : names[0];
    const others = recent.filter((run) => !curves.has(run.id) && !missing.has(run.id));
    patch(absence, missing.size > 0 && notice("warn", "Left out of the comparison", [...missing.values()].map((why) => h("p", prose(why)))));
    const add = ({ target }) => change(() => curves.set(target.value, new Curves(), (target.value = "")));
    const pick = ({ target }) => change(() => (metric = target.value));
    patch(
      tools,
      h("select", { "aria-label": "Metric", hidden: !shown, onchange: pick },
        names.map((name) => h("option", { value: name, selected: name === shown }, describeCurve(name, runs).title))),
      h("select", { "aria-label": "Add a run", disabled: !others.length || curves.size >= MOST_COMPARED, onchange: add },
        h("option", { value: "" }, "Add a run…"),
        others.map((run) => h("option", { value: run.id }, `${run.id} · ${run.algorithm.toUpperCase()} · ${shortModel(run.model)}`))),
      h("span.grows"),
      shown && checkbox("Smooth", smooth, (checked) => draw((smooth = checked))),
    );
    const lines = runs.map((run, colour) => ({ name: run.id, colour, ...curves.get(run.id)?.lines.get(shown) }));
    chart.element.hidden = !shown;
    if (shown) chart.show(describeCurve(shown, runs), lines.filter((line) => line.steps), smooth);
    if (!runs.length) return patch(body, empty("Nothing to compare", "Add runs above, or tick them in the list of runs."));
    const remove = (id) => change(() => curves.delete(id));
    const own = card("Results", results(runs, remove));
    if (runs.length < 2) return patch(body, own);
    const { cautions, pairs, differences } = comparison;
    patch(
      body,
      cautions.length > 0 && notice("warn", "Compare with caution", h("ul.caveats", cautions.map((text) => h("li", prose(text))))),
      own,
      pairs.length > 0 && card("Their trained models, on the same cases", paired(runs, pairs)),
      card("Where they differ", differing(runs, differences)),
    );
  }

  // The server reads every case for this, so it is asked again only when a run or a verdict has changed.
  async function compare(loaded) {
    const state = JSON.stringify(loaded.map((run) => [run.id, run.verdict_files]));
    if (loaded.length < 2 || state === comparedFor) return;
    const [first, ...others] = loaded.map((run) => run.id);
    comparison = await call(runPath(first, "/comparison"), { query: { with: others }, signal });
    comparedFor = state;
  }

  async function load([id, own]) {
    try {
      const run = await call(runPath(id), { signal });
      await own.refresh(run, signal);
      return run;
    } catch (error) {
      if (error.status !== 404) throw error;
      missing.set(id, error.message);
      curves.delete(id);
      return null;
    }
  }

  async function loadAll() {
    const loaded = (await Promise.all([...curves].map(load))).filter(Boolean);
    try {
      await compare(loaded);
      return loaded;
    } catch (error) {
      // One may have been deleted since it was loaded.
      if (error.status !== 404 || (await Promise.all([...curves].map(load))).every(Boolean)) throw error;
      return loadAll();
    }
  }

  const { items: recent } = await list("/runs", 50, { signal });
  const refresh = await live(context, async () => {
    runs = await loadAll();
    draw();
    if ([...curves.values()].some((one) => one.isSketch)) return 0;
    return runs.some(isLive) ? 2 : 10;
  });
}

function results(runs, remove) {
  const columns = ["Run", "State", ["Steps", "figure"], "Held-out", [GAIN, "wraps-text"], ["Time", "figure"], ["Cost", "figure"], ["", "figure"]];
  const cells = ({ id, state, step, verdict, attempts, cost_usd: cost }, colour) => [
    [swatch(colour), runLink(id)],
    badge(state),
    count(step),
    verdict ? [`${number(verdict.before, 3)} → ${number(verdict.after, 3)}`, h("small", `${verdict.metric}, ${count(verdict.cases)} cases`)] : NONE,
    verdict ? [gain(verdict, badge(verdict.label, verdictTone(verdict))), caveatList(verdict, verdict.suites)] : NONE,
    runTime({ attempts }),
    dollars(cost),
    button("Remove", () => remove(id), { class: "quiet", "aria-label": `Remove ${id}` }),
  ];
  return table("Results", columns, runs.map(cells));
}

const gain = ({ gain, low, high }, result) => [`${signed(gain, 3)} `, result, h("small", `${signed(low, 3)} to ${signed(high, 3)}`)];

function paired(runs, pairs) {
  const named = (id) => [swatch(runs.findIndex((run) => run.id === id)), runLink(id)];
  const cells = (pair) => [
    named(pair.b),
    named(pair.a),
    [`${pair.metric}, ${count(pair.cases)} cases`, pair.open_cases > 0 && h("small", `${count(pair.open_cases)} unscored or unfinished`)],
    gain(pair, badge(pair.result)),
  ];
  return table("Pairs", ["Run", "Against", "Held-out", GAIN], pairs.map(cells));
}

function differing(runs, differences) {
  function row([key, values]) {
    if (key === "package") return [[key, h("small", "data and code")], ...values.map((digest) => digest?.slice(0, 12) ?? NONE)];
    return [key, ...values.map((value) => (value === null ? NONE : JSON.stringify(value)))];
  }
  const rows = Object.entries(differences).map(row);
  const columns = [["Key", "id"], ...runs.map((run, colour) => [[swatch(colour), run.id], "id breaks"])];
  return rows.length ? table("Differences", columns, rows) : h("p.muted", "Nowhere: they have the same spec, data and code.");
}
