// What a user must know about a run: why it waits or failed, and what is going wrong.

import { h } from "../dom.js";
import { capital, count, words } from "../format.js";
import { command, notice, prose, runAddress } from "../parts.js";
import { caveatList } from "../verdicts.js";

const WARNINGS = new Map([
  ["no_signal", "Most groups have no signal"],
  ["cut_off", "Completions are cut off"],
  ["entropy_collapse", "Entropy is collapsing"],
  ["sampler_drift", "The sampler's log-probs differ from the trainer's"],
  ["held_out_falling", "The held-out score is getting worse"],
  ["not_finite", "A loss or a gradient was NaN or infinite"],
  ["masked_prompt", "A secret is masked in the prompt that ships"],
  ["no_verdict", "The run ended without a verdict"],
]);

export function notices(run, tab, resumeButton) {
  return [
    run.waiting && notice("warn", "Waiting for a machine", h("p", prose(run.waiting))),
    run.machine_problem && notice("warn", "The server cannot reach its machine", h("p", prose(run.machine_problem))),
    run.state === "failed" && failed(run, tab, resumeButton),
    run.state === "cancelled" && run.recovery && notice("", "Cancelled", nextStep(run, resumeButton)),
    run.reason === "stopped_early" && notice("", "Stopped early", h("p", prose(run.message))),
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

// The cause comes first, then what can be done, and last the traceback, which can be long.
function failed(run, tab, resumeButton) {
  const log = tab !== "log" && h("a", { href: runAddress(run.id, "log") }, "Read the log");
  const cause = run.recovery?.cause;
  const why = cause ? h("p.text", h("code", cause), " ", log) : h("p.text", run.message && prose(run.message), " ", log);
  const traceback = cause && h("details", h("summary", "The whole error"), h("div.text.traceback", run.message));
  return notice("bad", capital(words(run.reason ?? "failed")), why, nextStep(run, resumeButton), traceback);
}

function nextStep({ recovery }, resumeButton) {
  return recovery && [h("p", prose(recovery.advice)), recovery.resume && h("div.row.wraps.next-step", resumeButton, command(recovery.resume))];
}
