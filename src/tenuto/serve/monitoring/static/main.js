// Polls the server, and ties the gauges, the tree and the pane together.

import * as api from "./api.js";
import { ask, byId } from "./dom.js";
import { showStats } from "./gauges.js";
import { Pane } from "./pane.js";
import { Tree } from "./tree.js";

let isChat = null;
let sessions = [];
let pages = 1;
let listings = 0;

const isListed = (id) => sessions.some((session) => session.id === id);
const pane = new Pane({ select, refresh, isListed, freeName, emptyText });
const tree = new Tree(byId("tree"), select);
const showTree = () => tree.show(sessions, pane.id, pane.isBusy);

async function select(id) {
  history.replaceState(null, "", `#${id === null ? "" : new URLSearchParams({ session: id })}`);
  const opening = pane.open(id);
  showTree();
  await Promise.all([opening, isListed(id) || refresh()]);
  tree.reveal(pane.id);
}

async function listSessions() {
  const listing = ++listings;
  const found = await api.list(pages);
  if (listing !== listings) return;
  const selected = () => JSON.stringify(sessions.find((session) => session.id === pane.id));
  const before = selected();
  sessions = found.sessions;
  byId("session-count").textContent = sessions.length.toLocaleString() + (found.hasMore ? "+" : "");
  byId("more").hidden = !found.hasMore;
  if (pane.id === null && sessions.length) pane.open(sessions[0].id);
  else if (selected() !== before) pane.reload();
  showTree();
}

/** A failure needs no report of its own: the next poll shows the server as offline. */
function refresh() {
  return listSessions().catch(() => {});
}

function freeName(stem) {
  let number = 1;
  while (isListed(stem + number)) number += 1;
  return stem + number;
}

function emptyText(session) {
  if (isChat === null) return "";
  if (isChat) return session ? "Nothing has been said yet." : "Start a session to chat, then fork and rewind it.";
  const address = location.href.replace(/^http/, "ws").replace(/[?#].*/, "");
  return `This model has no chat. Robots connect at ${address}, and those that name a session are listed here.`;
}

async function readStats() {
  const stats = await api.stats();
  showStats(stats);
  if (isChat !== stats.chat) {
    isChat = stats.chat;
    pane.reload();
  }
  byId("new").hidden = !isChat;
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
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

byId("more").onclick = () => {
  pages += 1;
  refresh();
};
byId("new").onclick = async () => {
  const before = pane.id;
  await ask("new-dialog", { name: freeName("chat-") }, async ({ name, system }) => {
    if (isListed(name)) throw new Error("A session already has this name.");
    await api.create(name, system.trim() ? system : undefined);
    await select(name);
  });
  if (pane.id !== before) byId("draft").focus();
};

const watchServer = () =>
  readStats().then(
    () => showConnection("live", "Live"),
    () => showConnection("lost", "Offline, retrying"),
  );

pane.open(new URLSearchParams(location.hash.slice(1)).get("session"));
poll(watchServer, 1000);
poll(refresh, 2000);
