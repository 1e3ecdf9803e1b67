// Messages that have been sent, and that the service has not confirmed.
//
// Each has an ID, which is its idempotency key on every try, so it is stored once. The ID is also its turn's `message_id`,
// by which it is recognised if only the answer was lost. It is kept in the browser until then.

import { wasRefused } from "../shared/errors.js";
import { redraw } from "../shared/page.js";

/** The names of the conversations that have such messages. One with no session yet has a name that begins with "new". */
export const withUnsent = (drafts) => new Set(drafts.names("outbox ").map((name) => name.split(" ")[1]));

export const hasSession = (name) => Boolean(name) && !/^new(:|$)/.test(name);

export class Outbox {
  isSending = false;
  /** Why the first message is not being sent, if this tab has tried. */
  error = null;

  /**
   * `name` is the conversation's. `deliver` resolves once a message is stored, and `takeBack` is given one
   * that was refused, with the error.
   */
  constructor(drafts, name, { deliver, takeBack }) {
    Object.assign(this, { drafts, name, deliver, takeBack });
  }

  /**
   * Oldest first. Each has an `id`, a `text` and `files`, and an edit also has `replaces` and `last_turn`.
   * They are read from the browser's storage each time, since another tab may have sent or discarded some.
   */
  get messages() {
    const stored = this.drafts.names(`outbox ${this.name} `).map((it) => this.drafts.get(it));
    return stored.filter(Boolean).sort((a, b) => a.sentAt - b.sentAt);
  }

  has({ id }) {
    return this.messages.some((it) => it.id === id);
  }

  add(message) {
    this.#keep(message, { ...message, sentAt: Math.max(Date.now(), (this.messages.at(-1)?.sentAt ?? 0) + 1) });
    this.sendAll();
  }

  remove(message) {
    this.#keep(message, null);
  }

  /** Forgets the messages that are among these turns. */
  confirm(turns) {
    for (const message of this.messages) if (turns.some((turn) => turn.message_id === message.id)) this.remove(message);
  }

  moveTo(name) {
    const { messages } = this;
    for (const message of messages) this.#keep(message, null);
    this.name = name;
    for (const message of messages) this.#keep(message, message);
  }

  /** Sends them in order. It goes on when the user opens another conversation, and stops at one whose fate is unknown. */
  async sendAll() {
    if (this.isSending) return;
    [this.isSending, this.error] = [true, null];
    for (let message; !this.error && (message = this.messages[0]); redraw()) {
      try {
        await this.deliver(message);
        this.remove(message);
      } catch (error) {
        if (!this.has(message)) continue;
        if (!wasRefused(error)) this.error = error;
        else {
          this.remove(message);
          // Its ID is kept for the next try, in case an earlier one was stored, unless the ID may be what was refused.
          this.takeBack(error.code === "invalid_request" ? { ...message, id: null } : message, error);
        }
      }
    }
    this.isSending = false;
    redraw();
  }

  #keep({ id }, value) {
    this.drafts.set(`outbox ${this.name} ${id}`, value);
  }
}
