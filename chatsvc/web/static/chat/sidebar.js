// The list of conversations, which is a menu on a phone.

import { address, go, linkTo } from "../shared/address.js";
import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { titleOf } from "../shared/format.js";
import { site } from "../shared/host.js";
import { t } from "../shared/language.js";
import { keyed, PagedList, started } from "../shared/loading.js";
import { focusOn, isNarrow, redraw } from "../shared/page.js";
import { badge, brand, button, icon, iconButton, languageMenu, moreButton, onEscape, progressOf } from "../shared/widgets.js";
import { hasSession, withUnsent } from "./outbox.js";
import { forget, isAwaited, isUnread } from "./unread.js";

const TYPING_PAUSE_MS = 200;
const POLL_MS = 10_000;

export class Sidebar {
  isOpen = false;
  search = "";
  list = null;
  /** The ID of the session that the user is deleting. */
  deleting = null;
  #pause;

  constructor(account) {
    Object.assign(this, { account, client: account.client });
    this.#find();
    // Other tabs may have added or removed some.
    addEventListener("focus", () => this.list.load());
    setInterval(() => this.list.items.some(isAwaited) && this.list.load(), POLL_MS);
  }

  open() {
    this.isOpen = true;
    focusOn("#new");
  }

  close() {
    this.isOpen = false;
    focusOn("#menu");
  }

  type(text) {
    this.search = text;
    clearTimeout(this.#pause);
    this.#pause = setTimeout(() => (this.#find(), redraw()), TYPING_PAUSE_MS);
  }

  /** Takes in a session's new state. One that is not listed is added only if it is newer than those that are. */
  put(session) {
    const { list } = this;
    const isNewest = !this.search.trim() && list.items.every((it) => Date.parse(it.last_active_at) <= Date.parse(session.last_active_at));
    if (isNewest && list.items[0]?.id !== session.id) list.remove(session.id);
    if (isNewest || list.find(session.id)) list.put({ ...list.find(session.id), ...session });
  }

  rename(session) {
    const field = { label: t("Title"), value: session.title ?? "", attributes: { maxlength: 200, required: true, pattern: ".*\\S.*" } };
    const action = async (title) => this.put(await this.client.rename(session.id, title));
    return ask({ title: t("Rename this conversation"), field, confirm: t("Save"), action });
  }

  async remove(session) {
    const saved = (await this.client.memories()).items.filter((it) => it.session_id === session.id).length;
    const warning = saved > 0 ? t("Memories that were saved in it go too: {count}.", { count: saved }) : "";
    const text = `${t("“{title}” cannot be brought back.", { title: titleOf(session) })} ${warning}`;
    const action = () => {
      this.deleting = session.id;
      return this.client.remove(session.id).catch((error) => error.status === 404 || Promise.reject(error));
    };
    const isDeleted = await ask({ title: t("Delete this conversation?"), text, confirm: t("Delete"), isDangerous: true, action });
    this.deleting = null;
    if (!isDeleted) return;
    this.list.remove(session.id);
    forget(session.id);
    for (const kind of ["text", "outbox"]) this.account.drafts.clear(`${kind} ${session.id} `);
    if (address().session === session.id) go({}, { replace: true });
  }

  #find() {
    const q = this.search.trim();
    const fetch = (cursor, signal) => this.client.json("GET", "sessions", { query: { q, cursor }, signal });
    this.list = keyed(this.list, `q=${q}`, () => started(new PagedList(fetch, (session) => session.id)));
  }
}

export function sidebarView(sidebar, account, { currentId, isMenuOpen }) {
  const { list } = sidebar;
  const close = () => isMenuOpen && sidebar.close();
  // A link to the place that is open does not change the address, but must still close the menu.
  const link = (place, attributes, ...children) => h("a", { href: linkTo(place), onclick: close, ...attributes }, children);
  const unsent = withUnsent(account.drafts);
  const item = (session) =>
    h(
      "li",
      { key: session.id },
      link(
        { session: session.id, ...(session.match && { turn: session.match.turn, q: sidebar.search }) },
        { "aria-current": session.id === currentId, dir: "auto" },
        titleOf(session),
        session.match && h("small.excerpt", {}, session.match.excerpt),
      ),
      isUnread(session) && badge(t("new"), "good"),
      session.id !== currentId && unsent.has(session.id) && badge(t("not sent"), "bad"),
      iconButton("edit", t("Rename"), () => sidebar.rename(session)),
      iconButton("trash", t("Delete"), () => sidebar.remove(session)),
    );
  function sessionless(name) {
    const { text, files } = account.drafts.get(account.drafts.names(`outbox ${name} `)[0]);
    return h("li", { key: name }, link({ session: name }, { dir: "auto" }, text || files[0].name), badge(t("not sent"), "bad"));
  }
  const oninput = (event) => sidebar.type(event.target.value);
  return [
    h(
      "nav",
      { id: "sidebar", tabindex: -1, "aria-label": t("Conversations"), hidden: isNarrow() && !isMenuOpen, onkeydown: onEscape(close) },
      h("div.top", {}, brand("p"), isMenuOpen && iconButton("close", t("Close the menu"), close)),
      link({}, { id: "new", class: "button" }, icon("plus"), t("New conversation")),
      h("input", { id: "search", type: "search", placeholder: t("Search"), "aria-label": t("Search"), maxlength: 200, value: sidebar.search, oninput }),
      h(
        "div",
        { id: "sessions", tabindex: -1 },
        h("ul", {}, [...unsent].filter((name) => !hasSession(name) && name !== currentId).map(sessionless), list.items.map(item)),
        progressOf(list),
        moreButton(list),
        list.isLoaded && !list.items.length && h("p.hint", {}, sidebar.search ? t("Nothing matches.") : t("No conversations yet.")),
      ),
      h(
        "footer",
        {},
        link({ view: "data" }, {}, t("Memories and data")),
        !site?.options.language && languageMenu(),
        h("bdi", { id: "user", title: account.user }, account.isGuest ? t("Guest") : account.user),
        account.signOut && button(t("Sign out"), account.signOut, { class: "quiet" }),
      ),
    ),
    isMenuOpen && h("div", { id: "shade", onclick: close }),
  ];
}
