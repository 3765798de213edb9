// The organisation's runs, with their state and spend.

import { remember, setTitle } from "../address.js";
import { call, list } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { ago, count, counted, dollars, moment, NONE, number, shortModel } from "../format.js";
import { live } from "../live.js";
import { badge, bar, button, choices, command, empty, isLive, runLink, table, toneOf } from "../parts.js";
import { fetchUsage, spendingTiles } from "../spending.js";
import { verdictTone } from "../verdicts.js";
import { MOST_COMPARED } from "./compare.js";

const PAGE = 50;
const STATES = [["", "All"], ["running", "Running"], ["queued", "Queued"], ["done", "Done"], ["failed", "Failed"], ["cancelled", "Cancelled"]];

export async function runsPage(root, context) {
  setTitle("Runs");
  const { signal } = context;
  const query = { state: context.query.get("state") ?? "", project: context.query.get("project") ?? "" };
  // The ticks, and how many runs are listed, outlast a visit to another page.
  const kept = (context.memory.runs ??= { chosen: new Set(), most: PAGE });
  const { chosen } = kept;
  const [tiles, tools, body] = [h("div.tiles"), h("div.row.wraps"), h("div.stack")];
  let runs = null;
  fill(root, h("h1", "Runs"), tiles, tools, body);

  function filter(change) {
    remember(Object.assign(query, change));
    kept.most = PAGE;
    refresh();
  }

  function tick(run) {
    const isFull = chosen.size >= MOST_COMPARED && !chosen.has(run.id);
    function onchange() {
      if (!chosen.delete(run.id)) chosen.add(run.id);
      draw();
    }
    return h("input", { type: "checkbox", "aria-label": `Compare ${run.id}`, checked: chosen.has(run.id), disabled: isFull || run.kind !== "training", onchange });
  }

  function draw() {
    const isFiltered = query.state || query.project;
    const pick = (project) => h("option", { value: project, selected: project === query.project }, project || "All projects");
    const onchange = (event) => filter({ project: event.target.value });
    const compare = () => (location.hash = `#/compare?runs=${[...chosen]}`);
    const showMore = () => refresh((kept.most += PAGE));
    tools.hidden = !isFiltered && !runs.items.length;
    patch(
      tools,
      choices("State", STATES, query.state, (state) => filter({ state })),
      h("select", { "aria-label": "Project", hidden: !projects.length, onchange }, ["", ...projects].map(pick)),
      h("span.grows"),
      button("Untick all", () => draw(chosen.clear()), { class: "quiet", hidden: !chosen.size }),
      button(chosen.size ? `Compare ${counted(chosen.size, "run")}` : "Tick runs to compare", compare, {
        class: chosen.size && "primary",
        disabled: !chosen.size,
      }),
    );
    if (!runs.items.length) return patch(body, isFiltered ? empty("No run matches", "Choose another state or project.") : firstRun());
    const rows = runs.items.map((run) => [tick(run), ...cells(run)]);
    patch(body, h("div.card.flush.runs", table("Runs", COLUMNS, rows)), runs.hasMore && button("Show older runs", showMore));
  }

  const projects = (await list("/projects", 1000, { signal })).items.map((project) => project.name);
  const refresh = await live(context, async () => {
    const [listed, me, usage] = await Promise.all([list("/runs", kept.most, { query, signal }), call("/me", { signal }), fetchUsage(signal)]);
    runs = listed;
    patch(tiles, spendingTiles(usage, me.org));
    draw();
    return runs.items.some(isLive) ? 2 : 5;
  });
}

const COLUMNS = [["", "tick"], "Run", "State", "Model", "Progress", "Verdict", ["Cost", "figure"], ["Submitted", "figure"]];

const result = (verdict) => h("span.toned.result", { class: verdictTone(verdict), title: verdict.caveats.join("\n") || null }, verdict.label);

const rowsDone = ({ state, prediction: { done, rows } }) => [bar(done, rows, "Rows", toneOf(state)), h("small", `${count(done)} of ${count(rows)} rows`)];
const scores = ({ metric, models }) => [counted(models.length, "model"), h("small", `${metric} ${models.map((one) => number(one.score, 3)).join(" · ")}`)];

function cells(run) {
  const { verdict } = run;
  const change = verdict && `${verdict.metric} ${number(verdict.before, 3)} → ${number(verdict.after, 3)}`;
  return [
    [runLink(run.id), run.project && h("small.clipped", run.project)],
    [badge(run.state), run.warnings.length > 0 && badge(counted(run.warnings.length, "warning"), "warn")],
    [h("span.clipped", { title: run.model }, shortModel(run.model)), h("small", run.algorithm.toUpperCase(), run.sweep && " sweep", run.trial_of && " trial")],
    run.steps ? [bar(run.step, run.steps, "Steps", toneOf(run.state)), h("small", `${count(run.step)} of ${count(run.steps)} steps`)] : run.prediction ? rowsDone(run) : NONE,
    verdict ? [result(verdict), h("small", change)] : run.evaluation ? scores(run.evaluation) : NONE,
    dollars(run.cost_usd),
    h("time.muted", { datetime: run.created_at, title: moment(run.created_at) }, ago(run.created_at)),
  ];
}

function firstRun() {
  const advice = "Write a small environment with its specs, and train on it. The run shows here as soon as it is submitted.";
  return empty("No runs yet", advice, command("flash env setup my-env"), command("flash train my-env/spec.toml"));
}
