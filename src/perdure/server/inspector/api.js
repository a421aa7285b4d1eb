// The server's routes. The token goes in a header and nowhere else, which is why events are read with fetch.

import { parseJson } from "./format.js";

const TOKEN = `perdure-token:${location.pathname}`;
const RECONNECT_MS = 1000;
const PATIENCE_MS = 15_000; // for an answer to a read
const SILENCE_MS = 45_000; // three missed heartbeats

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

export const sessionPath = (id, ...steps) => ["sessions", ...[id, ...steps].map(encodeURIComponent)].join("/");
export const newKey = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);

let [isReachable, reachedAt] = [true, Date.now()];
function setReachable(isNow) {
  if (isNow) reachedAt = Date.now();
  if (isNow !== isReachable) dispatchEvent(new CustomEvent(isNow ? "reachable" : "unreachable", { detail: reachedAt }));
  isReachable = isNow;
}

async function request(method, path, { body, query = {}, key, signal } = {}) {
  const headers = {};
  if (token.get()) headers.authorization = `Bearer ${token.get()}`;
  if (method === "POST") headers["content-type"] = "application/json";
  if (key) headers["idempotency-key"] = key;
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  const options = { method, headers, signal, body: JSON.stringify(body) };
  const response = await fetch(`v1/${path}?${search}`, options).catch((error) => {
    if (error.name !== "AbortError") setReachable(false);
    throw new Error("The server cannot be reached.");
  });
  setReachable(![502, 503, 504].includes(response.status)); // a proxy's word, or a server without its store
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const cause = (await response.json().catch(() => null))?.error?.message;
  throw Object.assign(new Error(cause ?? `The server answered ${response.status}.`), { status: response.status });
}

const json = async (response) => parseJson((await (await response).text()) || "null");

export const get = (path, query) => json(request("GET", path, { query, signal: AbortSignal.timeout(PATIENCE_MS) }));
export const post = (path, body, key) => json(request("POST", path, { body, key }));
export const remove = (path) => request("DELETE", path);

/** Up to `most` sessions or runs, and whether there are more. */
export async function list(path, query, most = Infinity) {
  const items = [];
  let after = null;
  do {
    const page = await get(path, { ...query, after, limit: Math.min(200, most - items.length) });
    items.push(...(page.sessions ?? page.runs));
    after = page.next;
  } while (after && items.length < most);
  return { items, hasMore: after !== null };
}

/** Gives `take` each batch of events until the stream ends, and an empty batch for a heartbeat. */
export async function readEvents(id, query, take, signal) {
  const response = await request("GET", sessionPath(id, "events"), { query, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = chunk.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => parseJson(line.slice(6)));
    take(data.filter((event) => event.event_type));
  }
}

/** Follow a session until `signal`, across restarts. A hidden tab lets go, since a browser has six connections. */
export async function follow(id, { after, take, onConnected, onLost }, signal) {
  while (!signal.aborted) {
    if (document.hidden) await new Promise((go) => addEventListener("visibilitychange", go, { once: true }));
    const attempt = new AbortController();
    const leave = () => attempt.abort();
    addEventListener("visibilitychange", leave, { signal: attempt.signal });
    let silence = null;
    const heard = (events) => {
      if (silence === null) onConnected();
      clearTimeout(silence);
      silence = setTimeout(leave, SILENCE_MS);
      take(events);
    };
    const failure = await readEvents(id, { after: after() }, heard, AbortSignal.any([signal, attempt.signal])).catch(
      (error) => error,
    );
    clearTimeout(silence);
    leave();
    if (signal.aborted || document.hidden) continue;
    onLost(failure);
    await new Promise((go) => setTimeout(go, RECONNECT_MS));
  }
}
