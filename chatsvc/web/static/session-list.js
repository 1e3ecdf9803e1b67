// The chat page's list of sessions.

import { $, ask, fill, h, iconButton, latestOnly, reporting } from "./dom.js";

const TYPING_PAUSE_MS = 200;

export class SessionList {
  #sessions = [];
  #cursor = null;
  #current = null;
  #signal = latestOnly();

  constructor(client, { onRenamed, onRemoved }) {
    Object.assign(this, { client, onRenamed, onRemoved });
    let pause;
    const search = (event) => {
      clearTimeout(pause);
      if (!event.isComposing) pause = setTimeout(reporting(() => this.load()), TYPING_PAUSE_MS);
    };
    for (const name of ["input", "compositionend"]) $("search").addEventListener(name, search);
  }

  async load(cursor) {
    const signal = this.#signal();
    const page = await this.client.sessions({ q: $("search").value.trim(), cursor });
    signal.throwIfAborted();
    this.#sessions = [...(cursor ? this.#sessions : []), ...page.items];
    this.#cursor = page.next_cursor;
    this.mark(this.#current);
  }

  mark(id) {
    this.#current = id;
    const more = this.#cursor && h("li", {}, h("button.quiet", { onclick: () => this.load(this.#cursor) }, "Show more"));
    const none = !this.#sessions.length && h("li.hint", {}, $("search").value ? "Nothing matches." : "No conversations yet.");
    fill($("sessions"), this.#sessions.map((session) => this.#item(session)), more, none);
  }

  #item(session) {
    return h(
      "li",
      {},
      h("a", { href: `#session=${session.id}`, "aria-current": session.id === this.#current }, session.title || "Untitled"),
      iconButton("edit", "Rename", () => this.#rename(session)),
      iconButton("trash", "Delete", () => this.#remove(session)),
    );
  }

  async #rename(session) {
    const field = { label: "Title", attributes: { value: session.title, maxlength: 200, required: true } };
    const title = await ask({ title: "Rename this conversation", field, confirm: "Save" });
    if (title === null) return;
    this.onRenamed(await this.client.rename(session.id, title));
    await this.load();
  }

  async #remove(session) {
    const text = `“${session.title || "Untitled"}” cannot be brought back.`;
    if (!(await ask({ title: "Delete this conversation?", text, confirm: "Delete", danger: true }))) return;
    await this.client.remove(session.id);
    this.onRemoved(session);
    await this.load();
  }
}
