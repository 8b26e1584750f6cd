// Outside markdown.js, text enters the page only as text nodes, and is never parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const focusFirst = (...nodes) => nodes.find((node) => node && node.checkVisibility())?.focus();

/** Show a dialog's form until `submit(fields)` succeeds or the user cancels, and say which. */
export function ask(id, values, submit, problem = "") {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  const alert = form.querySelector(".problem");
  let isDone = false;
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
  alert.textContent = problem;
  form.onreset = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    for (const input of form.querySelectorAll("input")) input.value = input.value.trim();
    try {
      await submit(Object.fromEntries(new FormData(form)));
      isDone = true;
      dialog.close();
    } catch (error) {
      alert.textContent = error.message;
    }
    form.ariaBusy = null;
  };
  dialog.showModal();
  form.querySelector("input")?.select();
  return new Promise((resolve) => (dialog.onclose = () => resolve(isDone)));
}

/** For what cannot be undone. Cancel has the focus, so that a repeated Enter does no harm. */
export function confirm({ title, text, verb }, act) {
  byId("confirm-title").textContent = title;
  byId("confirm-text").textContent = text;
  byId("confirm-verb").textContent = verb;
  return ask("confirm-dialog", {}, act);
}

// A button often puts something else under the pointer, which must not get the rest of a double click.
let pressedButton = false;
function ignoreRepeat(event) {
  if (event.detail < 2) pressedButton = Boolean(event.target.closest("button"));
  else if (pressedButton) {
    event.preventDefault();
    event.stopPropagation();
  }
}
for (const type of ["mousedown", "click"]) document.addEventListener(type, ignoreRepeat, { capture: true });
