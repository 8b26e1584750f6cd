// A reply's Markdown. HTML in it stays text, and nothing in it loads until a link is clicked.

import { element } from "./dom.js";
import MarkdownIt from "./markdown-it.esm.min.mjs";

// A short text can spell a huge table, or repeat a long link. Past these it is shown as written.
const MOST_TOKENS = 50_000;
const MOST_CHARACTERS = 1_000_000;

const parser = new MarkdownIt({ html: false, breaks: true });
const { rules } = parser.renderer;

parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.block.ruler.before("table", "limit", ({ tokens }) => {
  if (tokens.length > MOST_TOKENS) throw new RangeError();
});

function link(url) {
  const address = parser.utils.escapeHtml(url);
  return `<a href="${address}" title="${address}" target="_blank" rel="noopener noreferrer">`;
}

rules.link_open = (tokens, index) => link(tokens[index].attrGet("href"));
rules.image = (tokens, index) =>
  `${link(tokens[index].attrGet("src"))}[image] ${parser.utils.escapeHtml(tokens[index].content)}</a>`;
// The content policy forbids the style attribute that would align a column.
rules.th_open = rules.td_open = (tokens, index) =>
  `<${tokens[index].tag} class="${tokens[index].attrGet("style")?.replace("text-align:", "") ?? ""}">`;

export function showMarkdown(node, text) {
  if (node.source === text) return;
  node.source = text;
  try {
    const html = parser.render(text);
    if (html.length > MOST_CHARACTERS) throw new RangeError();
    node.innerHTML = html;
  } catch {
    node.replaceChildren(element("p", { className: "plain" }, text));
  }
}
