// Did it help? The gain with its interval, and the held-out cases that got better and worse.

import { remember } from "../address.js";
import { lines, request } from "../api.js";
import { h, patch, svg } from "../dom.js";
import { capital, count, counted, number, signed } from "../format.js";
import { message, text } from "../messages.js";
import { badge, button, choices, empty, toneOf } from "../parts.js";
import { scale } from "../scales.js";

const PAGE = 20;
const LOWER_IS_BETTER = ["loss", "kl"];
const KINDS = ["better", "worse", "same", "unscored"];

export function verdictTab(root, { query, signal }) {
  let [digest, cases, metric, kind, most] = [null, [], query.get("metric"), query.get("cases"), PAGE];

  function draw(run) {
    const verdicts = [run.verdict, ...run.verdict.suites];
    const verdict = verdicts.find((one) => one.metric === metric) ?? run.verdict;
    const kinds = sorted(cases, verdict);
    const shown = kinds.has(kind) ? kind : KINDS.find((one) => kinds.get(one).length) ?? "better";
    function choose(change) {
      ({ metric, kind } = { metric, kind, ...change });
      remember({ metric, cases: kind });
      draw(run, (most = PAGE));
    }
    const offered = KINDS.filter((one) => one !== "unscored" || kinds.get(one).length);
    const labels = offered.map((one) => [one, `${capital(one)} ${count(kinds.get(one).length)}`]);
    const suites = verdicts.map((one) => [one.metric, capital(one.metric)]);
    const [listed, showMore] = [kinds.get(shown), () => draw(run, (most += PAGE))];
    patch(
      root,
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

// By kind, with the largest change first.
function sorted(cases, { metric }) {
  const [suite, sign] = [metric.match(/^suite (.*)/s)?.[1] ?? null, LOWER_IS_BETTER.includes(metric) ? -1 : 1];
  const gainOf = ({ before, after }) => (before.score === null || after.score === null ? null : sign * (after.score - before.score));
  const kindOf = (gain) => (gain === null ? "unscored" : gain > 0 ? "better" : gain < 0 ? "worse" : "same");
  const own = cases.filter((one) => one.suite === suite).map((one) => ({ ...one, gain: gainOf(one) }));
  own.sort((a, b) => Math.abs(b.gain) - Math.abs(a.gain));
  return new Map(KINDS.map((kind) => [kind, own.filter((one) => kindOf(one.gain) === kind)]));
}

function summary(verdict) {
  const { metric, before, after, gain, low, high, cases, result } = verdict;
  const meaning = result === "no clear change" ? "includes zero, so the change may be luck" : `lies wholly ${low > 0 ? "above" : "below"} zero`;
  return h(
    "section.card.verdict",
    h(
      "div",
      h("h2.toned", { class: toneOf(result) }, capital(result)),
      h("p", `Held-out ${metric} went from `, h("b", number(before)), " to ", h("b", number(after)), ` on ${counted(cases, "case")}.`),
      h("p.muted", `The gain is ${signed(gain)}. Its 95% interval ${meaning}.`, LOWER_IS_BETTER.includes(metric) && " A fall counts as a gain."),
    ),
    interval(verdict),
  );
}

function interval({ gain, low, high, result }) {
  const x = scale([Math.min(low, 0), Math.max(high, 0) || (low ? 0 : 1)], [70, 290]);
  return svg(
    "svg.interval.toned",
    { viewBox: "0 0 360 76", role: "img", "aria-label": `95% interval: ${signed(low)} to ${signed(high)}`, class: toneOf(result) },
    svg("line.grid", { x1: 10, x2: 350, y1: 36, y2: 36 }),
    svg("line.cursor", { x1: x(0), x2: x(0), y1: 22, y2: 58 }),
    svg("text", { x: x(0), y: 72 }, "no change"),
    svg("line.span", { x1: x(low), x2: x(high), y1: 36, y2: 36 }),
    svg("circle", { cx: x(gain), cy: 36, r: 6 }),
    svg("text.gain", { x: x((low + high) / 2), y: 16 }, `${signed(low, 3)} to ${signed(high, 3)}`),
  );
}

function caseCard({ input, expected, before, after, gain }) {
  const change = gain !== null && badge(signed(gain, 3), gain > 0 ? "good" : gain < 0 ? "bad" : "");
  return h(
    "article.card.flush.case",
    h("header", h("div.row.top", h("div.grows", text(input)), change), expected !== null && h("div.text.muted", "Expected: ", expected)),
    h("div.sides", outcome("Before", before), outcome("After", after)),
  );
}

function outcome(label, { score, answer, cut_off: isCutOff, messages }) {
  const note = h("span", isCutOff && [h("b.toned.warn", "cut off"), " · "], "score ", h("b", number(score)));
  const said = messages ? messages.map((one) => message(one)) : answer !== null && text(answer);
  return h("div", h("div.speaker", h("span", label), note), said);
}

function absent({ spec, state, ended_at: ended }) {
  if (spec.train?.eval_examples === 0) return empty("No verdict", ["This run turned it off with ", h("code", "eval_examples = 0"), "."]);
  if (!ended) return empty("No verdict yet", "The held-out cases are scored again after the last step. The verdict then shows here.");
  return empty("No verdict", state === "done" ? "Fewer than two held-out cases could be scored both times." : "The run ended before its held-out cases were scored again.");
}
