// The server's routes. Addresses are relative, since the app may be mounted under a prefix.

import { ask } from "./dom.js";

const KEY = `tenuto-key:${location.pathname}`;
let askingForKey = null;

function askForKey(refusedKey) {
  const keep = ({ key }) => {
    if (!/^[!-~]+$/.test(key.trim())) throw new Error("A key has no spaces or accents.");
    sessionStorage.setItem(KEY, key.trim());
  };
  const problem = refusedKey ? "The server refused that key." : "";
  askingForKey ??= ask("key-dialog", { key: "" }, keep, problem).then(() => (askingForKey = null));
  return askingForKey;
}

async function request(method, path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(body && { "Content-Type": "application/json" }),
    };
    const options = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
    const response = await fetch(`v1/${path}`, options).catch(lostConnection);
    if (response.ok) return response;
    if (response.status !== 401) throw await refusal(response);
    if (key === sessionStorage.getItem(KEY)) await askForKey(key);
  }
}

function lostConnection() {
  throw new Error("The server cannot be reached.");
}

async function refusal(response) {
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  return Object.assign(new Error(message), { status: response.status });
}

const json = async (...parts) => (await request(...parts)).json();

function session(id) {
  // A browser resolves these as steps in the path, even when they are escaped.
  if (id === "." || id === "..") throw new Error("No URL can name this session; use the library or the terminal.");
  return `sessions/${encodeURIComponent(id)}`;
}

export const stats = async () => json("GET", "stats");
export const get = async (id) => json("GET", session(id));
export const create = async (id, system) => json("POST", "sessions", { id, system });
export const fork = async (source, id, at) => json("POST", `${session(source)}/fork`, { id, at });
export const rewind = async (id, to) => json("POST", `${session(id)}/rewind`, { to });
export const suspend = async (id) => json("POST", `${session(id)}/suspend`);
export const remove = async (id) => json("DELETE", session(id));

export async function list(pages) {
  const sessions = [];
  let page = { has_more: true, last_id: "" };
  while (page.has_more && pages--) {
    page = await json("GET", `sessions?${new URLSearchParams({ after: page.last_id, limit: 500 })}`);
    sessions.push(...page.data);
  }
  return { sessions, hasMore: page.has_more };
}

/** Stream a turn into `onText`, and give its reply. Aborting `signal` rolls the turn back. */
export async function turn(id, body, signal, onText) {
  const response = await request("POST", `${session(id)}/turns`, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let reply = null;
  for (;;) {
    const { value, done } = await reader.read().catch(lostConnection);
    if (done) return reply ?? lostConnection();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      if (event.delta) onText(event.delta);
      reply = event.reply ?? reply;
    }
  }
}
