// The server's routes. Addresses are relative, since the app may be mounted under a prefix.

import { ask } from "./dom.js";

const KEY = `tenuto-key:${location.pathname}`;
let askingForKey = null;

function askForKey(refusedKey) {
  const keep = ({ key }) => {
    if (!/^[!-~]+$/.test(key)) throw new Error("A key has no spaces or accents.");
    sessionStorage.setItem(KEY, key);
  };
  const problem = refusedKey ? "The server refused that key." : "";
  askingForKey ??= ask("key-dialog", { key: "" }, keep, problem).then(() => (askingForKey = null));
  return askingForKey;
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** Forget the key and all else that this page has kept in the tab. */
export function signOut() {
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith("tenuto-") && name.endsWith(`:${location.pathname}`)) sessionStorage.removeItem(name);
  }
  history.replaceState(null, "", location.pathname);
  location.reload();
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
  throw Object.assign(new Error("The server cannot be reached."), { isOffline: true });
}

/** Whether the server surely did nothing. After any other failure it may have acted. */
export const isRefusal = (error) => error?.status < 500;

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
export const describe = async (id) => json("GET", `${session(id)}?messages=false`);
export const timeline = async (id) => json("GET", `${session(id)}/timeline`);
export const state = async (id) => json("GET", `${session(id)}/state`);
export const create = async (id, settings) => json("POST", "sessions", { id, settings, exist_ok: false });
export const fork = async (source, id, at) => json("POST", `${session(source)}/fork`, { id, at });
export const rewind = async (id, to, if_turns) => json("POST", `${session(id)}/rewind`, { to, if_turns });
export const suspend = async (id) => json("POST", `${session(id)}/suspend`);
export const remove = async (id) => json("DELETE", session(id));

export async function list(pages, after = "") {
  const sessions = [];
  let page = { has_more: true, last_id: after };
  while (page.has_more && pages--) {
    page = await json("GET", `sessions?${new URLSearchParams({ after: page.last_id, limit: 500 })}`);
    sessions.push(...page.data);
  }
  return { sessions, hasMore: page.has_more };
}

/** Stream a turn into `onPiece`, and give its reply. Aborting `signal` rolls back a turn that still runs. */
export async function turn(id, body, signal, onPiece) {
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
      if (event.delta || event.reasoning) onPiece(event);
      reply = event.reply ?? reply;
    }
  }
}
