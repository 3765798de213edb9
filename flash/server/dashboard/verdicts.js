// A verdict's result, never without what weakens it.

import { h } from "./dom.js";
import { capital, sentence } from "./format.js";
import { toneOf } from "./parts.js";

export const LOWER_IS_BETTER = ["loss", "kl"];

export const verdictTone = ({ result, regressions }) => (result === "better" && regressions.length ? "warn" : toneOf(result));

// Its own caveats, and then those of `suites`, each under its name.
export function caveatList({ caveats, regressions }, suites = []) {
  const own = caveats.map((text) => h("li.toned", { class: regressions.includes(text) && "bad" }, sentence(text)));
  const theirs = suites.flatMap((suite) => suite.caveats.map((text) => h("li", `${capital(suite.metric)}: ${text}.`)));
  return own.length + theirs.length > 0 && h("ul.caveats", own, theirs);
}
