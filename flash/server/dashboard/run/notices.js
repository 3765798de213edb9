// What a user must know about a run: why it waits or failed, and what is going wrong.

import { h } from "../dom.js";
import { capital, count, words } from "../format.js";
import { command, notice, prose, runAddress } from "../parts.js";
import { caveatList } from "../verdicts.js";

const CAPS = { cost_cap: " --max-cost-usd X", time_cap: " --max-wall-seconds N" };
const WARNINGS = new Map([
  ["no_signal", "Most groups have no signal"],
  ["cut_off", "Completions are cut off"],
  ["entropy_collapse", "Entropy is collapsing"],
  ["sampler_drift", "Sampler and trainer are drifting apart"],
  ["held_out_falling", "The held-out score is getting worse"],
  ["not_finite", "A step was not finite"],
  ["no_verdict", "The run ended without a verdict"],
]);

export function notices(run, tab) {
  return [
    run.waiting && notice("warn", "Waiting for a machine", h("p", prose(run.waiting))),
    run.state === "failed" && failed(run, tab),
    run.state === "cancelled" && !tab && notice("", "Cancelled", h("p", "It can go on from its latest checkpoint."), resume(run)),
    !tab && run.verdict && caveats(run.verdict),
    !tab && run.warnings.map(warning),
  ];
}

function caveats(verdict) {
  const list = caveatList(verdict, verdict.suites);
  return list && notice(verdict.regressions.length ? "bad" : "warn", "The verdict has caveats", list);
}

function warning({ code, step, text, keys }) {
  const title = [WARNINGS.get(code) ?? capital(words(code)), h("small", ` at step ${count(step)}`)];
  const advice = keys.length > 0 && h("div.row.wraps", h("small", "To change:"), keys.map((key) => h("code.key", key)));
  return notice("warn", title, h("p", prose(text)), advice);
}

function failed(run, tab) {
  const log = tab !== "log" && h("a", { href: runAddress(run.id, "log") }, "Read the log");
  return notice("bad", capital(words(run.reason ?? "failed")), h("p.text", run.message && prose(run.message), " ", log), resume(run));
}

// A run keeps its own copy of the spec and the environment, so a fault in those takes a new run.
function resume(run) {
  return run.reason !== "bad_input" && run.algorithm !== "serve" && command(`flash runs resume ${run.id}${CAPS[run.reason] ?? ""}`);
}
