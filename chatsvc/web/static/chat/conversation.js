// The open conversation, and all that its user can do in it. A new one gets its session with its first message.

import { randomId } from "../client.js";
import { describe } from "../shared/errors.js";
import { Files } from "../shared/files.js";
import { language, t } from "../shared/language.js";
import { isUnderWay } from "../shared/live-session.js";
import { Request } from "../shared/loading.js";
import { notify } from "../shared/page.js";
import { scrollToEnd } from "../shared/scrolling.js";
import { filesOf } from "../shared/turn-view.js";
import { shownTurns, targetOf } from "./branch.js";
import { Draft } from "./draft.js";
import { hasSession, Outbox, withUnsent } from "./outbox.js";
import { StreamingSession } from "./streaming-session.js";

const CREATE_TIMEOUT_MS = 30_000;

export class Conversation {
  /** Null until it has a session. */
  live = null;
  #controller = new AbortController();
  #creating = null;
  #isNew = false; // it was opened with no session
  #versions = new Request(() => this.client.versionGroups(this.id));
  #versionsReadAt = null;
  #profile = null;

  /**
   * `listeners` gives the `profile` for a new session, and says whether that `offersPerson` and whether a session
   * `isBeingDeleted` by this page. It is told by `onNamed`, `onSession` and `onGone`.
   */
  constructor(account, name, listeners) {
    const isKnown = hasSession(name) || withUnsent(account.drafts).has(name) || (Boolean(name) && !Draft.of(account, name).isEmpty);
    Object.assign(this, { account, listeners, client: account.client, id: hasSession(name) ? name : undefined });
    /** Its session's ID. From its first message until it has one, it has a name of its own, and before that "new". */
    this.name = isKnown ? name : "new";
    this.files = new Files(this.client, "files", this.#controller.signal);
    this.draft = Draft.of(account, this.name);
    const handlers = { deliver: (it) => this.#deliver(it), takeBack: (it, error) => this.#takeBack(it, error) };
    this.outbox = new Outbox(account.drafts, isKnown ? name : "none", handlers);
    this.#isNew = !this.id;
    if (this.id) this.#open();
  }

  close() {
    this.#controller.abort();
    this.live?.close();
  }

  get session() {
    return this.live?.session;
  }

  /** Those that are not superseded, oldest first. */
  get turns() {
    return this.live?.turns ?? [];
  }

  get isWithHuman() {
    return this.session?.handler === "human";
  }

  get running() {
    return this.turns.find((turn) => turn.status === "running");
  }

  /** Whether earlier turns can be edited, regenerated or selected now. */
  get mayChange() {
    return !this.isWithHuman && !this.outbox.messages.length && !this.turns.some(isUnderWay);
  }

  /** The numbers of a turn's versions, oldest first. */
  versionsOf({ number }) {
    return this.#versions.value?.items.find((group) => group.includes(number)) ?? [number];
  }

  /** Sends what is in the message box, once its files are uploaded. If a reply is being written, it is queued behind that. */
  async sendDraft() {
    if (this.draft.isUploading) this.#name();
    if (this.draft.isUploading && !(await this.draft.waitForUploads())) return;
    const { text, files, id } = this.draft.value;
    if (!text.trim() && !files.length) return;
    this.draft.change({ text: "", files: [] });
    this.draft.uploads = [];
    this.#send({ id: id ?? randomId(), text, files });
  }

  /** The turns that a new version of this one would take out of the conversation, beginning with the one that it replaces. */
  displacedBy(turn) {
    const target = targetOf(turn);
    return shownTurns(this.turns).filter((it) => it.number >= target && (it.number !== turn.number || it.number === target));
  }

  /** Sends a new version of a turn. `lastTurn` is where the conversation ended when the user decided on that. */
  sendAgain(turn, text = turn.message, lastTurn = this.turns.at(-1).number) {
    const replaces = targetOf(turn);
    this.#send({ id: randomId(), text, files: filesOf(turn), replaces, last_turn: lastTurn, editOf: text !== turn.message && turn.number });
  }

  /** Sends the message of a turn that failed as a new one, so that the turns after it stay. */
  sendAnew(turn) {
    this.#send({ id: randomId(), text: turn.message, files: filesOf(turn) });
  }

  async discard(message) {
    this.outbox.remove(message);
    if (this.#isNew) await this.#create().catch(() => {}).then(() => this.#removeIfEmpty()); // its session may exist unseen
  }

  /** Goes on with a turn that failed after calling a tool, so that the call is not made again. */
  carryOn(turn) {
    return this.#resume(turn, {});
  }

  /** Gets the rest of a reply that was cut off. */
  continueReply(turn) {
    return this.live.start((options) => this.client.continueReply(this.id, turn.number, options));
  }

  decide(turn, call, approved) {
    return this.#resume(turn, { approvals: [{ id: call.id, approved }] });
  }

  async cancel(turn) {
    this.live.put(await this.client.cancel(this.id, turn.number));
  }

  async select(number) {
    await this.client.select(this.id, number);
    await this.live.reload();
  }

  async rate(turn, rating, comment) {
    this.live.put(await this.client.rate(this.id, turn.number, rating, comment));
  }

  async askForPerson() {
    this.#name();
    await this.#create();
    this.live.setSession(await this.client.handOver(this.id));
  }

  async withdrawRequestForPerson() {
    this.live.setSession(await this.client.withdrawHandover(this.id));
  }

  async leaveContact(contact) {
    this.live.setSession(await this.client.leaveContact(this.id, contact));
  }

  /** A new conversation needs a name before anything is sent, or the next new one would take over its messages. */
  #name() {
    this.#profile ??= this.listeners.profile();
    if (!this.id && !this.name.startsWith("new:")) this.#rename(`new:${randomId()}`);
  }

  #rename(name) {
    const before = this.name;
    this.name = name;
    this.draft.moveTo(name);
    this.outbox.moveTo(name);
    this.listeners.onNamed(this, before);
  }

  #send(message) {
    this.#name();
    this.outbox.add({ ...message, profile: this.#profile });
    scrollToEnd();
  }

  async #deliver({ id, text, files, replaces, last_turn, profile }) {
    await this.#create(profile);
    if (!this.outbox.has({ id })) return; // another view has sent or discarded it in the meantime
    const body = { attachments: files.map((file) => file.file_id), replaces, last_turn, if_busy: "enqueue", message_id: id };
    await this.live.start((options) => this.client.send(this.id, text, { ...body, ...options, idempotencyKey: id }));
  }

  async #takeBack(message, error) {
    const needsPerson = ["budget_exceeded", "quota_exceeded"].includes(error.code) && this.listeners.offersPerson();
    const mayReopen = message.editOf && !this.draft.value.edit;
    if (mayReopen) this.draft.change({ edit: { number: message.editOf, text: message.text } });
    else if (message.editOf || !message.replaces) this.draft.takeBack(message);
    if (message.replaces) this.live.reload();
    else if (this.#isNew) await this.#removeIfEmpty();
    notify(describe(error), { isError: true, offer: needsPerson && [t("Ask for a person"), this.listeners.askForPerson] });
  }

  /** A first message that was refused or discarded leaves no conversation behind. */
  async #removeIfEmpty() {
    const session = this.id && (await this.client.session(this.id).catch(() => null));
    const isEmpty = !this.id || (session?.turn_count === 0 && session.handler === "bot" && !session.needs_follow_up);
    if (!isEmpty || this.outbox.messages.length) return;
    this.#leave({ isExpected: true });
    if (session) await this.client.remove(session.id).catch(() => {});
  }

  #resume(turn, answers) {
    return this.live.start((options) => this.client.resume(this.id, turn.number, { ...answers, ...options }));
  }

  /** Its name is the idempotency key, so every try, in any tab, gets the same session. */
  async #create(profile = this.#profile) {
    if (this.id) return;
    const options = { idempotencyKey: this.name === "new" ? randomId() : this.name, signal: AbortSignal.timeout(CREATE_TIMEOUT_MS) };
    const session = await (this.#creating ??= this.client.createSession({ profile, language: language() }, options).finally(() => (this.#creating = null)));
    if (this.id) return;
    this.id = session.id;
    this.#open();
    this.#rename(this.id);
    this.live.setSession(session);
    this.listeners.onSession(session);
  }

  #open() {
    this.live = new StreamingSession(this.client, this.id, () => this.#changed());
    if (this.#controller.signal.aborted) this.live.close();
  }

  #changed() {
    const { live, draft, outbox } = this;
    if (live.isGone) return this.listeners.isBeingDeleted(this.id) || this.#leave({ isExpected: false });
    if (live.session) this.listeners.onSession(live.session);
    outbox.confirm(live.list.items);
    // An earlier try may have been stored, though the last one was refused.
    if (draft.value.id && live.list.items.some((turn) => turn.message_id === draft.value.id)) draft.change({ text: "", files: [] });
    this.#keepEdit();
    this.#readVersions();
  }

  /** If the turn that is being edited has left the conversation, the new text goes to the message box. */
  #keepEdit() {
    const { edit } = this.draft.value;
    if (!edit || !this.live.list.isLoaded || this.turns.some((turn) => turn.number === edit.number)) return;
    if (this.live.list.cursor && edit.number < this.turns[0]?.number) return;
    this.draft.change({ edit: null });
    this.draft.takeBack({ text: edit.text, files: [] });
  }

  /** Only a conversation whose numbers have gaps can have versions, and they change only when its gaps do. */
  #readVersions() {
    const numbers = [0, ...this.turns.map((turn) => turn.number), (this.session?.turn_count ?? 0) + 1];
    const gaps = numbers.filter((number, index) => index > 0 && number > numbers[index - 1] + 1).join();
    const endedEdits = this.turns.filter((turn) => turn.replaces && turn.finished_at).length;
    if (!this.live.list.isLoaded || !gaps || `${gaps} ${endedEdits}` === this.#versionsReadAt) return;
    this.#versionsReadAt = `${gaps} ${endedEdits}`;
    this.#versions.load().then(() => this.#versions.error && (this.#versionsReadAt = null));
  }

  /** Whatever the user has written goes with them to a new conversation. */
  #leave(how) {
    this.close();
    for (const message of this.outbox.messages.toReversed()) {
      this.outbox.remove(message);
      if (message.editOf || !message.replaces) this.draft.takeBack({ text: message.text, files: [] });
    }
    this.draft.moveTo("new");
    this.listeners.onGone(this, how);
  }
}
