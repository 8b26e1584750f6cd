// Text enters the page only as text nodes, so nothing in it is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** Show a dialog's form until `submit(fields)` succeeds or the user cancels. */
export function ask(id, values, submit, problem = "") {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  const alert = form.querySelector(".problem");
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
  alert.textContent = problem;
  form.onreset = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    try {
      await submit(Object.fromEntries(new FormData(form)));
      dialog.close();
    } catch (error) {
      alert.textContent = error.message;
    }
    form.ariaBusy = null;
  };
  dialog.showModal();
  form.querySelector("input")?.select();
  return new Promise((resolve) => (dialog.onclose = resolve));
}
