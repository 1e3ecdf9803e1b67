// Shows where a reply cites its sources, as numbered links. `domain/citations.py` has the same rule.

import { h } from "./dom.js";
import { t } from "./language.js";

const CODE = /```[^]*?(?:```|$)|`[^`\n]*`/g;
const BRACKETS = /[[【]([^[\]【】\n]{1,1000})[\]】]/g;

/** The sources that a turn's texts cite, in the order of their first citation. It works while a reply grows. */
export function citedSources({ parts }) {
  const sources = parts.filter((part) => part.type === "source");
  const texts = sources.length ? parts.filter((part) => part.type === "text" && part.role === "assistant") : [];
  return [...new Set(texts.flatMap(({ text }) => [...text.replace(CODE, "").matchAll(BRACKETS)].flatMap((found) => named(found[1], sources))))];
}

/** Replaces each citation in rendered Markdown, apart from those in code and in links. */
export function linkCitations(element, cited) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (cited.length && walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes.filter((it) => !it.parentElement.closest("code, a, math"))) {
    for (const found of [...node.data.matchAll(BRACKETS)].reverse()) {
      const links = named(found[1], cited).map((source) => linkTo(source, cited.indexOf(source) + 1));
      if (!links.length) continue;
      node.splitText(found.index + found[0].length);
      node.splitText(found.index).replaceWith(...links);
    }
  }
}

/** With `showsAll`, the sources that were given and not cited follow. */
export function sourcesView(turn, cited, { showsAll }) {
  const others = showsAll ? turn.parts.filter((part) => part.type === "source" && !cited.includes(part)) : [];
  const item = (source) => h("li", {}, hasLink(source) ? h("a", { href: source.url, target: "_blank", rel: "noopener noreferrer" }, nameOf(source)) : nameOf(source));
  return [
    cited.length > 0 && h("div.sources", {}, h("span", {}, t("Sources")), h("ol", {}, cited.map(item))),
    others.length > 0 && h("div.sources", {}, h("span", {}, t("Given, and not cited")), h("ul", {}, others.map(item))),
  ];
}

function named(text, sources) {
  const find = (id) => {
    const pages = sources.filter((source) => source.id.startsWith(`${id}#page=`));
    return sources.find((source) => source.id === id) ?? (new Set(pages.map((page) => page.id)).size === 1 ? pages[0] : undefined);
  };
  return find(text) ? [find(text)] : text.split(/[,;，；、]/).map((id) => find(id.trim())).filter(Boolean);
}

const hasLink = ({ url }) => /^https?:/i.test(url);
const nameOf = ({ id, title, page }) => (page ? t("{title}, page {page}", { title: title || id, page }) : title || id);

function linkTo(source, number) {
  const link = hasLink(source) && { href: source.url, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(document.createElement(link ? "a" : "span"), link, { className: "citation", title: nameOf(source), textContent: `[${number}]` });
}
