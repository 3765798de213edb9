// Calls the server's routes with the user's key.

import { awaited } from "./outage.js";
import { key as ownKey } from "./session.js";

const PATIENCE_MS = 15_000;
const FROM_A_PROXY = [502, 503, 504];
// By path, for those that have run out of time. It doubles, so that an answer which is only slow still comes.
const longerPatience = new Map();

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status; // 0 where nothing answered.
  }

  get isPassing() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export async function request(path, { query = {}, body, method = body ? "POST" : "GET", signal, key = ownKey() } = {}) {
  const url = new URL(`../v1${path}`, import.meta.url);
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat()) if (value) url.searchParams.append(name, value);
  }
  if (!/^[!-~]+$/.test(key ?? "")) throw new ApiError(401, "that is not a key");
  const headers = { Authorization: `Bearer ${key}`, ...(body && { "Content-Type": "application/json" }) };
  const options = { method, headers, body: body && JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(url, options).catch(lost);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  const who = FROM_A_PROXY.includes(response.status) ? "the server is away: its proxy" : "the server";
  throw new ApiError(response.status, refusal.detail ?? `${who} answered with status ${response.status}`);
}

// A whole answer, in a limited time: a connection to a server that hangs may never close.
async function fetchJson(path, options = {}) {
  const patience = longerPatience.get(path) ?? PATIENCE_MS;
  const deadline = AbortSignal.timeout(patience);
  const signal = AbortSignal.any([deadline, options.signal].filter(Boolean));
  const read = async (response) => ({ value: await response.json().catch(lost), headers: response.headers });
  try {
    const answer = await awaited(request(path, { ...options, signal }).then(read));
    longerPatience.delete(path);
    return answer;
  } catch (error) {
    if (!deadline.aborted) throw error;
    longerPatience.set(path, 2 * patience);
    throw unanswered();
  }
}

export const call = async (path, options) => (await fetchJson(path, options)).value;

export const runPath = (id, part = "") => `/runs/${encodeURIComponent(id)}${part}`;

// The newest `most` of a list, and whether it goes on.
export async function list(path, most, { query, signal }) {
  const items = [];
  let cursor;
  do {
    const limit = Math.min(most - items.length, 1000);
    const { value, headers } = await fetchJson(path, { query: { ...query, limit, cursor }, signal });
    items.push(...value);
    cursor = headers.get("X-Next-Cursor");
  } while (cursor && items.length < most);
  return { items, hasMore: Boolean(cursor) };
}

export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(lost)).done; ) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    yield* whole.filter(Boolean);
  }
  if (rest) yield rest;
}

const unanswered = () => new ApiError(0, "the server does not answer");

function lost(error) {
  throw error.name === "AbortError" ? error : unanswered();
}
