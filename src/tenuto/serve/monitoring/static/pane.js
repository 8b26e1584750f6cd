// The selected session: its messages, its verbs, and the turns that this page is streaming.

import * as api from "./api.js";
import { ask, byId, count } from "./dom.js";
import { messageItem, transcriptItems } from "./transcript.js";

const draft = byId("draft");
const transcript = byId("transcript");

export class Pane {
  id = null;
  #page;
  #session = null;
  #loads = 0;
  #drafts = new Map();
  #running = new Map();

  /** `page` has `select(id)`, `refresh()`, `isListed(id)`, `freeName(stem)` and `emptyText(session)`. */
  constructor(page) {
    this.#page = page;
    const verbs = {
      fork: () => this.#fork(),
      rewind: () => this.#rewind(this.#session.turns - 1),
      suspend: () => this.#attempt(() => api.suspend(this.id)),
      delete: () => this.#delete(),
    };
    for (const [id, verb] of Object.entries(verbs)) {
      byId(id).onclick = () => byId(id).ariaDisabled === "true" || verb();
    }
    // Stop takes the place of Send, and so would get the second half of a double click.
    byId("stop").onclick = (event) => event.detail > 1 || this.#stop();
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#session && draft.value.trim() && !this.isBusy(this.id)) this.#send();
    };
    draft.onkeydown = (event) => {
      if (event.key === "Escape") this.#stop();
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    };
  }

  isBusy = (id) => this.#running.has(id);

  async open(id) {
    this.#drafts.set(this.id, draft.value);
    [this.id, this.#session, draft.value] = [id, null, this.#drafts.get(id) ?? ""];
    byId("problem").textContent = byId("usage").textContent = "";
    this.#showControls();
    await this.reload();
    transcript.scrollTop = transcript.scrollHeight;
  }

  async reload() {
    const load = ++this.#loads;
    const session = this.id === null ? null : await api.get(this.id).catch((error) => error);
    const isMissing = session?.status === 404;
    if (isMissing) await this.#page.refresh();
    if (load !== this.#loads) return;
    if (isMissing && !this.#page.isListed(this.id)) return this.#page.select(null);
    if (session instanceof Error) byId("problem").textContent = session.message;
    else this.#session = session;
    this.#show();
  }

  #show() {
    const session = this.#session;
    const turn = this.#running.get(this.id);
    const actions = (at) => ({
      "Fork here": () => this.#fork(at),
      ...(at < session.turns && !turn && { "Rewind to here": () => this.#rewind(at) }),
    });
    const items = session?.messages ? transcriptItems(session, actions) : [];
    // Once it has committed, the turn is among the messages.
    if (turn && turn.after === session?.turns) items.push(...turn.items);
    followingTheEnd(() => byId("messages").replaceChildren(...items));
    byId("empty").hidden = items.length > 0 || (this.id !== null && !session);
    byId("empty-text").textContent = this.#page.emptyText(session);
    byId("composer").hidden = !session?.messages;
    this.#showControls();
  }

  #showControls() {
    const [session, busy] = [this.#session, this.isBusy(this.id)];
    byId("pane-header").hidden = this.id === null;
    byId("title").textContent = this.id;
    byId("subtitle").textContent = session ? describe(session) : "";
    byId("fork").ariaDisabled = !session;
    byId("rewind").ariaDisabled = busy || !session?.turns;
    byId("suspend").ariaDisabled = busy || !session?.resident;
    byId("delete").ariaDisabled = busy;
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
  }

  async #send() {
    const [id, content, controller] = [this.id, draft.value, new AbortController()];
    const body = {
      content,
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
    };
    const answer = messageItem("assistant", "");
    answer.classList.add("streaming");
    const items = [messageItem("user", content), answer];
    this.#running.set(id, { after: this.#session.turns, items, controller });
    draft.value = byId("problem").textContent = byId("usage").textContent = "";
    draft.focus();
    this.#show();
    transcript.scrollTop = transcript.scrollHeight;
    this.#page.refresh();
    try {
      const grow = (text) => followingTheEnd(() => answer.lastChild.append(text));
      const reply = await api.turn(id, body, controller.signal, grow);
      if (id === this.id) {
        byId("usage").textContent = describeUsage(reply);
        byId("announcer").textContent = reply.text;
      }
    } catch (error) {
      this.#giveBack(id, content);
      if (controller.signal.aborted) byId("usage").textContent = "Stopped, and rolled back";
      else byId("problem").textContent = id === this.id ? error.message : `${id}: ${error.message}`;
    }
    await this.reload();
    this.#running.delete(id);
    this.#show();
    this.#page.refresh();
  }

  #stop() {
    this.#running.get(this.id)?.controller.abort();
    draft.focus();
  }

  /** A message that was undone returns to the composer, ahead of whatever has been typed since. */
  #giveBack(id, content) {
    const joined = (typed) => (typed ? `${content}\n${typed}` : content);
    if (id === this.id) draft.value = joined(draft.value);
    else this.#drafts.set(id, joined(this.#drafts.get(id)));
  }

  async #fork(at) {
    if (!this.#session) return;
    const source = this.id;
    const values = { source, name: this.#page.freeName(`${source.replace(/-\d+$/, "")}-`) };
    await ask("fork-dialog", values, async ({ name }) => {
      await api.fork(source, name, at);
      await this.#page.select(name);
    });
    if (this.id !== source) draft.focus();
  }

  async #rewind(to) {
    if (!this.#session) return;
    await this.#attempt(() => api.rewind(this.id, to));
    if (document.activeElement === document.body) draft.focus();
  }

  #delete() {
    const [source, parent] = [this.id, this.#session?.parent ?? null];
    ask("delete-dialog", { source }, async () => {
      await api.remove(source);
      await this.#page.select(parent);
    });
  }

  async #attempt(verb) {
    byId("problem").textContent = byId("usage").textContent = "";
    await verb().catch((error) => (byId("problem").textContent = error.message));
    await Promise.all([this.reload(), this.#page.refresh()]);
  }
}

/** Keep the last line in view through a change, unless the reader has scrolled up. */
function followingTheEnd(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

function describe({ turns, resident, parent, forked_at }) {
  const origin = parent === null ? [] : [`forked from ${parent} at turn ${forked_at}`];
  return [count(turns, "turn"), resident ? "in memory" : "suspended", ...origin].join(" · ");
}

function describeUsage({ usage, finish_reason }) {
  const written = count(usage.completion_tokens, "token") + (finish_reason === "length" ? ", cut off" : "");
  return `${written} · ${usage.cached_tokens.toLocaleString()} of ${count(usage.prompt_tokens, "prompt token")} reused`;
}
