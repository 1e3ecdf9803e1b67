// Shows replies as Markdown. The service renders them, and a text that it has not rendered is shown as it was written.

import { linkCitations } from "./citations.js";
import { h } from "./dom.js";
import { language, t } from "./language.js";
import { drawInto, redraw } from "./page.js";
import { copyButton } from "./widgets.js";

// The service's limits on one request.
const MAX_TEXTS = 200;
const MAX_CHARS = 200_000;
const TIMEOUT_MS = 10_000;
// If rendering takes longer than this, a growing text is shown plain in the meantime.
const PATIENCE_MS = 700;
const INTERVAL_MS = 100;
const RETRY_MS = 5000;

const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

/** One text, and as much of it as has been rendered. */
class Entry {
  text = "";
  isGrowing = false;
  blocks = null; // the HTML of each
  rendered = null; // the text and `isGrowing` that `blocks` are for
  #finished = { text: "", blocks: [] };

  get isDue() {
    return this.text.length <= MAX_CHARS && (this.rendered?.text !== this.text || this.rendered.isGrowing !== this.isGrowing);
  }

  /** The text to send, and a function that takes its blocks. While it grows, the blocks that are finished are not sent again. */
  request() {
    const { text, isGrowing } = this;
    if (!isGrowing || !text.startsWith(this.#finished.text)) this.#finished = { text: "", blocks: [] };
    const rest = text.slice(this.#finished.text.length);
    const toHtml = (blocks) => blocks.map((block) => block.html);
    const take = (blocks) => {
      this.rendered = { text, isGrowing };
      this.blocks = blocks && [...this.#finished.blocks, ...toHtml(blocks)];
      // The last block may still join the one before it, as when "2" becomes the list item "2. Next".
      if (!(blocks?.length > 2)) return;
      this.#finished.text += rest.split(/(?<=\n|\r(?!\n))/).slice(0, blocks.at(-2).line).join("");
      this.#finished.blocks.push(...toHtml(blocks.slice(0, -2)));
    };
    return { text: rest, take };
  }
}

/** The rendered texts of one session. Showing a text is what has it rendered. */
export class MarkdownCache {
  #entries = new Map();
  #isBusy = false;
  #isLate = false;

  constructor(client, signal) {
    Object.assign(this, { client, signal });
  }

  /** `key` names the text, which may grow from one call to the next. `cited` are the sources that its turn cites. */
  view(key, text, { isGrowing, cited }) {
    if (!this.#entries.has(key)) this.#entries.set(key, new Entry());
    const entry = Object.assign(this.#entries.get(key), { text, isGrowing });
    if (entry.isDue && !this.#isBusy) this.#renderAll();
    const { blocks, isDue } = entry;
    if (blocks === null || text.length > MAX_CHARS || (isDue && this.#isLate)) {
      return h("div.markdown", { key: `${key} plain`, dir: "auto", class: isDue && !this.#isLate && "pending" }, h("p.plain-text", {}, text));
    }
    const versions = blocks.map((html) => language() + (/[[【]/.test(html) ? cited.map((it) => it.id) : "") + html);
    return h("div.markdown", { key, dir: "auto", version: versions.join(""), draw: (element) => update(element, blocks, versions, cited) });
  }

  async #renderAll() {
    this.#isBusy = true;
    await null; // the rest of the view is drawn first, so that one request takes all of its texts
    for (let batch; (batch = this.#nextBatch()).length && !this.signal.aborted; ) {
      const impatient = setTimeout(() => ((this.#isLate = true), redraw()), PATIENCE_MS);
      const options = { body: { texts: batch.map((it) => it.text) }, signal: AbortSignal.timeout(TIMEOUT_MS) };
      const answer = await this.client.json("POST", "markdown", options).catch(() => null);
      clearTimeout(impatient);
      answer?.items.forEach((blocks, index) => batch[index].take(blocks));
      this.#isLate = !answer;
      redraw();
      await sleep(answer ? INTERVAL_MS : RETRY_MS);
    }
    this.#isBusy = false;
  }

  #nextBatch() {
    const due = [...this.#entries.values()].filter((entry) => entry.isDue).reverse().slice(0, MAX_TEXTS);
    let chars = 0;
    return due.map((entry) => entry.request()).filter(({ text }) => (chars += text.length) <= MAX_CHARS);
  }
}

const drawn = new WeakMap(); // for each text's element, the version and the nodes of each block

/** The blocks before the first one that has changed are left alone, so that text in them can be selected and copied. */
function update(element, blocks, versions, cited) {
  const before = drawn.get(element) ?? [];
  const changed = before.findIndex((it, index) => it.version !== versions[index]);
  for (const { nodes } of changed < 0 ? [] : before.splice(changed)) for (const node of nodes) node.remove();
  for (let index = before.length; index < blocks.length; index++) {
    const block = document.createElement("div");
    fill(block, blocks[index]);
    linkCitations(block, cited);
    before.push({ version: versions[index], nodes: [...block.childNodes] });
    element.append(...block.childNodes);
  }
  drawn.set(element, before);
}

/** This is the only place where a page takes HTML. The service has escaped all that the model wrote. */
function fill(element, html) {
  element.innerHTML = html;
  // What can scroll sideways must be within the keyboard's reach.
  for (const wide of element.querySelectorAll("pre, table, math[display=block]")) wide.setAttribute("tabindex", 0);
  for (const block of element.querySelectorAll("pre")) {
    const figure = Object.assign(document.createElement("figure"), { className: "code" });
    const name = block.firstChild.className.replace("language-", "");
    drawInto(figure, h("figcaption", {}, h("span", {}, name), copyButton(t("Copy code"), block.textContent)));
    block.replaceWith(figure);
    figure.append(block);
  }
}
