// What is in one conversation's message box: its text, its files, and any edit of an earlier message.

import { bytes } from "../shared/format.js";
import { describe } from "../shared/errors.js";
import { t } from "../shared/language.js";
import { redraw } from "../shared/page.js";

const EMPTY = { text: "", files: [], edit: null, id: null };

const drafts = new Map();

export class Draft {
  /** There is one for each name, so that its uploads go on while the user is in another conversation. */
  static of(account, name) {
    if (!drafts.has(name)) drafts.set(name, new Draft(account, name));
    return drafts.get(name);
  }

  /** Whether it is to be sent once its files have been uploaded. */
  isWaiting = false;

  /** Files on their way to the service, or refused by it. Each has a `name`, and an `error` once it has failed. */
  uploads = [];

  /** The files whose encoding was guessed, by their IDs, so that they can be sent again. */
  guessed = new Map();

  /** `name` is the conversation's. */
  constructor(account, name) {
    Object.assign(this, { account, name });
  }

  /** It is read from the browser's storage each time, since another tab may have changed it. */
  get value() {
    return this.account.drafts.get(`text ${this.name} `) ?? EMPTY;
  }

  get isEmpty() {
    return this.value === EMPTY && !this.uploads.length;
  }

  get isUploading() {
    return this.uploads.some((upload) => !upload.error);
  }

  /** `id` is that of a message that came back. Any other change makes it a new message. */
  change(changes) {
    const value = { ...this.value, id: null, ...changes };
    this.account.drafts.set(`text ${this.name} `, value.text || value.files.length || value.edit ? value : null);
  }

  /** Puts a message that was not stored back into the box, before whatever has been written since. */
  takeBack({ text, files, id }) {
    const now = this.value;
    const others = now.files.filter((file) => !files.some((it) => it.file_id === file.file_id));
    this.change({ text: [text, now.text].filter(Boolean).join("\n\n"), files: [...files, ...others], id: now.text || others.length ? null : id });
  }

  /** Makes it another conversation's, with whatever that one's draft has already. */
  moveTo(name) {
    const { text, files, edit } = this.value;
    this.change(EMPTY);
    if (drafts.get(this.name) === this) drafts.delete(this.name);
    drafts.set((this.name = name), this);
    this.takeBack({ text: [text, edit?.text].filter(Boolean).join("\n\n"), files });
  }

  /** Resolves to whether all of them were accepted. */
  async waitForUploads() {
    if (this.isWaiting) return false;
    this.isWaiting = true;
    while (this.isUploading) await Promise.all(this.uploads.map((it) => it.ended));
    this.isWaiting = false;
    return !this.uploads.length;
  }

  attach(files) {
    this.uploads = this.uploads.filter((upload) => !upload.error);
    for (const file of files) {
      const upload = { name: file.name, error: null, controller: new AbortController() };
      upload.ended = this.#upload(file, upload);
    }
  }

  detach({ file_id }) {
    this.change({ files: this.value.files.filter((file) => file.file_id !== file_id) });
    // This only frees the user's room sooner: a file that no message uses expires by itself.
    this.account.client.removeFile(file_id).catch(() => {});
  }

  /** Has a text read again, in another encoding. The first reading stays if that fails. */
  async reread(attached, charset) {
    const file = this.guessed.get(attached.file_id);
    const { id, warnings } = await this.account.client.upload(file, { charset });
    this.guessed.set(id, file);
    this.change({ files: this.value.files.map((it) => (it.file_id === attached.file_id ? { ...it, file_id: id, warnings, charset, isCharsetChosen: true } : it)) });
    this.account.client.removeFile(attached.file_id).catch(() => {});
  }

  dismiss(upload) {
    upload.controller.abort();
    this.uploads = this.uploads.filter((it) => it !== upload);
  }

  async #upload(file, upload) {
    const { client, limits } = this.account;
    const taken = this.value.files.length + this.uploads.filter((it) => !it.error).length;
    this.uploads.push(upload);
    try {
      if (taken >= limits.attachments) throw new Error(t("A message can have at most {count} files.", { count: limits.attachments }));
      if (file.size > limits.file_bytes) throw new Error(t("It is larger than the limit of {size}.", { size: bytes(limits.file_bytes) }));
      const { id, name, media_type, warnings, guessed_charset } = await client.upload(file, { signal: upload.controller.signal });
      if (guessed_charset) this.guessed.set(id, file);
      this.change({ files: [...this.value.files, { file_id: id, name, media_type, warnings, charset: guessed_charset }] });
      this.dismiss(upload);
    } catch (error) {
      upload.error = describe(error);
    }
    redraw();
  }
}
