// Calls the plane's routes with the user's key.

import { key } from "./session.js";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status; // 0 where nothing answered.
  }

  get isPassing() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export async function request(path, { query = {}, body, method = body ? "POST" : "GET", signal } = {}) {
  const url = new URL(`../v1${path}`, import.meta.url);
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat()) if (value) url.searchParams.append(name, value);
  }
  if (!/^[!-~]+$/.test(key() ?? "")) throw new ApiError(401, "that is not a key");
  const headers = { Authorization: `Bearer ${key()}`, ...(body && { "Content-Type": "application/json" }) };
  const options = { method, headers, body: body && JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(url, options).catch(lost);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new ApiError(response.status, refusal.detail ?? `the plane answered with status ${response.status}`);
}

export const call = async (path, options) => (await request(path, options)).json().catch(lost);

export const runPath = (id, part = "") => `/runs/${encodeURIComponent(id)}${part}`;

// The newest `most` of a list, and whether it goes on.
export async function list(path, most, { query, signal }) {
  const items = [];
  let cursor;
  do {
    const limit = Math.min(most - items.length, 1000);
    const response = await request(path, { query: { ...query, limit, cursor }, signal });
    items.push(...(await response.json().catch(lost)));
    cursor = response.headers.get("X-Next-Cursor");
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

function lost(error) {
  throw error.name === "AbortError" ? error : new ApiError(0, "the plane does not answer");
}
