// A run's curves. After the first time, it fetches only the steps that are new.

import { call, runPath } from "./api.js";

const LISTS = ["steps", "mean", "low", "high"];
// To read every step of a longer run takes the server a moment, so a sketch of it is shown meanwhile.
const SKETCHED_ABOVE = 10_000;

export class Curves {
  lines = new Map();
  stride = 1;
  isSketch = false;
  #attempt = null;
  #step = 0;
  #hasStart = false;

  async refresh(run, signal) {
    // The held-out curve's start comes with the first best checkpoint, which may be later than its step.
    const isStartNew = Boolean(run.best) !== this.#hasStart;
    if (run.step === this.#step && run.attempts.length === this.#attempt && !isStartNew) return false;
    const sketch = this.#attempt === null && run.step > SKETCHED_ABOVE;
    const fetchAfter = (after) => call(runPath(run.id, "/curves"), { query: { after, sketch }, signal });
    let answer = await fetchAfter(isStartNew ? 0 : this.#step);
    if (answer.after && (answer.stride !== this.stride || answer.attempt !== this.#attempt)) answer = await fetchAfter(0);
    const lines = new Map();
    for (const name of new Set([...this.lines.keys(), ...Object.keys(answer.curves)])) {
      const [old, added] = [this.lines.get(name), answer.curves[name]];
      const kept = answer.after && old?.steps.filter((step) => step <= answer.after).length;
      const joined = LISTS.map((list) => [list, [...(old?.[list].slice(0, kept) ?? []), ...(added?.[list] ?? [])]]);
      const line = { ...Object.fromEntries(joined), stride: answer.stride };
      if (line.steps.length) lines.set(name, line);
    }
    [this.lines, this.stride, this.isSketch] = [lines, answer.stride, sketch];
    [this.#attempt, this.#step] = [answer.attempt, sketch ? 0 : run.step];
    this.#hasStart = Boolean(run.best);
    return true;
  }
}
