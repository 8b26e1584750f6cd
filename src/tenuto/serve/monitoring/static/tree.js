// Sessions as a tree of forks. Rows are kept between updates, and with them focus and clicks.

import { count, element } from "./dom.js";

const DEEPEST_INDENT = 7;
const MOST_MARKS = 10;
const byName = new Intl.Collator([], { numeric: true }).compare;

export class Tree {
  #container;
  #onSelect;
  #rows = new Map();

  constructor(container, onSelect) {
    this.#container = container;
    this.#onSelect = onSelect;
    container.onkeydown = (event) => this.#move(event);
  }

  show(sessions, selected, isBusy) {
    const rows = new Map();
    const focusable = sessions.some(({ id }) => id === selected) ? selected : sessions[0]?.id;
    for (const place of arrange(sessions)) {
      const { id, resident } = place.session;
      const row = this.#rows.get(id) ?? element("div", { className: "row", role: "treeitem", title: id });
      row.onclick = () => this.#onSelect(id);
      row.ariaSelected = String(id === selected);
      row.tabIndex = id === focusable ? 0 : -1;
      row.classList.toggle("asleep", !resident);
      row.classList.toggle("busy", isBusy(id));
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

/** Parents before their forks. `lines` says, for each level above, whether more forks follow. */
function arrange(sessions) {
  const sorted = sessions.toSorted((a, b) => byName(a.id, b.id));
  const forks = Map.groupBy(sorted, (session) => session.parent);
  const unplaced = new Set(sorted.map((session) => session.id));
  const places = [];
  const place = (session, lines) => {
    unplaced.delete(session.id);
    const children = (forks.get(session.id) ?? []).filter((child) => unplaced.has(child.id));
    places.push({ session, lines, isParent: children.length > 0 });
    children.forEach((child, index) => place(child, [...lines, index < children.length - 1]));
  };
  // The second pass is for loops, which deleting an id and using it again can make.
  const roots = sorted.filter((session) => !unplaced.has(session.parent));
  for (const session of [...roots, ...sorted]) if (unplaced.has(session.id)) place(session, []);
  return places;
}

function draw(row, { session, lines, isParent }) {
  const cells = lines.slice(-DEEPEST_INDENT).map((passes) => (passes ? "cell passes" : "cell"));
  if (cells.length) cells.push(`${cells.pop()} branch`);
  cells.push(isParent ? "cell node parent" : "cell node");

  const shown = Math.min(session.turns, MOST_MARKS);
  const marks = Array.from({ length: shown }, (_, index) => {
    const turn = session.turns - shown + index + 1;
    return element("i", { className: turn <= session.forked_at ? "inherited" : "" });
  });
  row.ariaLevel = lines.length + 1;
  row.ariaLabel = `${session.id}, ${count(session.turns, "turn")}${session.resident ? "" : ", suspended"}`;
  row.replaceChildren(
    ...cells.map((className) => element("span", { className })),
    element("span", { className: "name" }, session.id),
    element("span", { className: "turns" }, ...marks, element("span", {}, session.turns)),
  );
}
