// The knowledge collections, each with its documents. Those are fetched when it is opened.

import { h } from "../shared/dom.js";
import { count, when } from "../shared/format.js";
import { t } from "../shared/language.js";
import { PagedList, started } from "../shared/loading.js";
import { moreButton, progressOf } from "../shared/widgets.js";

export function collectionsFor({ client }) {
  const fetch = (_, signal) => client.json("GET", "admin/knowledge", { signal });
  return started(Object.assign(new PagedList(fetch, (it) => it.name), { documents: new Map() }));
}

export function knowledgeView(list, account) {
  const empty = h("p.hint", {}, t("There is no collection yet. The command “chatsvc knowledge sync NAME FOLDER” makes one."));
  return [progressOf(list), list.isLoaded && (list.items.length ? list.items.map((it) => collectionView(it, list, account)) : empty)];
}

function collectionView({ name, documents: total, profiles }, list, { client, timezone }) {
  const fetch = (cursor, signal) => client.json("GET", `admin/knowledge/${encodeURIComponent(name)}/documents`, { query: { cursor }, signal });
  const ontoggle = (event) => event.target.open && list.documents.set(name, started(new PagedList(fetch, (it) => it.id)));
  const use = profiles.length ? t("Used by {profiles}", { profiles: profiles.join(", ") }) : t("No profile uses it");
  const documents = list.documents.get(name);
  return h(
    "details.collection",
    { key: name, ontoggle },
    h("summary", {}, h("strong", {}, name), h("span.hint", {}, ` · ${t("Documents: {count}", { count: count(total) })} · ${use}`)),
    documents && [documents.items.length > 0 && documentsView(documents.items, timezone), progressOf(documents), moreButton(documents)],
  );
}

function documentsView(items, timezone) {
  const titleOf = ({ id, title, url }) => (url ? h("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, title || id) : title || id);
  const columns = [
    [t("Title"), titleOf],
    ["ID", (it) => it.id],
    [t("Updated"), (it) => when(it.updated_at, timezone)],
    [t("Warnings"), (it) => it.warnings.join(" ")],
  ];
  const cell = (item, [title, show], index) => h("td", { "data-label": index > 0 && title }, h("div", { dir: "auto" }, show(item)));
  const row = (item) => h("tr", { key: item.id }, columns.map((column, index) => cell(item, column, index)));
  return h("table.results.cards", {}, h("thead", {}, h("tr", {}, columns.map(([title]) => h("th", {}, title)))), h("tbody", {}, items.map(row)));
}
