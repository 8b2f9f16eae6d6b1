// Requests to the server that sent this page.

import { readTensors } from "./tensors.js";
import { token } from "./token.js";

export const BASE = new URL("../..", import.meta.url);

class ServerError extends Error {
  /** `status` is 0 if no reply came. */
  constructor(status, details) {
    super(details.message);
    Object.assign(this, { status, details });
  }
}

export const datasetPath = (name) => `v1/datasets/${encodeURIComponent(name)}`;
export const episodePath = (name, id) => `${datasetPath(name)}/episodes/${encodeURIComponent(id)}`;
export const surveyPath = (name, what) => `viewer/api/datasets/${encodeURIComponent(name)}/${what}`;

/** One page's requests, which all end when `signal` does. */
export class Server {
  constructor(signal) {
    this.signal = signal;
  }

  json(path, options) {
    return this.#request("json", path, options);
  }

  blob(path, options) {
    return this.#request("blob", path, options);
  }

  async tensors(path, options) {
    return readTensors(await this.#request("arrayBuffer", path, options));
  }

  async #request(reading, path, { method = "GET", query = {}, body } = {}) {
    const url = new URL(path, BASE);
    for (const [key, values] of Object.entries(query)) {
      for (const value of [values].flat()) {
        if (value != null && value !== "") url.searchParams.append(key, value);
      }
    }
    const headers = { "Replaysvc-Viewer": "1" };
    if (token()) headers.Authorization = `Bearer ${token()}`;
    const request = { method, headers, body: JSON.stringify(body), signal: this.signal };
    let reply;
    try {
      reply = await fetch(url, { ...request, cache: "no-store" });
      if (reply.ok) return await reply[reading]();
    } catch {
      this.signal.throwIfAborted();
      throw new ServerError(0, { message: "The server does not answer." });
    }
    // A proxy's own error page is not JSON.
    const { error } = await reply.json().catch(() => ({}));
    throw new ServerError(reply.status, error ?? { message: `The reply was ${reply.status}.` });
  }
}
