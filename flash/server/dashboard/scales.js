// The arithmetic of a chart.

export const scale = ([from, to], [start, end]) => (value) => start + ((value - from) / (to - from)) * (end - start);

// About `wanted` round values from `low` to `high`. With `enclose`, they reach beyond both.
export function ticks(low, high, wanted, { enclose = false, least = 0 } = {}) {
  if (high - low <= 1e-9 * Math.abs(high)) {
    const room = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - room, high + room];
  }
  const rough = Math.max((high - low) / wanted, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = (enclose ? Math.floor : Math.ceil)(low / step);
  const last = (enclose ? Math.ceil : Math.floor)(high / step);
  return Array.from({ length: last - first + 1 }, (_, at) => Number(((first + at) * step).toPrecision(12)));
}

// The levels of a value axis, and its ends. It ends at a level, unless that would leave most of a band empty.
export function axis(low, high, wanted) {
  const levels = ticks(low, high, wanted, { enclose: true });
  const slack = 0.6 * (levels[1] - levels[0]);
  if (levels.length > 3 && low - levels[0] > slack) levels.shift();
  if (levels.length > 3 && levels.at(-1) - high > slack) levels.pop();
  return { levels, ends: [Math.min(low, levels[0]), Math.max(high, levels.at(-1))] };
}

const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });

export function tickLabel(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return value.toExponential();
  return size >= 1000 ? COMPACT.format(value) : String(value);
}

// A running mean that leans on the recent values, corrected so that it starts at the first.
export function smoothed(values) {
  const keep = 1 - 1 / Math.min(Math.max(values.length / 8, 2), 20);
  let [sum, weight] = [0, 0];
  return values.map((value) => (sum = sum * keep + value) / (weight = weight * keep + 1));
}

export function nearest(steps, step) {
  return steps.reduce((best, one, at) => (Math.abs(one - step) < Math.abs(steps[best] - step) ? at : best), 0);
}
