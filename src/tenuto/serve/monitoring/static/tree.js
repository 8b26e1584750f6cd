// Sessions as a tree of forks. Rows are kept between updates, and with them focus and clicks.

import { count, element } from "./dom.js";

const DEEPEST_INDENT = 7;
const MOST_MARKS = 10;
const byName = new Intl.Collator([], { numeric: true }).compare;

export class Tree {
  #container;
  #onSelect;
  #rows = new Map();

  /** `onSelect(id, byPointer)` */
  constructor(container, onSelect) {
    this.#container = container;
    this.#onSelect = onSelect;
    container.onkeydown = (event) => this.#move(event);
  }

  /** A session with no `turns` is one that the listing lacks. */
  show(sessions, selected, outbox) {
    const rows = new Map();
    const focusable = sessions.some(({ id }) => id === selected) ? selected : sessions[0]?.id;
    for (const place of arrange(sessions)) {
      const { id, resident } = place.session;
      const row = this.#rows.get(id) ?? element("div", { className: "row", role: "treeitem", title: id });
      row.onclick = (event) => this.#onSelect(id, event.isTrusted);
      row.ariaSelected = String(id === selected);
      row.tabIndex = id === focusable ? 0 : -1;
      row.classList.toggle("asleep", !resident);
      row.classList.toggle("busy", outbox.isBusy(id));
      place.hasDraft = id !== selected && Boolean(outbox.draft(id));
      const drawing = JSON.stringify(place);
      if (row.drawing !== drawing) draw(Object.assign(row, { drawing }), place);
      rows.set(id, row);
    }
    this.#rows = rows;

    const [before, after] = [[...this.#container.children], [...rows.values()]];
    if (before.length !== after.length || after.some((row, index) => row !== before[index])) {
      const focused = document.activeElement;
      this.#container.replaceChildren(...after);
      if (after.includes(focused)) focused.focus({ preventScroll: true });
    }
  }

  reveal(id) {
    this.#rows.get(id)?.scrollIntoView({ block: "nearest" });
  }

  #move(event) {
    const row = event.target;
    const target = {
      ArrowDown: row.nextElementSibling,
      ArrowUp: row.previousElementSibling,
      Home: this.#container.firstElementChild,
      End: this.#container.lastElementChild,
      Enter: row,
      " ": row,
    }[event.key];
    if (!target) return;
    event.preventDefault();
    target.focus();
    target.click();
  }
}

/** Its nearest ancestor among `sessions`, a map by id. An id may since have gone to another session. */
export function parentOf({ ancestors = [] }, sessions) {
  const [id] = ancestors.find(([id, time]) => sessions.get(id)?.created <= time) ?? [];
  return sessions.get(id);
}

/** Parents before their forks. `lines` says, for each level above, whether more forks follow. */
function arrange(sessions) {
  const sorted = sessions.toSorted((a, b) => byName(a.id, b.id));
  const byId = new Map(sorted.map((session) => [session.id, session]));
  const forks = Map.groupBy(sorted, (session) => parentOf(session, byId));
  const places = [];
  const place = (session, lines) => {
    const children = forks.get(session) ?? [];
    places.push({ session, lines, isParent: children.length > 0 });
    children.forEach((child, index) => place(child, [...lines, index < children.length - 1]));
  };
  for (const root of forks.get(undefined) ?? []) place(root, []);
  return places;
}

function draw(row, { session, lines, isParent, hasDraft }) {
  const cells = lines.slice(-DEEPEST_INDENT).map((passes) => (passes ? "cell passes" : "cell"));
  if (cells.length) cells.push(`${cells.pop()} branch`);
  cells.push(isParent ? "cell node parent" : "cell node");

  const shown = Math.min(session.turns ?? 0, MOST_MARKS);
  const marks = Array.from({ length: shown }, (_, index) => {
    const turn = session.turns - shown + index + 1;
    return element("i", { className: session.parent !== null && turn <= session.forked_at ? "inherited" : "" });
  });
  row.ariaLevel = lines.length + 1;
  const facts = "turns" in session ? [count(session.turns, "turn"), !session.resident && "suspended"] : [];
  row.ariaLabel = [session.id, ...facts, hasDraft && "unsent message"].filter(Boolean).join(", ");
  row.replaceChildren(
    ...cells.map((className) => element("span", { className })),
    element("span", { className: "name" }, session.id),
    hasDraft ? element("span", { className: "unsent" }, "unsent") : "",
    element("span", { className: "turns" }, ...marks, element("span", {}, session.turns ?? "")),
  );
}
