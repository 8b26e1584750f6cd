// A chat's messages as list items.

import { element } from "./dom.js";

export function messageItem(role, text) {
  const paragraph = element("p", { dir: "auto" }, text);
  paragraph.dataset.role = role;
  return element("li", { className: `message ${role}` }, element("span", { className: "unseen" }, `${role}:`), paragraph);
}

/** `actions(turn)` gives, by label, what can be done at the end of a turn. */
export function transcriptItems({ messages, turns, parent, forked_at }, actions) {
  // A client may supply replies of its own, and then the messages do not say where turns end.
  const numbered = messages.filter(({ role }) => role === "assistant").length === turns;
  let turn = 0;
  return messages.flatMap((message) => {
    const item = messageItem(message.role, textOf(message));
    if (!numbered || message.role !== "assistant") return [item];
    turn += 1;
    const buttons = Object.entries(actions(turn)).map(([label, onclick]) => element("button", { onclick }, label));
    item.append(element("footer", {}, element("span", {}, `turn ${turn}`), ...buttons));
    const isForkPoint = parent !== null && turn === forked_at;
    return isForkPoint ? [item, element("li", { className: "fork-point" }, `forked from ${parent}`)] : [item];
  });
}

function textOf({ content, tool_calls: calls }) {
  const parts = Array.isArray(content) ? content.map((part) => part.text ?? `[${part.type}]`) : [content];
  for (const { function: call } of calls ?? []) {
    const given = typeof call.arguments === "string" ? call.arguments : JSON.stringify(call.arguments);
    parts.push(`${call.name}(${given})`);
  }
  return parts.filter(Boolean).join("\n");
}
