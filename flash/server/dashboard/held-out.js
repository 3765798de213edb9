// Names the curve `held_out`, which is whichever metric a run is judged by.

import { capital } from "./format.js";
import { describe } from "./metrics.js";
import { LOWER_IS_BETTER } from "./verdicts.js";

export const direction = (metric) => (LOWER_IS_BETTER.includes(metric) ? "lower is better" : "higher is better");

// As `describe`, for a curve of these runs.
export function describeCurve(name, runs) {
  const metrics = [...new Set(runs.map((run) => run.best?.metric).filter(Boolean))];
  if (name !== "held_out" || !metrics.length) return describe(name, runs[0].objective);
  if (metrics.length > 1) return { title: "Held-out score", hint: `Not alike: ${metrics.map((one) => `${one} (${direction(one)})`).join(", ")}` };
  return { title: `Held-out ${metrics[0]}`, hint: `${capital(direction(metrics[0]))}; not the verdict's cases` };
}
