// A table of sessions or turns. Where there is little room, each of its rows becomes a card.

import { address, linkTo } from "../shared/address.js";
import { h } from "../shared/dom.js";

/** Each column is its title, a function that shows an item, and any class. `placeOf` gives an item's `session` and `turn`. */
export function tableView(columns, items, placeOf) {
  const open = address();
  function row(item) {
    const { session, turn = "" } = placeOf(item);
    const isOpen = session === open.session && (!turn || String(turn) === open.turn);
    const link = (text) => h("a", { href: linkTo({ ...open, session, turn, prompt: null }), "data-place": `${session} ${turn}`, "aria-current": isOpen }, text);
    const cell = ([title, show, kind], index) =>
      h("td", { class: kind, "data-label": index > 0 && title }, h("div", { dir: "auto" }, index > 0 ? show(item) : link(show(item))));
    return h("tr", { key: `${session} ${turn}` }, columns.map(cell));
  }
  const head = h("thead", {}, h("tr", {}, columns.map(([title, , kind]) => h("th", { class: kind }, title))));
  return h("table.results.cards", {}, head, h("tbody", {}, items.map(row)));
}
