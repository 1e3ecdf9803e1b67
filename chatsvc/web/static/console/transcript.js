// The session that is open in the console, and all that staff can do in it.

import { randomId } from "../client.js";
import { ask } from "../shared/dialog.js";
import { wasRefused } from "../shared/errors.js";
import { t } from "../shared/language.js";
import { LiveSession } from "../shared/live-session.js";
import { Request } from "../shared/loading.js";
import { notify } from "../shared/page.js";
import { scrollToEnd } from "../shared/scrolling.js";

const PAGE_SIZE = 200;

export class Transcript extends LiveSession {
  /** The user's saved memories, once staff have asked for them. */
  memories = null;
  /** How many sets of files are on their way to the service. */
  uploading = 0;

  constructor(account, id, order) {
    super(account.client, id, { asStaff: true, order, pageSize: PAGE_SIZE });
    this.account = account;
    this.notes = new Request((signal) => this.client.json("GET", `${this.path}/notes`, { signal }));
    this.signal.addEventListener("abort", () => this.notes.close());
  }

  /** A colleague's note shows only as a change of the session. */
  setSession(session) {
    super.setSession(session);
    this.notes.load();
  }

  /** The reply that is being written. Its `sent` is the part of it that may have been stored, with the idempotency key. */
  get draft() {
    return { text: "", files: [], ...this.account.drafts.get(this.id) };
  }

  /** A change to what may have been stored makes it a new message. */
  write(changes) {
    const { text, files, sent } = { ...this.draft, ...changes };
    const isKept = sent && text.startsWith(sent.text) && sent.attachments.every((id) => files.some((it) => it.file_id === id));
    this.account.drafts.set(this.id, text || files.length ? { text, files, sent: isKept ? sent : null } : null);
  }

  async attach(chosen) {
    this.uploading += 1;
    try {
      for (const file of chosen) {
        const { id, name } = await this.client.upload(file);
        this.write({ files: [...this.draft.files, { file_id: id, name }] });
      }
    } finally {
      this.uploading -= 1;
    }
  }

  /** The reply stays in the box until it is stored. A second try repeats the first exactly, whatever has been added since. */
  async send() {
    if (this.uploading) return notify(t("Wait until the files have been uploaded."));
    const isFirstTry = !this.draft.sent;
    const sent = this.draft.sent ?? { text: this.draft.text, attachments: this.draft.files.map((it) => it.file_id), id: randomId() };
    const { text, attachments, id } = sent;
    if (!text.trim() && !attachments.length) return;
    const headers = { "Idempotency-Key": id };
    await this.#overColleague(async (force) => {
      this.write({ sent });
      const turn = await this.client.json("POST", `${this.path}/messages`, { body: { text, attachments, force }, headers }).catch((error) => {
        if (isFirstTry && wasRefused(error)) this.write({ sent: null });
        throw error;
      });
      this.put(turn);
      const rest = this.draft.text.startsWith(text) ? this.draft.text.slice(text.length) : this.draft.text;
      this.write({ text: rest, files: this.draft.files.filter((it) => !attachments.includes(it.file_id)), sent: null });
      scrollToEnd();
    });
  }

  async addNote(text) {
    await this.client.json("POST", `${this.path}/notes`, { body: { text } });
    await this.notes.load();
  }

  /** `changes` has who is to be its `handler`, its `profile`, or whether it `needs_follow_up`. */
  change(changes) {
    return this.#overColleague(async (force) => this.setSession(await this.client.json("PATCH", this.path, { body: { ...changes, force } })));
  }

  decide(turn, call, approved) {
    const [path, approvals] = [`${this.path}/turns/${turn.number}/resume`, [{ id: call.id, approved }]];
    return this.#overColleague(async (force) => this.put(await this.client.json("POST", path, { body: { approvals, force } })));
  }

  /** If a colleague has the session, `change` is forced only once the user has agreed. */
  async #overColleague(change) {
    try {
      await change(false);
    } catch (error) {
      if (error.code !== "already_assigned") throw error;
      await ask({ title: t("A colleague has this session."), text: t("{name} has this session.", { name: this.session.assignee ?? t("A colleague") }), confirm: t("Go ahead"), action: () => change(true) });
    }
  }
}
