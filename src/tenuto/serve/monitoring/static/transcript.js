// A session's turns as list items. Items are kept between updates, and with them focus and folds.

import { count, element } from "./dom.js";
import { showMarkdown } from "./markdown.js";

export class Transcript {
  #list;
  #scroller;
  #height = 0;

  /** `verbs` has `fork(turn)` and `rewind(turn)`. */
  constructor(list, verbs) {
    [this.#list, this.#scroller] = [list, list.parentElement];
    list.onclick = ({ target: { dataset } }) => verbs[dataset.verb]?.(Number(dataset.turn));
    // It shrinks when the message box grows, or a phone's keyboard opens.
    new ResizeObserver(() => {
      if (this.#isFollowing() && list.querySelector(".message")) this.scrollToEnd();
      this.#height = this.#scroller.clientHeight;
    }).observe(this.#scroller);
  }

  /** `pending` messages follow the session's own. `origin` names the session it was forked from. */
  show(session, pending, origin) {
    const rows = session ? [...rowsOf(session), ...pending.map((message) => ({ message }))] : [];
    for (const row of rows.filter(({ turn }) => turn !== undefined)) {
      row.canRewind = row.turn < session.turns && !pending.length;
      row.isOldest = row.turn > 0 && row.turn === session.oldest_turn;
      row.origin = row.turn === session.forked_at ? origin : null;
    }
    this.#followingTheEnd(() => {
      const items = [...this.#list.children];
      for (const extra of items.slice(rows.length)) extra.remove();
      rows.forEach((row, index) => draw(items[index] ?? this.#list.appendChild(element("li")), row));
    });
  }

  /** Draw only the reply that is being written. */
  grow(message) {
    const item = this.#list.querySelector(".streaming");
    if (item) this.#followingTheEnd(() => draw(item, { message }));
  }

  scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** Keep the last line in view through a change, unless the reader has scrolled up. */
  #followingTheEnd(change) {
    const [wasFollowing, { scrollHeight }] = [this.#isFollowing(), this.#scroller];
    change();
    const hasGrown = this.#scroller.scrollHeight !== scrollHeight;
    if (wasFollowing && hasGrown && this.#list.querySelector(".message")) this.scrollToEnd();
  }

  #isFollowing() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - Math.max(clientHeight, this.#height) < 40;
  }
}

export function textOf({ content }) {
  return typeof content === "string" ? content : content.flatMap((part) => part.text ?? []).join("\n");
}

/** A row has a `message`, the `turn` that ends with it, or both. */
function rowsOf({ messages, message_turns: turns, oldest_turn: oldest, turns: latest }) {
  const bare = (from, until) => Array.from({ length: until - from }, (_, index) => ({ turn: from + index }));
  if (!messages) return bare(oldest, latest + 1);
  const [rows, called] = [[], new Map()];
  // A turn may have no message of its own: it deleted one or set metadata, or a later turn rewrote it.
  let next = Math.max(oldest, 1);
  messages.forEach((message, index) => {
    for (const call of message.tool_calls ?? []) called.set(call.id, call.function.name);
    const turn = turns[index];
    const endsTurn = turn > 0 && turn !== turns[index + 1];
    rows.push(...bare(next, turn), { message, tool: called.get(message.tool_call_id), turn: endsTurn ? turn : undefined });
    next = Math.max(next, turn + 1);
  });
  return [...rows, ...bare(next, latest + 1)];
}

function draw(item, row) {
  const drawing = JSON.stringify(row);
  if (item.drawing === drawing) return;
  item.drawing = drawing;
  const { message } = row;
  item.className = message ? `message ${message.role}` : "step";
  item.classList.toggle("streaming", Boolean(message?.isStreaming));
  // A reply is drawn in place, so that its reasoning stays open and in focus while it grows.
  let body = item.querySelector(":scope > .reply");
  if (message?.role === "assistant") drawReply((body ??= emptyReply()), message);
  else body = message && said(message, row.tool);
  for (const child of [...item.children]) if (child !== body) child.remove();
  if (body && !body.parentNode) item.append(body);
  if (row.turn !== undefined) item.append(footer(row));
  if (row.origin) item.append(element("div", { className: "fork-point" }, `forked from ${row.origin}`));
}

function said(message, tool) {
  const { role, content } = message;
  const name = role === "tool" ? `Result of ${tool ?? "a tool"}` : role;
  const images = typeof content === "string" ? 0 : content.filter(({ type }) => type === "image").length;
  return element(
    "div",
    { className: "said" },
    element("span", { className: role === "user" ? "unseen" : "role" }, name),
    images ? element("span", { className: "images" }, count(images, "image")) : "",
    element("div", { className: "text plain", dir: "auto" }, textOf(message)),
  );
}

function emptyReply() {
  return element(
    "div",
    { className: "reply" },
    element("span", { className: "unseen" }, "assistant"),
    element("details", {}, element("summary"), element("div", { className: "reasoning markdown", dir: "auto" })),
    element("div", { className: "text markdown", dir: "auto" }),
    element("div", { className: "calls" }),
  );
}

function drawReply(body, { content, reasoning_content: reasoning = "", tool_calls: calls = [], isStreaming }) {
  const [, details, text, callList] = body.children;
  details.hidden = !reasoning;
  details.firstChild.textContent = isStreaming && !content ? "Reasoning…" : "Reasoning";
  showMarkdown(details.lastChild, reasoning);
  showMarkdown(text, content);
  // The arguments are shown as written, since parsing them would round large numbers.
  const drawCall = ({ function: call }) =>
    element(
      "div",
      { className: "call" },
      element("span", { className: "role" }, `Calls ${call.name}`),
      element("code", { className: "plain" }, call.arguments),
    );
  callList.replaceChildren(...calls.map(drawCall));
}

function footer({ turn, canRewind, isOldest }) {
  const button = (verb, label) => {
    const node = element("button", {}, label);
    Object.assign(node.dataset, { verb, turn });
    return node;
  };
  return element(
    "footer",
    {},
    element("span", {}, turn ? `turn ${turn}` : "start", isOldest ? ", the oldest kept" : ""),
    button("fork", "Fork here"),
    canRewind ? button("rewind", "Rewind to here") : "",
  );
}
