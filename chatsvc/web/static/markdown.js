// Shows replies as Markdown. The service renders them, and a reply that it could not render is shown as plain text.

import { fill, h, iconButton } from "./dom.js";

// The service's limits on one request.
const MAX_TEXTS = 200;
const MAX_CHARS = 200_000;
const TIMEOUT_MS = 10_000;
// If rendering takes longer than this, the reply is shown as plain text in the meantime.
const PATIENCE_MS = 700;
const STREAM_INTERVAL_MS = 100;

// The element that shows each turn's reply, so that HTML which arrives late can be put into it.
const replyElements = new WeakMap();
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

/** Sets `html` on each turn to its rendered reply. If that takes long, it resolves early and carries on. */
export function renderReplies(client, turns) {
  const renderAll = async () => {
    for (const batch of batches(turns.map((turn) => ({ turn, text: jsonAsCode(turn.reply) })))) {
      const rendered = await render(client, batch.map((it) => it.text));
      batch.forEach(({ turn }, index) => {
        turn.html = rendered[index] && toHtml(rendered[index]);
        if (replyElements.has(turn)) showReply(replyElements.get(turn), turn);
      });
    }
  };
  return Promise.race([renderAll(), sleep(PATIENCE_MS)]);
}

/** Renders a reply as it grows. Only its last blocks are sent each time, since the earlier ones no longer change. */
export class StreamRenderer {
  #text = "";
  #busy = false;
  #stopped = false;
  #late = false;
  #finishedHtml = "";
  #finishedLines = 0;

  /** `show` is called with the HTML of the reply so far, or with null. */
  constructor(client, show) {
    Object.assign(this, { client, show });
  }

  async update(text) {
    this.#text = text;
    if (this.#late) this.show(null);
    if (this.#busy) return;
    this.#busy = true;
    for (let shown; shown !== this.#text && !this.#stopped; ) {
      const timer = setTimeout(() => (this.#late = !this.#stopped) && this.show(null), PATIENCE_MS);
      const html = await this.#render((shown = this.#text));
      clearTimeout(timer);
      this.#late = false;
      if (!this.#stopped) this.show(html);
      await sleep(STREAM_INTERVAL_MS);
    }
    this.#busy = false;
  }

  stop() {
    this.#stopped = true;
  }

  async #render(text) {
    const [blocks] = await render(this.client, [text.split(/\r\n?|\n/).slice(this.#finishedLines).join("\n")]);
    if (!blocks) return null;
    // The last block may still join the one before it, as when "2" becomes the list item "2. Next".
    const open = blocks.splice(-2);
    this.#finishedHtml += toHtml(blocks);
    if (blocks.length) this.#finishedLines += open[0].line;
    return this.#finishedHtml + toHtml(open);
  }
}

/** Fills `element` with a turn's reply. */
export function showReply(element, turn) {
  const { reply, html } = turn;
  replyElements.set(turn, element);
  if (!html) return fill(element, reply ? h("p.plain-text", {}, reply) : null);
  element.innerHTML = html;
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

const toHtml = (blocks) => blocks.map((block) => block.html).join("");

/** Resolves to the blocks of each text, or to null for one that could not be rendered. It never rejects. */
async function render(client, texts) {
  const failed = texts.map(() => null);
  if (!texts.some(Boolean) || texts[0].length > MAX_CHARS) return failed;
  const request = client.json("POST", "markdown", { body: { texts }, signal: AbortSignal.timeout(TIMEOUT_MS) });
  return request.then(({ items }) => items).catch(() => failed);
}

function* batches(items) {
  let [batch, chars] = [[], 0];
  for (const item of items) {
    if (batch.length === MAX_TEXTS || (batch.length && chars + item.text.length > MAX_CHARS)) {
      yield batch;
      [batch, chars] = [[], 0];
    }
    batch.push(item);
    chars += item.text.length;
  }
  if (batch.length) yield batch;
}

/** A reply that is a JSON object becomes an indented code block. Any other stays as it is. */
function jsonAsCode(text) {
  // Long numbers would not survive parsing.
  if (!text.startsWith("{") || /\d{16}/.test(text)) return text;
  try {
    return `\`\`\`json\n${JSON.stringify(JSON.parse(text), null, 2)}\n\`\`\``;
  } catch {
    return text;
  }
}
