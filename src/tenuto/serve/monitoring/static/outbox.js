// What the user has typed. It is kept, through reloads too, until a session is known to have it.

import * as api from "./api.js";
import { count, sleep } from "./dom.js";
import { textOf } from "./transcript.js";

const KEY = `tenuto-outbox:${location.pathname}`;

export class Outbox {
  /** By session: its `draft`, and a message that was `sent` as `{content, after}` that many turns. */
  #texts = new Map(JSON.parse(sessionStorage.getItem(KEY)));
  #streams = new Map();
  #listener;

  /** `listener` has `grew(id, reply)`, `changed(id)` and `settled(id, session, note)`. */
  constructor(listener) {
    this.#listener = listener;
    for (const [id, { sent }] of this.#texts) {
      if (sent) this.#settle(id, { lost: "The reload stopped the reply, and rolled it back" });
    }
  }

  ids = () => [...this.#texts.keys()];
  draft = (id) => this.#texts.get(id)?.draft ?? "";
  isBusy = (id) => Boolean(this.#texts.get(id)?.sent);
  canStop = (id) => Boolean(this.#streams.get(id)?.reply.isStreaming);
  stop = (id) => this.#streams.get(id)?.controller.abort();

  keep(id, changes) {
    const texts = { ...this.#texts.get(id), ...changes };
    if (texts.draft || texts.sent) this.#texts.set(id, texts);
    else this.#texts.delete(id);
    try {
      sessionStorage.setItem(KEY, JSON.stringify([...this.#texts]));
      window.onbeforeunload = null;
    } catch {
      window.onbeforeunload = (event) => event.preventDefault(); // The storage is full.
    }
  }

  move(from, to) {
    this.keep(to, { draft: joined(this.draft(from), this.draft(to)) });
    this.keep(from, { draft: "" });
  }

  /** The messages of a turn that is not among the session's yet. */
  pending(session) {
    const sent = this.#texts.get(session.id)?.sent;
    if (!sent || has(session, sent)) return [];
    const reply = this.#streams.get(session.id)?.reply;
    return [{ role: "user", content: sent.content }, ...(reply ? [reply] : [])];
  }

  async send({ id, turns }, options) {
    const [content, controller] = [this.draft(id), new AbortController()];
    const reply = { role: "assistant", content: "", reasoning_content: "", isStreaming: true };
    this.keep(id, { draft: "", sent: { content, after: turns } });
    this.#streams.set(id, { reply, controller });
    this.#listener.changed(id);
    const grow = ({ delta = "", reasoning = "" }) => {
      reply.content += delta;
      reply.reasoning_content += reasoning;
      this.#listener.grew(id, reply);
    };
    const outcome = await api.turn(id, { content, ...options }, controller.signal, grow).then(
      (answer) => ({ answer, kept: describeUsage(answer) }),
      (error) =>
        controller.signal.aborted
          ? { kept: "Too late to stop: the reply was complete, and is kept", lost: "Stopped, and rolled back" }
          : { error, lost: error.isOffline ? "The connection broke" : "The turn failed" },
    );
    reply.isStreaming = false;
    this.#listener.changed(id);
    await this.#settle(id, outcome);
  }

  /** A turn may commit as its connection breaks, so only the session can say what became of it. */
  async #settle(id, { answer, error, kept = "", lost }) {
    const { sent } = this.#texts.get(id);
    const session = api.isRefusal(error) ? null : await onceDecided(id, sent);
    const isKept = Boolean(answer) || (session && has(session, sent));
    const draft = joined(isKept ? "" : sent.content, this.draft(id));
    this.keep(id, { draft, sent: null });
    this.#streams.delete(id);
    const undone = { status: `${lost}. Your message is back in the box.`, problem: error?.isOffline ? "" : error?.message };
    const note = isKept ? { status: kept, said: answer?.text } : undone;
    this.#listener.settled(id, session, note);
  }
}

const joined = (...texts) => texts.filter(Boolean).join("\n");

function has({ messages = [], message_turns: turns }, { content, after }) {
  return messages.some((each, index) => turns[index] > after && each.role === "user" && textOf(each) === content);
}

/** The session once it has the message or runs no turn that might bring it; null if it is gone. */
async function onceDecided(id, sent) {
  for (let pause = 50; ; pause = Math.min(2 * pause, 1000)) {
    try {
      const session = await api.timeline(id);
      if (!session.busy || has(session, sent)) return session;
    } catch (error) {
      if (api.isRefusal(error)) return null;
    }
    await sleep(pause);
  }
}

function describeUsage({ usage, finish_reason }) {
  const written = count(usage.completion_tokens, "token") + (finish_reason === "length" ? ", cut off" : "");
  return `${written} · ${usage.cached_tokens.toLocaleString()} of ${count(usage.prompt_tokens, "prompt token")} reused`;
}
