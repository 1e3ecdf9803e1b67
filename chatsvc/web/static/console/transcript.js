// The session that is open in the console, and all that staff can do in it.

import { randomId } from "../client.js";
import { ask } from "../shared/dialog.js";
import { $ } from "../shared/dom.js";
import { describe } from "../shared/errors.js";
import { t } from "../shared/language.js";
import { LiveSession } from "../shared/live-session.js";
import { scrollToEnd } from "../shared/scrolling.js";

const PAGE_SIZE = 200;

export class Transcript extends LiveSession {
  /** The turn that the address names. */
  chosenTurn = 0;
  /** The user's saved memories, once staff have asked for them. */
  memories = null;
  #hasScrolled = false;

  constructor(account, id, order) {
    super(account.client, id, { asStaff: true, order, pageSize: PAGE_SIZE });
    Object.assign(this, { account, onChange: () => this.#scrollToChosenTurn() });
  }

  show(number) {
    [this.chosenTurn, this.#hasScrolled] = [number, false];
    this.#scrollToChosenTurn();
  }

  /** The reply that is being written. Its `sent` is the start of it that may have been stored, with the idempotency key. */
  get draft() {
    return this.account.drafts.get(this.id) ?? { text: "" };
  }

  write(text, sent = this.draft.sent) {
    this.account.drafts.set(this.id, text ? { text, sent: sent && text.startsWith(sent.text) ? sent : null } : null);
  }

  /** The text stays in the box until it is stored. A second try repeats the first exactly, whatever has been added since. */
  async send() {
    const { text, id } = this.draft.sent ?? { text: this.draft.text, id: randomId() };
    if (!text.trim()) return;
    const headers = { "Idempotency-Key": id };
    await this.#overColleague(async (force) => {
      this.write(this.draft.text, { text, id });
      const turn = await this.client.json("POST", `${this.path}/messages`, { body: { text, force }, headers }).catch((error) => {
        if (error.status >= 400 && error.status < 500) this.write(this.draft.text, null);
        throw error;
      });
      this.put(turn);
      if (this.draft.text.startsWith(text)) this.write(this.draft.text.slice(text.length), null);
      scrollToEnd();
    });
  }

  /** "human" takes the session over, and "bot" hands it back. */
  setHandler(handler) {
    return this.#overColleague(async (force) => this.setSession(await this.client.json("PATCH", this.path, { body: { handler, force } })));
  }

  async decide(turn, call, approved) {
    const body = { approvals: [{ id: call.id, approved }] };
    this.put(await this.client.json("POST", `${this.path}/turns/${turn.number}/resume`, { body }));
  }

  /** Resolves to the counts of what was erased: this session, or else all that its user has. */
  erase({ wholeUser }) {
    return wholeUser ? this.client.json("DELETE", "admin/users", { query: { user: this.session.user } }) : this.client.json("DELETE", this.path);
  }

  /** If a colleague has the session, `change` is forced only once the user has agreed. */
  async #overColleague(change) {
    try {
      await change(false);
    } catch (error) {
      if (error.code !== "already_assigned") throw error;
      await ask({ title: t("A colleague has this session."), text: describe(error), confirm: t("Go ahead"), action: () => change(true) });
    }
  }

  async #scrollToChosenTurn() {
    const { list, chosenTurn } = this;
    if (!chosenTurn || this.#hasScrolled || !list.isLoaded) return;
    this.#hasScrolled = true;
    while (!list.find(chosenTurn) && list.cursor && !list.error) await list.more();
    requestAnimationFrame(() => !this.signal.aborted && chosenTurn === this.chosenTurn && $(`turn-${chosenTurn}`)?.scrollIntoView());
  }
}
