// A run's attempts, checkpoints and spec.

import { call, runPath } from "../api.js";
import { h, patch } from "../dom.js";
import { count, dollars, duration, machine, moment, NONE, specKeys } from "../format.js";
import { badge, card, command, table, toneOf } from "../parts.js";
import { trains } from "./figures.js";

const MOST_CHECKPOINTS = 20;
const figure = (heading) => [heading, "figure"];

export function detailsTab(root, { signal }) {
  let [saved, savedAt] = [[], null];
  return async (run) => {
    const now = `${run.step} ${run.state} ${run.progress?.phase}`;
    if (now !== savedAt) [saved, savedAt] = [await call(runPath(run.id, "/checkpoints"), { signal }), now];
    const keys = [...specKeys(run.spec)].filter(([, value]) => !["[]", "{}"].includes(value));
    const spec = table("Spec", [["Key", "id"], ["Value", "id breaks"]], keys);
    patch(root, card("Attempts", attempts(run)), h("div.halves", card("Checkpoints", checkpoints(saved)), card("Spec", h("div.spec", spec))));
  };
}

function attempts(run) {
  if (!run.attempts.length) return h("p.muted", "It has had no machine.");
  const columns = ["#", "Machine", ["Outcome", "breaks"], figure("From step"), figure("Started"), figure("Time"), figure("Cost"), figure("Quote")];
  const outcome = ({ reason, state }) => badge(reason ?? state, toneOf(reason ?? state) ?? (reason === "cancelled" ? "" : "bad"));
  const cells = (one) => [
    one.number,
    [machine(one), h("small", one.provider, one.hourly_usd > 0 && `, ${dollars(one.hourly_usd)} an hour`)],
    [outcome(one), one.message && h("small", one.message)],
    count(one.from_step),
    moment(one.started_at),
    duration(one.seconds),
    [dollars(one.cost_usd),
      one.teacher_usd > 0 && h("small", `and ${dollars(one.teacher_usd)} for ${trains(run) ? "the teacher" : "APIs"}`),
      one.judge_usd > 0 && h("small", `and ${dollars(one.judge_usd)} for the judge`)],
    one.quoted_seconds ? [dollars(one.quoted_usd ?? 0), h("small", duration(one.quoted_seconds))] : NONE,
  ];
  return table("Attempts", columns, run.attempts.map(cells));
}

function checkpoints(saved) {
  if (!saved.length) return h("p.muted", "None is saved.");
  const newest = saved.filter((one, at) => one.best || at >= saved.length - MOST_CHECKPOINTS).reverse();
  const rows = newest.map((one) => [[one.id, " ", one.final && badge("final", "good"), one.best && badge("best", "good")], moment(one.created_at)]);
  return h(
    "div.stack",
    table("Checkpoints", [["Checkpoint", "id"], figure("Saved")], rows),
    saved.length > newest.length && h("p.muted", `These are the newest of ${count(saved.length)}.`),
    command(`flash models export ${newest[0].id} --to adapter`),
    command(`flash models deploy ${newest[0].id}`),
  );
}
