// The console: filters, and the sessions, turns or statistics that they select.

import { statsView } from "./charts.js";
import { $, count, fill, h, latestOnly, pager, reporting, when } from "./dom.js";
import { fragment, signIn } from "./sign-in.js";
import { badge, badges, hideTranscript, showTranscript } from "./transcript.js";

const EXCERPT_CHARS = 140;

// This token can read everyone's conversations, so it is kept only for as long as the tab is open.
const { client, may } = await signIn({
  storage: sessionStorage,
  key: "chatsvc.admin-token",
  hint: "Paste a reviewer's or an admin's token. The command “chatsvc token NAME --scope admin” prints one.",
});
const nextSignal = latestOnly();
const filters = () => Object.fromEntries(new FormData($("filters")));
const link = (place, text) => h("a", { href: `#${new URLSearchParams(place)}` }, text);

const LISTS = {
  sessions: {
    Title: (it) => link({ session: it.id }, it.title || "Untitled"),
    User: (it) => it.user,
    Profile: (it) => it.profile,
    Status: (it) => badge(it.deleted_at ? "deleted" : it.status, it.status === "active" ? "good" : "plain"),
    Turns: (it) => count(it.turn_count),
    Created: (it) => when(it.created_at),
  },
  turns: {
    Message: (it) => link({ session: it.session_id, turn: it.number }, excerpt(it.message)),
    Reply: (it) => excerpt(it.reply),
    User: (it) => it.user,
    State: badges,
    Created: (it) => when(it.created_at),
  },
};

/** The part of a text around the first word of the search. */
function excerpt(text) {
  const found = text.toLowerCase().indexOf(filters().q.trim().toLowerCase().split(" ")[0]);
  const start = found > EXCERPT_CHARS / 2 ? found - 20 : 0;
  const end = start + EXCERPT_CHARS;
  return `${start ? "…" : ""}${text.slice(start, end)}${end < text.length ? "…" : ""}`;
}

async function search() {
  const signal = nextSignal();
  const view = $("views").elements.view.value;
  $("grouping").hidden = view !== "stats";
  if (view !== "stats") return showList(view, filters(), signal);
  fill($("results"), statsView(await client.json("GET", "admin/stats", { query: { ...filters(), by: $("by").value }, signal })));
}

async function showList(kind, query, signal) {
  const rows = h("tbody");
  const cells = (item) => Object.values(LISTS[kind]).map((show) => h("td", {}, show(item)));
  const { load, more } = pager(
    (cursor) => client.json("GET", `admin/${kind}`, { query: { ...query, cursor }, signal }),
    (items) => rows.append(...items.map((item) => h("tr", {}, cells(item)))),
  );

  await load();
  const head = h("thead", {}, h("tr", {}, Object.keys(LISTS[kind]).map((name) => h("th", {}, name))));
  fill($("results"), rows.children.length ? [h("table.results", {}, head, rows), more] : h("p.hint", {}, "Nothing matches."));
}

async function download(format) {
  const response = await client.request("GET", "admin/export", { query: { ...filters(), format } });
  const url = URL.createObjectURL(await response.blob());
  h("a", { href: url, download: `chatsvc.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

function route() {
  const id = fragment().get("session");
  const onErased = () => ((location.hash = ""), search());
  return id ? showTranscript(client, id, { number: Number(fragment().get("turn")), mayErase: may("admin"), onErased }) : hideTranscript();
}

$("filters").addEventListener("submit", reporting((event) => (event.preventDefault(), search())));
$("filters").addEventListener("change", reporting((event) => event.target.tagName === "SELECT" && search()));
$("views").addEventListener("change", reporting(search));
for (const format of ["csv", "jsonl"]) $(format).addEventListener("click", reporting(() => download(format)));
addEventListener("hashchange", reporting(route));
await reporting(() => Promise.all([search(), route()]))();
