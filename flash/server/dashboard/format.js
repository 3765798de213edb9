// Numbers, money and times, as the terminal writes them.

export const NONE = "–";

export const count = (value) => value.toLocaleString("en-US");
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function number(value, digits = 4) {
  if (value === null || value === undefined) return NONE;
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-3)) return Number(value.toPrecision(Math.min(digits, 3))).toExponential();
  return size >= 1000 ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

export const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);

// Half a cent goes up, however the sum was formed.
export function dollars(usd) {
  const nudged = usd + 1e-9;
  const digits = usd === 0 || nudged >= 0.01 ? 2 : 4;
  return `$${nudged.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.round(Math.max(seconds, 0))} s`;
  return seconds < 7200 ? `${number(seconds / 60, seconds < 600 ? 2 : 3)} min` : `${number(seconds / 3600, seconds < 36_000 ? 2 : 3)} h`;
}

// Without its wait for a machine, as a quote counts it.
export const runTime = ({ attempts }) => duration(attempts.reduce((sum, one) => sum + one.seconds, 0));

const MOMENT = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
export const moment = (time) => MOMENT.format(new Date(time));
export const clock = (time) => CLOCK.format(new Date(time));

export function ago(time) {
  const minutes = Math.floor((new Date() - new Date(time)) / 60_000);
  if (minutes < 60) return minutes < 1 ? "just now" : `${minutes} min ago`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago` : moment(time);
}

export const words = (name) => name.replaceAll("_", " ");
export const capital = (text) => text.replace(/^[a-z](?![\w-]*[.\d-]\w)/, (first) => first.toUpperCase());
export const sentence = (text) => capital(text) + (/[.!?]$/.test(text) ? "" : ".");
export const shortModel = (model) => model.split("/").findLast(Boolean) ?? model;
export const machine = ({ gpu, count }) => (gpu === "cpu" ? "CPU" : gpu ? `${count} × ${gpu}` : NONE);

// A spec's keys as `--set` names them.
export function specKeys(spec) {
  const isTable = (value) => value?.constructor === Object;
  const inner = (table, keys) => Object.entries(keys).map(([key, value]) => [`${table}.${key}`, value]);
  const pairs = Object.entries(spec).flatMap(([key, value]) => (isTable(value) ? inner(key, value) : [[key, value]]));
  return new Map(pairs.map(([key, value]) => [key, JSON.stringify(value)]));
}
