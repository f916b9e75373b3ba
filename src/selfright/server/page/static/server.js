// Requests to the server, and the key that they need. It lasts as long as the tab.

import { byId } from "./dom.js";

const KEY = "selfright-api-key";

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `HTTP ${status}`);
    Object.assign(this, { status, param: error?.param });
  }
}

export class Unreachable extends Error {
  constructor() {
    super("Server unreachable");
  }
}

/** An abort stays one. Whatever else the browser throws, it means that the server is gone. */
function lost(error) {
  throw error.name === "AbortError" ? error : new Unreachable();
}

/** The response, whatever its status. `body` is text or a form. */
export function send(method, path, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const headers = typeof body === "string" ? { "content-type": "application/json" } : {};
  // A header's value is bytes, which fetch wants as one character each.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  return fetch(path, { method, headers, body, signal }).catch(lost);
}

export async function request(path, { body, signal } = {}) {
  const encoded = !body || body instanceof FormData ? body : JSON.stringify(body);
  const response = await send(body ? "POST" : "GET", path, encoded, signal);
  if (response.ok) return response;
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

export async function* pieces(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read; !(read = await reader.read().catch(lost)).done; ) yield read.value;
}

/** The chunks of a stream. An error event, or an end before [DONE], is thrown. */
export async function* chunks(response) {
  let unfinished = "";
  for await (const piece of pieces(response)) {
    const lines = (unfinished + piece).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(500, chunk.error);
      yield chunk;
    }
  }
  throw new Unreachable();
}

/** For after a 401. It returns once the reader has typed a key. */
export async function askForKey() {
  const [form, key] = [byId("key-form"), byId("key")];
  if (sessionStorage.getItem(KEY)) byId("key-label").textContent = "The server refused that key.";
  sessionStorage.removeItem(KEY);
  form.hidden = false;
  key.focus();
  (await new Promise((resolve) => (form.onsubmit = resolve))).preventDefault();
  sessionStorage.setItem(KEY, key.value.trim());
  key.value = "";
  form.hidden = true;
}
