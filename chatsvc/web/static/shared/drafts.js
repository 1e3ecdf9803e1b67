// What a user has written and the service does not have yet. It is kept in the browser, so that a reload loses nothing.

const PREFIX = "chatsvc.draft ";

/** One user's drafts, each under a name. Tabs that share `storage` share them. */
export class Drafts {
  #unsaved = new Map(); // what the storage had no room for

  constructor(storage, { url, user }) {
    this.storage = storage;
    this.prefix = `${PREFIX}${JSON.stringify([url, user])} `;
  }

  get(name) {
    return this.#unsaved.get(name) ?? JSON.parse(this.storage.getItem(this.prefix + name));
  }

  /** Null removes it. */
  set(name, value) {
    this.#unsaved.delete(name);
    if (value === null) return this.storage.removeItem(this.prefix + name);
    try {
      this.storage.setItem(this.prefix + name, JSON.stringify(value));
    } catch {
      this.#unsaved.set(name, value);
    }
  }

  names(beginning = "") {
    const stored = Object.keys(this.storage).filter((key) => key.startsWith(this.prefix));
    const names = new Set([...stored.map((key) => key.slice(this.prefix.length)), ...this.#unsaved.keys()]);
    return [...names].filter((name) => name.startsWith(beginning));
  }

  moveTo(other) {
    for (const name of this.names()) other.set(name, this.get(name));
    this.clear();
  }

  clear(beginning) {
    for (const name of this.names(beginning)) this.set(name, null);
  }
}
