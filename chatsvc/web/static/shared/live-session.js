// A session and its turns, kept current with whatever happens in it: in this tab, in another, or by staff.

import { watched } from "./connection.js";
import { Files } from "./files.js";
import { PagedList } from "./loading.js";
import { MarkdownCache } from "./markdown.js";
import { redraw } from "./page.js";
import { showTurn } from "./scrolling.js";
import { whileVisible } from "./visibility.js";

// If the events have not begun by then, the turns are read without them.
const PATIENCE_MS = 2000;

export const isUnderWay = (turn) => turn.status === "running" || turn.status === "queued";

export class LiveSession {
  session = null;
  isGone = false;
  /** The turn that the address names. */
  chosenTurn = 0;
  /** The turns that the user has asked to see as they are stored. */
  rawTurns = new Set();

  /**
   * `order` says which end is read first. With `asStaff` it may be any user's session, and superseded turns are listed.
   * `onChange` is called after each change.
   */
  constructor(client, id, { asStaff = false, order, pageSize, onChange }) {
    Object.assign(this, { client, id, asStaff, order, onChange });
    this.path = `${asStaff ? "admin/" : ""}sessions/${encodeURIComponent(id)}`;
    const fetchPage = (cursor, signal) => client.json("GET", `${this.path}/turns`, { query: { order, limit: pageSize, cursor }, signal });
    this.list = new PagedList(fetchPage, (turn) => turn.number);
    this.signal = this.list.signal;
    this.markdown = new MarkdownCache(client, this.signal);
    this.files = new Files(client, asStaff ? `${this.path}/files` : "files", this.signal);
    whileVisible(this.signal, (signal) => this.#listen(signal));
  }

  close() {
    this.list.close();
  }

  /** Brings a turn into view, with the words of a search marked. With no `number`, none is chosen. */
  show(number, search) {
    if (number === this.chosenTurn) return;
    showTurn((this.chosenTurn = number || 0), search);
    this.#readToChosenTurn();
  }

  async #readToChosenTurn() {
    const { list } = this;
    while (this.chosenTurn && !list.find(this.chosenTurn) && list.cursor && !list.error) await list.more();
  }

  /** Those that have been read, oldest first. */
  get turns() {
    return this.list.items.filter((turn) => this.asStaff || !turn.superseded_by).sort((a, b) => a.number - b.number);
  }

  async reload() {
    await this.list.load();
    if (this.list.error?.status === 404) this.isGone = true;
    this.#changed();
    this.#readToChosenTurn();
  }

  setSession(session) {
    this.session = { ...this.session, ...session };
    this.#changed();
  }

  /** Takes in a turn's new state. It may come late, since events and answers travel apart. */
  put(turn) {
    const known = this.list.find(turn.number);
    if (known && isUnderWay(turn) && ["completed", "cancelled"].includes(known.status)) return;
    if (known || this.#isAmongThoseRead(turn)) this.list.put(turn);
    this.#changed();
  }

  #isAmongThoseRead({ number }) {
    return !this.list.cursor || this.list.items.some((it) => (this.order === "desc" ? it.number < number : it.number > number));
  }

  #changed() {
    if (!this.signal.aborted) this.onChange?.();
  }

  async #listen(signal) {
    const impatient = setTimeout(() => this.reload(), PATIENCE_MS);
    try {
      if (this.asStaff) this.setSession(await this.client.json("GET", this.path, { signal }));
      if (this.session?.deleted_at) return await this.reload();
      let isFirst = true;
      for await (const { event, data } of this.client.listen(this.id, { ...watched(signal), asStaff: this.asStaff })) {
        if (event === "session") this.setSession(data);
        else if (event === "turn") this.put(data);
        else if (event === "deleted") this.isGone = true;
        // Whatever changes after the first event has an event of its own, so reading the turns now misses nothing.
        if (isFirst) await (clearTimeout(impatient), this.reload());
        isFirst = false;
        redraw();
      }
    } catch (error) {
      if (error.status === 404) this.isGone = true;
      else if (!signal.aborted) Object.assign(this.list, { error, retry: () => ((this.list.error = null), void this.#listen(signal)) });
    } finally {
      clearTimeout(impatient);
      this.#changed();
      redraw();
    }
  }
}
