// Replies as Markdown. HTML stays text, and images are not loaded: their address could carry a conversation away.

import { h, iconButton } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

const markdown = new MarkdownIt({ html: false, breaks: true }).disable("image");
markdown.validateLink = (url) => /^(https?|mailto):/i.test(url);
markdown.core.ruler.push("alignment", ({ tokens }) => {
  // The Content-Security-Policy allows no style attribute.
  for (const token of tokens.filter((it) => it.attrGet("style"))) {
    token.attrs = [["class", token.attrGet("style").replace("text-align:", "align-")]];
  }
});

export function showMarkdown(element, text) {
  element.innerHTML = markdown.render(text);
  for (const link of element.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const block of element.querySelectorAll("pre")) {
    const language = block.firstChild.className.replace("language-", "") || "text";
    const figure = h("figure.code", {}, h("figcaption", {}, language, copyButton("Copy code", block.textContent)));
    block.tabIndex = 0;
    block.replaceWith(figure);
    figure.append(block);
  }
  return element;
}

/** Browsers offer the clipboard only on HTTPS and loopback. */
export const copyButton = (label, text) =>
  navigator.clipboard && iconButton("copy", label, () => navigator.clipboard.writeText(text));
