// One run: what is always shown of it, and its tabs.

import { setTitle } from "../address.js";
import { call, runPath } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { ago, capital, moment } from "../format.js";
import { live } from "../live.js";
import { badge, isLive, runAddress } from "../parts.js";
import { runActions } from "../run/actions.js";
import { detailsTab } from "../run/details.js";
import { logTab } from "../run/log.js";
import { notices } from "../run/notices.js";
import { overviewTab } from "../run/overview.js";
import { rolloutsTab } from "../run/rollouts.js";
import { verdictTab } from "../run/verdict.js";
import { unknownPage } from "./failure.js";

// Each takes its element and the page's context, and returns what brings it up to date with a run.
// That gives true to be called again at once.
const TABS = new Map([
  ["", ["Overview", overviewTab]],
  ["rollouts", ["Rollouts", rolloutsTab]],
  ["verdict", ["Verdict", verdictTab]],
  ["log", ["Log", logTab]],
  ["details", ["Details", detailsTab]],
]);

export async function runPage(root, context) {
  const [id, tab = ""] = context.params;
  if (!TABS.has(tab)) return unknownPage(root);
  const head = h("div.stack");
  const body = h("div.stack");
  const own = { ...context, refresh: () => refresh() };
  const update = TABS.get(tab)[1](body, own);
  const actions = runActions(id, own);
  fill(root, actions.element, head, body);

  const refresh = await live(context, async () => {
    const run = await call(runPath(id), { signal: context.signal });
    setTitle(`${id} ${run.state}`);
    actions.see(run);
    patch(head, heading(run, actions.cancelButton(run)), tabs(run, tab), notices(run, tab, actions.resumeButton(run)));
    if (await update(run)) return 0;
    return isLive(run) ? 1 : 10;
  });
}

function heading(run, cancelButton) {
  const submitted = h("time", { title: moment(run.created_at) }, `submitted ${ago(run.created_at)}`);
  const facts = [subject(run), run.project && ` · ${run.project}`, " · ", submitted];
  const actions = [
    /^https?:\/\//.test(run.wandb_url) && h("a.button", { href: run.wandb_url, target: "_blank", rel: "noreferrer" }, "W&B"),
    run.kind === "training" && h("a.button", { href: `#/compare?runs=${run.id}` }, "Compare"),
    cancelButton,
  ];
  const title = h("div.row.grows", h("h1.id", run.id), badge(run.state));
  return h("div", h("div.row.wraps", title, h("div.row", actions)), h("p.muted.facts", facts));
}

function subject({ kind, algorithm, model, spec, sweep }) {
  if (sweep) return `A sweep of ${sweep.trials.length} trials of ${algorithm.toUpperCase()} on ${model}`;
  if (kind === "serving") return `Serves adapters of ${model}`;
  return kind === "training" ? `${algorithm.toUpperCase()} on ${model}` : `${capital(kind)} with ${spec.models.map((one) => one.label).join(", ")}`;
}

function tabs(run, shown) {
  const absent = run.kind !== "training" ? ["rollouts", "verdict"] : run.objective === "loss" ? ["rollouts"] : [];
  const warned = run.warnings.length > 0 && h("span.badge.warn", { title: "Warnings" }, run.warnings.length);
  const link = ([tab, [label]]) => h("a", { id: `tab-${tab}`, href: runAddress(run.id, tab), "aria-current": tab === shown && "page" }, label, !tab && warned);
  return h("nav.tabs", { "aria-label": "Views of this run" }, [...TABS].filter(([tab]) => !absent.includes(tab)).map(link));
}
