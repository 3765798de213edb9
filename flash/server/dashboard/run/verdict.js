// Did it help? The gain with its interval, and the held-out cases that got better and worse.

import { remember } from "../address.js";
import { lines, request } from "../api.js";
import { h, patch, svg } from "../dom.js";
import { capital, count, counted, number, signed } from "../format.js";
import { message, text } from "../messages.js";
import { badge, button, choices, empty, prose } from "../parts.js";
import { scale } from "../scales.js";
import { caveatList, LOWER_IS_BETTER, verdictTone } from "../verdicts.js";
import { foldedPrompt, rewardDetails } from "./reward.js";

const PAGE = 20;
const CHANGES = ["better", "worse", "same"];
const KINDS = [...CHANGES, "unscored", "unfinished", "crashed"];

export function verdictTab(root, { query, signal }) {
  let [digest, cases, metric, kind, most] = [null, [], query.get("metric"), query.get("cases"), PAGE];
  let checkpoint = query.get("checkpoint");

  function draw(run) {
    const { best } = run.verdict;
    const isBest = Boolean(best) && checkpoint === "best";
    const main = isBest ? best : run.verdict;
    const verdicts = [main, ...main.suites];
    const verdict = verdicts.find((one) => one.metric === metric) ?? main;
    const kinds = sorted(isBest ? atBest(cases) : cases, verdict);
    const offered = KINDS.filter((one) => CHANGES.includes(one) || kinds.get(one).length);
    const shown = offered.includes(kind) ? kind : KINDS.find((one) => kinds.get(one).length) ?? "better";
    function choose(change) {
      ({ metric, kind, checkpoint } = { metric, kind, checkpoint, ...change });
      remember({ metric, cases: kind, checkpoint });
      draw(run, (most = PAGE));
    }
    const labels = offered.map((one) => [one, `${capital(one)} ${count(kinds.get(one).length)}`]);
    const suites = verdicts.map((one) => [one.metric, `${capital(one.metric)}: ${one.label}`]);
    const checkpoints = best && [["", `Last step, ${count(run.step)}`], ["best", `Best step, ${count(best.step)}`]];
    const [listed, showMore] = [kinds.get(shown), () => draw(run, (most += PAGE))];
    patch(
      root,
      best && choices("Checkpoint", checkpoints, isBest ? "best" : "", (checkpoint) => choose({ checkpoint })),
      suites.length > 1 && choices("Suite", suites, verdict.metric, (metric) => choose({ metric })),
      summary(verdict),
      h("div.row.wraps", h("h2.grows", "Held-out cases"), choices("Cases", labels, shown, (kind) => choose({ kind }))),
      listed.length ? listed.slice(0, most).map(caseCard) : empty("None", `No case ${shown === "same" ? "stayed the same" : `got ${shown}`}.`),
      listed.length > most && button(`Show more (${count(listed.length - most)} left)`, showMore),
    );
  }

  return async (run) => {
    if (!run.verdict) return patch(root, absent(run));
    const file = run.verdict_files["cases.jsonl"];
    if (file === digest) return;
    cases = file ? [] : run.verdict.examples;
    if (file) for await (const line of lines(await request(`/artifacts/${file}`, { signal }))) cases.push(JSON.parse(line));
    digest = file;
    draw(run);
  };
}

const atBest = (cases) => cases.filter((one) => one.best).map((one) => ({ ...one, after: one.best }));

// By kind, with the largest change first.
function sorted(cases, { metric }) {
  const [suite, sign] = [metric.match(/^suite (.*)/s)?.[1] ?? null, LOWER_IS_BETTER.includes(metric) ? -1 : 1];
  const own = cases.filter((one) => one.suite === suite).map((one) => ({ ...one, ...changeOf(one, sign) }));
  own.sort((a, b) => Math.abs(b.gain) - Math.abs(a.gain));
  // An answer that crashed the scorer has a score, so its case is listed twice.
  const isOf = (kind, { change, before, after }) => (kind === "crashed" ? before.crashed || after.crashed : change === kind);
  return new Map(KINDS.map((kind) => [kind, own.filter((one) => isOf(kind, one))]));
}

function changeOf({ before, after }, sign) {
  if (before.limit === "flash" || after.limit === "flash") return { gain: null, change: "unfinished" };
  if (before.score === null || after.score === null) return { gain: null, change: "unscored" };
  const gain = sign * (after.score - before.score);
  return { gain, change: gain > 0 ? "better" : gain < 0 ? "worse" : "same" };
}

function summary(verdict) {
  const { metric, before, after, gain, low, high, cases, result } = verdict;
  const meaning = result === "no clear change" ? "includes zero, so the change may be luck" : `lies wholly ${low > 0 ? "above" : "below"} zero`;
  return h(
    "section.card.verdict",
    h(
      "div",
      h("h2.toned", { class: verdictTone(verdict) }, capital(verdict.label)),
      h("p", `Held-out ${metric} went from `, h("b", number(before)), " to ", h("b", number(after)), ` on ${counted(cases, "case")}.`),
      h("p.muted", `The gain is ${signed(gain)}. Its 95% interval ${meaning}.`, LOWER_IS_BETTER.includes(metric) && " A fall counts as a gain."),
    ),
    interval(verdict),
    caveatList(verdict),
  );
}

function interval(verdict) {
  const { gain, low, high } = verdict;
  const x = scale([Math.min(low, 0), Math.max(high, 0) || (low ? 0 : 1)], [70, 290]);
  return svg(
    "svg.interval.toned",
    { viewBox: "0 0 360 76", role: "img", "aria-label": `95% interval: ${signed(low)} to ${signed(high)}`, class: verdictTone(verdict) },
    svg("line.grid", { x1: 10, x2: 350, y1: 36, y2: 36 }),
    svg("line.cursor", { x1: x(0), x2: x(0), y1: 22, y2: 58 }),
    svg("text", { x: x(0), y: 72 }, "no change"),
    svg("line.span", { x1: x(low), x2: x(high), y1: 36, y2: 36 }),
    svg("circle", { cx: x(gain), cy: 36, r: 6 }),
    svg("text.gain", { x: x((low + high) / 2), y: 16 }, `${signed(low, 3)} to ${signed(high, 3)}`),
  );
}

function caseCard({ input, prompt, expected, before, after, gain }) {
  const change = gain !== null && badge(signed(gain, 3), gain > 0 ? "good" : gain < 0 ? "bad" : "");
  return h(
    "article.card.flush.case",
    h("header", h("div.row.top", h("div.grows", text(input)), change), expected !== null && h("div.text.muted", "Expected: ", expected), foldedPrompt(prompt, input)),
    h("div.sides", outcome("Before", before), outcome("After", after)),
  );
}

function outcome(label, played) {
  const { score, answer, messages, error } = played;
  const mishap = mishapOf(played);
  const note = h("span", mishap && [h("b.toned.warn", mishap), " · "], "score ", h("b", number(score)));
  const said = messages ? messages.map((one) => message(one)) : answer !== null && text(answer);
  return h("div", h("div.speaker", h("span", label), note), foldedPrompt(played.prompt), said, rewardDetails(played), error && h("div.text.toned.bad.error", error));
}

function mishapOf({ score, crashed, limit, cut_off: isCutOff }) {
  if (crashed) return "crashed the scorer";
  if (score === null) return "unscored";
  if (limit === "flash") return "unfinished at Flash's limit";
  return isCutOff && "cut off";
}

function absent({ spec, state, warnings, ended_at: ended }) {
  const reason = warnings.find((warning) => warning.code === "no_verdict");
  if (reason && ended) return empty("No verdict", prose(reason.text));
  if (spec.train?.eval_examples === 0) return empty("No verdict", ["This run turned it off with ", h("code", "eval_examples = 0"), "."]);
  if (!ended) return empty("No verdict yet", "The held-out cases are scored again after the last step. The verdict then shows here.");
  return empty("No verdict", state === "done" ? "Fewer than two held-out cases could be scored both times." : "The run ended before its held-out cases were scored again.");
}
