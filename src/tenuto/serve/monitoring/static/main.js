// Polls the server, and ties the gauges, the tree and the pane together.

import * as api from "./api.js";
import { ask, byId, confirm, sleep } from "./dom.js";
import { showStats } from "./gauges.js";
import { Pane } from "./pane.js";
import { parentOf, Tree } from "./tree.js";

let isChat = true;
let sessions = new Map();
/** Whether `sessions` may lack some. */
let hasMore = true;
let pages = 1;
let listings = 0;

const pane = new Pane({
  select,
  refresh,
  showTree,
  freeName,
  origin,
  parentOf: (session) => parentOf(session, sessions),
});
const tree = new Tree(byId("tree"), (id, byPointer) => {
  if (byPointer) unfoldSessions(false);
  select(id);
});

/** A session that holds unsent text keeps its row, even once it is deleted. */
function showTree() {
  const ids = new Set([...sessions.keys(), ...pane.outbox.ids(), pane.id]);
  ids.delete(null);
  tree.show([...ids].map((id) => sessions.get(id) ?? pane.unlisted(id)), pane.id, pane.outbox);
}

/** On a phone the list folds away, to leave the screen to the session. */
function unfoldSessions(isOpen) {
  byId("unfold").ariaExpanded = isOpen;
}

async function select(id) {
  await Promise.all([open(id), refresh()]);
  tree.reveal(pane.id);
}

async function open(id) {
  history.replaceState(null, "", `#${id === null ? "" : new URLSearchParams({ session: id })}`);
  const opening = pane.open(id);
  showTree();
  await opening;
}

async function listSessions() {
  const listing = ++listings;
  const found = await api.list(pages);
  if (listing !== listings) return;
  const selected = () => JSON.stringify(sessions.get(pane.id));
  const before = selected();
  [sessions, hasMore] = [new Map(found.sessions.map((session) => [session.id, session])), found.hasMore];
  byId("session-count").textContent = sessions.size.toLocaleString() + (hasMore ? "+" : "");
  byId("more").hidden = !hasMore;
  const mayBeStale = (pane.failure && !api.isRefusal(pane.failure)) || (hasMore && !selected());
  if (pane.id === null && sessions.size) await open(found.sessions[0].id);
  else if (selected() !== before || mayBeStale || (!selected() && !pane.failure)) await pane.reload();
  else pane.show();
  showTree();
}

/** A failure needs no report of its own: the next poll shows the server as offline. */
function refresh() {
  return listSessions().catch(() => {});
}

/** Only a proposal: the server refuses a name that is taken. */
async function freeName(stem) {
  const later = hasMore ? await api.list(2, stem).catch(() => null) : null;
  const taken = new Set([...sessions.keys(), ...(later?.sessions ?? []).map(({ id }) => id)]);
  let number = 1;
  while (taken.has(stem + number)) number += 1;
  return stem + number;
}

/** The name of the session that this one was forked from. */
function origin(session) {
  if (session.parent === null) return null;
  const isThere = parentOf(session, sessions)?.id === session.parent || (hasMore && !sessions.has(session.parent));
  return isThere ? session.parent : `${session.parent} (deleted)`;
}

async function createSession() {
  const orphaned = pane.isDeleted ? pane.id : null;
  const values = { name: await freeName(isChat ? "chat-" : "session-"), system: "", settings: "" };
  byId("system-field").hidden = !isChat;
  byId("settings-field").hidden = isChat;
  const created = await ask("new-dialog", values, async ({ name, system, settings }) => {
    await api.create(name, isChat ? { system: system.trim() ? system : undefined } : parseSettings(settings));
    if (orphaned !== null && orphaned !== name) pane.outbox.move(orphaned, name);
    unfoldSessions(false);
    await select(name);
  });
  if (created) pane.focus();
}

function parseSettings(text) {
  if (!/^\s*(\{|$)/.test(text)) throw new Error('Settings are a JSON object, such as {"size": 8}.');
  return JSON.parse(text.trim() || "{}");
}

function signOut() {
  if (!pane.outbox.ids().length) return api.signOut();
  const text = "Messages that no session has yet will be forgotten, along with the key.";
  confirm({ title: "Sign out?", text, verb: "Forget and sign out" }, api.signOut);
}

async function readStats() {
  const stats = await api.stats();
  showStats(stats);
  isChat = stats.chat;
  byId("new").hidden = false;
  byId("sign-out").hidden = !api.hasKey();
  const replicas = stats.replicas ? ` · ${stats.replicas} replica${stats.replicas > 1 ? "s" : ""}` : "";
  byId("model").textContent = stats.model + replicas;
  document.title = `${stats.model} · tenuto`;
}

function showConnection(state, text) {
  const label = byId("connection");
  label.dataset.state = state;
  if (label.textContent !== text) label.textContent = text;
}

/** A slow answer, as from a very large store, lengthens the pause in proportion. */
async function poll(action, milliseconds) {
  for (;;) {
    while (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    const began = performance.now();
    await action();
    const pause = Math.min(Math.max(milliseconds, 4 * (performance.now() - began)), 8 * milliseconds);
    await sleep(pause);
  }
}

byId("more").onclick = () => {
  pages += 1;
  refresh();
};
byId("new").onclick = createSession;
byId("sign-out").onclick = signOut;
byId("unfold").onclick = () => {
  unfoldSessions(byId("unfold").ariaExpanded !== "true");
  tree.reveal(pane.id);
};

const watchServer = () =>
  readStats().then(
    () => showConnection("live", "Live"),
    () => showConnection("lost", "Offline, retrying"),
  );

const openFromAddress = () => open(new URLSearchParams(location.hash.slice(1)).get("session"));

window.onhashchange = openFromAddress;
openFromAddress();
poll(watchServer, 1000);
poll(refresh, 2000);
