// Data that a view is waiting for. Each object belongs to one query, so an answer can never land in another view.

import { redraw } from "./page.js";

/** One answer. `fetch` is given a signal, which `close` aborts. */
export class Request {
  value = null;
  error = null;
  isLoaded = false;
  #controller = new AbortController();
  #last = Promise.resolve();

  constructor(fetch) {
    this.fetch = fetch;
  }

  get signal() {
    return this.#controller.signal;
  }

  /** Fetches it, or fetches it again. It never rejects. */
  load() {
    return this.inTurn(async () => (this.value = await this.fetch(this.signal)));
  }

  close() {
    this.#controller.abort();
  }

  /** Runs `step` once the steps before it have ended, and records how it went. */
  inTurn(step) {
    this.retry = () => this.inTurn(step);
    const succeed = () => Object.assign(this, { isLoaded: true, error: null });
    return (this.#last = this.#last.then(step).then(succeed, (error) => (this.error = error)).finally(redraw));
  }
}

/** A list that grows a page at a time. `fetch` is given a cursor and a signal, and `keyOf` tells its items apart. */
export class PagedList extends Request {
  items = [];
  cursor = null;

  constructor(fetch, keyOf) {
    super(fetch);
    this.keyOf = keyOf;
  }

  /** Reads it from the start, and at least as far as it was shown before. */
  load() {
    return this.inTurn(async () => {
      let [items, cursor] = [[], null];
      do {
        const page = await this.fetch(cursor, this.signal);
        [items, cursor] = [[...items, ...page.items], page.next_cursor];
      } while (cursor && items.length < this.items.length - this.#added);
      Object.assign(this, { items: this.#distinct(items), cursor });
      this.#added = 0;
    });
  }

  /** Adds the next page. Calls that overlap add the same one, once. */
  more() {
    const { cursor } = this;
    return this.inTurn(async () => {
      if (!cursor || cursor !== this.cursor) return;
      const page = await this.fetch(cursor, this.signal);
      Object.assign(this, { items: this.#distinct([...this.items, ...page.items]), cursor: page.next_cursor });
    });
  }

  find(key) {
    return this.items.find((item) => this.keyOf(item) === key);
  }

  /** Replaces an item, or adds it at the start. */
  put(item) {
    const index = this.items.findIndex((it) => this.keyOf(it) === this.keyOf(item));
    this.items = index < 0 ? [item, ...this.items] : this.items.with(index, item);
    this.#added += index < 0;
  }

  remove(key) {
    this.items = this.items.filter((item) => this.keyOf(item) !== key);
  }

  #added = 0; // items that no page has brought

  #distinct(items) {
    return [...new Map(items.map((item) => [this.keyOf(item), item])).values()];
  }
}

/** `previous` if it has this key. Otherwise that is closed, and `create` makes the next one. With no key there is none. */
export function keyed(previous, key, create) {
  if (previous && previous.key === key) return previous;
  previous?.close();
  return key ? Object.assign(create(), { key }) : null;
}

/** Starts loading a `Request` or a `PagedList`, and returns it. */
export const started = (source) => (source.load(), source);
