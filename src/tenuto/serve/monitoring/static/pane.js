// The selected session: what it holds, its verbs, and the box for its next message.

import * as api from "./api.js";
import { ask, byId, confirm, count, element, focusFirst, size } from "./dom.js";
import { Outbox } from "./outbox.js";
import { Transcript } from "./transcript.js";

const draft = byId("draft");

export class Pane {
  id = null;
  /** Why the session could not be read, if the last attempt failed. */
  failure = null;
  outbox;
  #page;
  #transcript;
  #session = null;
  #loads = 0;
  #notes = new Map();
  #frame = 0;

  /** `page` has `select(id)`, `refresh()`, `showTree()`, `freeName(stem)`, `parentOf(session)` and `origin(session)`. */
  constructor(page) {
    this.#page = page;
    this.#transcript = new Transcript(byId("messages"), {
      fork: (at) => this.#fork(at),
      rewind: (to) => this.#rewind(to),
    });
    this.outbox = new Outbox({
      changed: (id) => this.#changed(id),
      grew: (id, reply) => {
        if (id !== this.id) return;
        cancelAnimationFrame(this.#frame);
        this.#frame = requestAnimationFrame(() => id === this.id && this.#transcript.grow(reply));
      },
      settled: (id, session, note) => {
        this.#notes.set(id, note);
        if (id === this.id && session) {
          [this.#session, this.failure] = [session, null];
          this.#loads += 1; // A load in flight may be older.
        }
        this.#changed(id);
        page.refresh();
      },
    });
    const verbs = {
      fork: () => this.#fork(),
      rewind: () => this.#rewind(this.#session.turns - 1),
      suspend: () => this.#suspend(),
      delete: () => this.#delete(),
      stop: () => this.#stop(),
    };
    for (const [id, verb] of Object.entries(verbs)) {
      byId(id).onclick = () => byId(id).ariaDisabled === "true" || verb();
    }
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (byId("send").ariaDisabled !== "true" && draft.value.trim()) this.#send();
    };
    draft.oninput = () => this.outbox.keep(this.id, { draft: draft.value });
    draft.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    };
    document.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) this.#stop();
    };
  }

  get isDeleted() {
    return this.failure?.status === 404;
  }

  /** What is known of a session that the listing lacks. */
  unlisted(id) {
    if (id !== this.#session?.id) return { id };
    const { turns, resident, forked_at } = this.#session;
    return { id, turns, resident, forked_at };
  }

  async open(id) {
    if (id !== this.id) this.#notes.delete(this.id);
    [this.id, this.#session, this.failure] = [id, null, null];
    this.show();
    await this.reload();
  }

  async reload() {
    const [id, load] = [this.id, ++this.#loads];
    if (id === null) return;
    const found = await read(id).catch((error) => error);
    if (load !== this.#loads) return;
    this.failure = found instanceof Error ? found : null;
    if (!this.failure) this.#session = found;
    if (this.isDeleted) this.#session = null;
    this.show();
  }

  show() {
    const [id, session, outbox] = [this.id, this.#session, this.outbox];
    const { status = "", problem = "", said = "" } = this.#notes.get(id) ?? {};
    const [busy, pending] = [outbox.isBusy(id), session ? outbox.pending(session) : []];
    const origin = session && this.#page.origin(session);
    const set = (name, text) => byId(name).textContent === text || (byId(name).textContent = text);

    byId("pane-header").hidden = id === null;
    set("title", id ?? "");
    set("subtitle", session ? describe(session, origin) : "");
    set("problem", this.#describeFailure() ?? problem);
    set("usage", busy && !outbox.canStop(id) ? "Asking the server what became of this turn…" : status);
    set("announcer", said);
    byId("fork").ariaDisabled = !session;
    byId("rewind").ariaDisabled = busy || !session || session.turns === session.oldest_turn;
    byId("suspend").ariaDisabled = busy || !session?.resident;
    byId("delete").ariaDisabled = busy || this.isDeleted;
    byId("send").ariaDisabled = busy || !session;
    byId("send").hidden = outbox.canStop(id);
    byId("stop").hidden = !outbox.canStop(id);
    if (draft.value !== outbox.draft(id)) draft.value = outbox.draft(id);
    // It stays while a session loads, so that moving between chats does not shift the page.
    if (session || this.failure || id === null) byId("composer").hidden = !session?.messages && !draft.value;

    showObjects(session?.objects);
    this.#transcript.show(session, pending, origin);
    byId("empty").hidden = id !== null && (!session || byId("messages").hasChildNodes());
    set("empty-text", session ? "Nothing has been said yet." : "Start a session, then fork and rewind it.");
  }

  /** For when what had the focus has gone. */
  focus() {
    focusFirst(draft, this.id !== null && byId("transcript"), byId("new"));
  }

  #changed(id) {
    if (id === this.id) this.show();
    this.#page.showTree();
  }

  #describeFailure() {
    if (!this.isDeleted) return this.failure?.message;
    const kept = this.outbox.draft(this.id) ? " New session will take your message with it." : "";
    return `This session has been deleted, or has expired.${kept}`;
  }

  #send() {
    const given = (id) => (byId(id).value ? byId(id).valueAsNumber : undefined);
    this.#notes.delete(this.id);
    this.outbox.send(this.#session, { temperature: given("temperature"), max_tokens: given("max-tokens") });
    draft.focus();
    this.#transcript.scrollToEnd();
  }

  #stop() {
    if (!this.outbox.canStop(this.id)) return;
    this.outbox.stop(this.id);
    draft.focus();
  }

  async #fork(at) {
    const source = this.id;
    const name = await this.#page.freeName(`${source.replace(/-\d+$/, "")}-`);
    const forked = await ask("fork-dialog", { source, name }, async ({ name }) => {
      await api.fork(source, name, at);
      await this.#page.select(name);
    });
    if (forked) this.focus();
  }

  async #rewind(to) {
    const { id, turns, updated } = this.#session;
    const undone = count(turns - to, "turn");
    const question = {
      title: `Undo ${undone}?`,
      text: `${id} goes back to ${to ? `turn ${to}` : "its start"}, for good. To keep what came later, fork it instead.`,
      verb: `Undo ${undone}`,
    };
    const rewind = async () => {
      // Another client may have rewound it and gone on, to the same count of turns.
      if ((await api.describe(id)).updated !== updated) {
        this.reload();
        throw new Error(`${id} has changed meanwhile, so nothing was undone. Cancel, and look at it again.`);
      }
      await api.rewind(id, to, turns);
      await this.#changedHere(id);
    };
    if (await confirm(question, rewind)) this.focus();
  }

  async #suspend() {
    const id = this.id;
    await this.#changedHere(id, await api.suspend(id).then(() => "", ({ message }) => message));
  }

  async #delete() {
    const [id, parent] = [this.id, this.#session && this.#page.parentOf(this.#session)];
    const question = {
      title: "Delete this session?",
      text: `${id} goes from memory and from the store, for good. Its forks stay.`,
      verb: "Delete session",
    };
    const remove = async () => {
      await api.remove(id);
      this.outbox.keep(id, { draft: "" });
      await this.#page.select(parent?.id ?? null);
    };
    if (await confirm(question, remove)) this.focus();
  }

  async #changedHere(id, problem = "") {
    this.#notes.set(id, { problem });
    await Promise.all([this.reload(), this.#page.refresh()]);
  }
}

/** A session that has no messages is shown by its state objects. */
async function read(id) {
  const session = await api.timeline(id);
  return session.messages ? session : { ...session, objects: (await api.state(id)).objects };
}

function showObjects(objects) {
  const table = byId("objects");
  if (table.objects === objects) return;
  const cell = (text, className = "") => element("td", { className }, text);
  const row = ({ name, kind, nbytes, preview }) =>
    element("tr", {}, element("th", { scope: "row" }, name), cell(kind), cell(size(nbytes)), cell(preview ?? "", "preview"));
  Object.assign(table, { objects, hidden: !objects });
  table.tBodies[0].replaceChildren(...(objects ?? []).map(row));
}

function describe({ turns, resident, forked_at }, origin) {
  const fork = origin ? [`forked from ${origin} at turn ${forked_at}`] : [];
  return [count(turns, "turn"), resident ? "in memory" : "suspended", ...fork].join(" · ");
}
