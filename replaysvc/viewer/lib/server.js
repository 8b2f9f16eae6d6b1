// Requests to the server that sent this page.

import { queryOf } from "./address.js";
import { readFrame } from "./tensors.js";
import { token } from "./token.js";

export const BASE = new URL(".", document.baseURI);
// A browser opens six connections to a server, and one must stay free for its status. Other
// requests take fewer still, so that the first of them is done sooner.
const [URGENT_AT_ONCE, AT_ONCE] = [5, 3];
const waiting = [];
let running = 0;
let heard = Date.now();

/** When any byte last came, as `Date.now()`. */
export const lastHeard = () => heard;

export class ServerError extends Error {
  /** `status` is 0 if no reply came. */
  constructor(status, details) {
    super(details.message);
    Object.assign(this, { status, details, silent: [0, 502, 503, 504].includes(status) });
  }
}

export const datasetPath = (name) => `v1/datasets/${encodeURIComponent(name)}`;
export const episodePath = (name, id) => `${datasetPath(name)}/episodes/${encodeURIComponent(id)}`;
export const viewerPath = (name, ...parts) =>
  `viewer/api/datasets/${[name, ...parts].map(encodeURIComponent).join("/")}`;

function startNext() {
  while (waiting.length && running < (waiting[0].urgent ? URGENT_AT_ONCE : AT_ONCE)) {
    running++;
    waiting.shift().start();
  }
}

async function inTurn(urgent, task) {
  await new Promise((start) => {
    waiting[urgent ? "unshift" : "push"]({ urgent, start });
    startNext();
  });
  try {
    return await task();
  } finally {
    running--;
    startNext();
  }
}

async function readBody(reply, onProgress) {
  const [reader, parts] = [reply.body.getReader(), []];
  const total = Number(reply.headers.get("Replaysvc-Size") ?? reply.headers.get("Content-Length"));
  for (let done = 0, part; !(part = await reader.read()).done;) {
    heard = Date.now();
    parts.push(part.value);
    onProgress?.((done += part.value.length), total);
  }
  return parts;
}

function joined(parts) {
  const whole = new Uint8Array(parts.reduce((sum, part) => sum + part.length, 0));
  parts.reduce((at, part) => (whole.set(part, at), at + part.length), 0);
  return whole;
}

export class Server {
  /**
   * Requests end when `signal` does. With an `identity`, no later dataset of the same name answers
   * them. `urgent` ones go first, and `onProgress` gets the bytes that have come and will.
   */
  constructor(settings) {
    this.settings = settings;
  }

  /** The same with other settings. A `signal` is added to the one that it has. */
  with({ signal, ...changes }) {
    const signals = [signal, this.settings.signal].filter(Boolean);
    return new Server({ ...this.settings, ...changes, signal: AbortSignal.any(signals) });
  }

  async json(path, options) {
    return JSON.parse(new TextDecoder().decode(joined(await this.#request(path, options))));
  }

  async blob(path, options) {
    return new Blob(await this.#request(path, options));
  }

  async frame(path, query) {
    return readFrame(joined(await this.#request(path, { query })).buffer);
  }

  #request(path, options = {}) {
    const send = () => this.#send(path, options);
    return this.settings.unqueued ? send() : inTurn(this.settings.urgent, send);
  }

  async #send(path, { method = "GET", query = {}, body }) {
    const { signal, identity, onProgress } = this.settings;
    const url = Object.assign(new URL(path, BASE), { search: queryOf(query) });
    const headers = {};
    if (identity) headers["Replaysvc-Dataset"] = identity;
    if (token()) headers.Authorization = `Bearer ${token()}`;
    let reply;
    try {
      const request = { method, headers, body: JSON.stringify(body), signal };
      reply = await fetch(url, { ...request, cache: "no-store" });
      if (reply.ok) return await readBody(reply, onProgress);
    } catch {
      signal.throwIfAborted();
      throw new ServerError(0, { message: "The server did not answer." });
    }
    // A proxy's own error page is not JSON.
    const { error } = await reply.json().catch(() => ({}));
    throw new ServerError(reply.status, error ?? { message: `The reply was ${reply.status}.` });
  }
}
