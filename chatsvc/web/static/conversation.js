// One open session: its turns, the reply that is streaming, and what can be done to them.

import { $, fill, h, iconButton, notify, reporting, submitOnEnter } from "./dom.js";
import { copyButton, renderReplies, showReply, StreamRenderer } from "./markdown.js";
import { showPrompt } from "./prompt-panel.js";
import { turnElement } from "./turn.js";

const PAGE = 20;
const NEAR_PX = 120;

export class Conversation {
  #turns = [];
  #elements = new WeakMap();
  #cursor = null;
  #loading = false;
  #sending = false;

  /** `signal` is aborted when another session is opened. */
  constructor(client, id, { signal, isDeveloper, onChange }) {
    Object.assign(this, { client, id, signal, isDeveloper, onChange });
    $("scroll").addEventListener("scroll", reporting(() => this.#loadEarlier()), { signal });
  }

  get running() {
    return this.#turns.find((turn) => turn.status === "running");
  }

  get busy() {
    return this.#sending || Boolean(this.running);
  }

  async load() {
    this.#cursor = null;
    this.#turns = await this.#page();
    this.#render();
    $("scroll").scrollTop = $("scroll").scrollHeight;
    await this.#loadEarlier();
    if (this.running) reporting(() => this.#resume())();
  }

  /** `onStored` is called once the message is safe with the service. */
  async send(message, { replaces, onStored } = {}) {
    if (this.busy) return;
    this.#sending = true;
    $("alert").replaceChildren();
    this.onChange();
    try {
      await this.#watch(this.client.send(this.id, message, { replaces, signal: this.signal }), onStored);
    } catch (error) {
      if (this.running && !this.signal.aborted) notify(error.message, { kind: "bad", retry: () => this.#resume() });
      else if (error.code === "session_busy") await this.load().then(() => notify("Another window is still being answered."));
      else throw error;
    } finally {
      this.#sending = false;
      if (!this.signal.aborted) this.onChange();
    }
  }

  async stop() {
    if (this.running) await this.client.cancel(this.id, this.running.number);
  }

  #resume() {
    return this.running && this.#watch(this.client.follow(this.id, this.running.number, { signal: this.signal }));
  }

  async #watch(states, onStored) {
    let shown;
    const renderer = new StreamRenderer(this.client, (html) => {
      shown.html = html;
      if (!this.signal.aborted) this.#keepingEndInView(() => showReply(this.#element(shown).querySelector(".reply"), shown));
    });
    for await (const turn of states) {
      this.signal.throwIfAborted();
      if (shown && turn.status === "running") {
        shown.reply = turn.reply;
        renderer.update(turn.reply);
        continue;
      }
      if (!shown) onStored?.();
      if (turn.status !== "running") {
        await renderReplies(this.client, [turn]);
        renderer.stop();
        this.signal.throwIfAborted();
      }
      this.#keepingEndInView(() => this.#put((shown = turn.status === "running" ? { ...turn } : turn)), turn.status === "running");
      this.onChange({ stored: true });
    }
  }

  #put(turn) {
    // A regeneration needs a reply to replace anything. An edit, or the retry of a failed turn, does not.
    const replaced = this.#turns.find((it) => it.number === turn.replaces);
    const needsReply = replaced?.message === turn.message && replaced.status !== "failed";
    const supersedes = turn.replaces && (turn.reply || !needsReply) && ["completed", "cancelled"].includes(turn.status);
    this.#turns = this.#turns.filter((it) => it.number < (supersedes ? turn.replaces : turn.number));
    this.#turns.push(turn);
    this.#render();
  }

  /** Keeps the end in view, unless the reader has scrolled away from it. */
  #keepingEndInView(change, always) {
    const view = $("scroll");
    const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_PX;
    change();
    if (atEnd || always) view.scrollTop = view.scrollHeight;
  }

  async #page() {
    const page = await this.client.turns(this.id, { order: "desc", limit: PAGE, cursor: this.#cursor });
    await renderReplies(this.client, page.items);
    this.signal.throwIfAborted();
    this.#cursor = page.next_cursor;
    return page.items.reverse();
  }

  async #loadEarlier() {
    const view = $("scroll");
    while (this.#cursor && !this.#loading && view.scrollTop < NEAR_PX) {
      this.#loading = true;
      const earlier = await this.#page().finally(() => (this.#loading = false));
      const fromEnd = view.scrollHeight - view.scrollTop;
      this.#turns.unshift(...earlier);
      this.#render();
      view.scrollTop = view.scrollHeight - fromEnd;
    }
  }

  #render() {
    const replacing = this.running?.replaces ?? Infinity;
    const visible = this.#turns.filter((turn) => turn.number < replacing || turn === this.running);
    const wanted = visible.map((turn) => this.#element(turn));
    // Elements that stay are not touched, so that focus and selection survive.
    for (const element of [...$("turns").children]) if (!wanted.includes(element)) element.remove();
    wanted.forEach((element, index) => element.isConnected || $("turns").insertBefore(element, $("turns").children[index] ?? null));
    $("welcome").classList.toggle("past", Boolean(this.#cursor));
    this.onChange();
  }

  #element(turn) {
    if (!this.#elements.has(turn)) this.#elements.set(turn, this.#build(turn));
    return this.#elements.get(turn);
  }

  #build(turn) {
    if (turn.status === "running") return turnElement(turn);
    // An edit that failed has replaced nothing yet, so its retry aims at the same turn.
    const replaces = this.#turns.some((it) => it.number === turn.replaces) || turn.error ? (turn.replaces ?? turn.number) : turn.number;
    const again = () => this.send(turn.message, { replaces });
    const prompt = async () => showPrompt(turn.number, await this.client.prompt(this.id, turn.number));
    return turnElement(turn, {
      retry: again,
      messageTools: iconButton("edit", "Edit", () => this.#edit(turn, replaces), { "data-idle": "" }),
      replyTools: [
        copyButton("Copy", turn.reply),
        this.#thumb(turn, "up", "Good reply"),
        this.#thumb(turn, "down", "Bad reply"),
        turn.message !== "" && iconButton("again", "Regenerate", again, { "data-idle": "", "data-last": "" }),
        this.isDeveloper && !turn.imported && iconButton("prompt", "Show the prompt", prompt),
      ],
    });
  }

  #thumb(turn, rating, label) {
    const toggle = async () => {
      const wanted = turn.feedback?.rating === rating ? null : rating;
      turn.feedback = (await this.client.rate(this.id, turn.number, wanted, turn.feedback?.comment)).feedback;
      for (const thumb of this.#element(turn).querySelectorAll("[data-rating]")) {
        thumb.setAttribute("aria-pressed", thumb.dataset.rating === wanted);
      }
    };
    return iconButton(rating, label, toggle, { "data-rating": rating, "aria-pressed": turn.feedback?.rating === rating });
  }

  #edit(turn, replaces) {
    const asked = this.#element(turn).querySelector(".asked");
    const text = h("textarea", { "aria-label": "Edited message", required: true }, turn.message);
    const close = () => (form.replaceWith(asked), $("message").focus());
    const onsubmit = (event) => (event.preventDefault(), this.send(text.value, { replaces, onStored: close }));
    const onkeydown = (event) => event.key === "Escape" && !event.isComposing && close();
    const form = h("form.editor", { onsubmit, onkeydown });
    const cancel = h("button", { type: "button", onclick: close }, "Cancel");
    asked.replaceWith(fill(form, text, h("div.buttons", {}, cancel, h("button.primary", {}, "Save and send"))));
    submitOnEnter(text);
    text.focus();
    text.selectionStart = text.value.length;
  }
}
