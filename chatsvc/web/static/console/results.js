// The sessions or the turns that the filters select, and their export.

import { h } from "../shared/dom.js";
import { count, statusName, titleOf, when } from "../shared/format.js";
import { t } from "../shared/language.js";
import { PagedList, started } from "../shared/loading.js";
import { notify } from "../shared/page.js";
import { filesOf, isFromStaff } from "../shared/turn-view.js";
import { badge, button, moreButton, progressOf, saveFile } from "../shared/widgets.js";
import { tableView } from "./table.js";

const EXCERPT_CHARS = 140;

export function resultsFor({ client }, kind, query) {
  const placeOf = (item) => (kind === "turns" ? { session: item.session_id, turn: item.number } : { session: item.id, turn: item.match?.turn });
  const fetch = (cursor, signal) => client.json("GET", `admin/${kind}`, { query: { ...query, cursor }, signal });
  return started(Object.assign(new PagedList(fetch, (item) => item.id ?? JSON.stringify(placeOf(item))), { kind, query, placeOf }));
}

export function resultsView(list, { client, timezone }) {
  const columns = (list.kind === "turns" ? turnColumns : sessionColumns)(timezone, list.query.q ?? "");
  // The export takes the list's own query, so it cannot differ from what is shown.
  async function download(format) {
    notify(t("Preparing the export…"));
    const response = await client.request("GET", "admin/export", { query: { ...list.query, format } });
    const cutOff = Object.assign(new Error(t("The export was cut off, so nothing was saved.")), { status: 0 });
    saveFile(await response.blob().catch(() => Promise.reject(cutOff)), `chatsvc.${format}`);
    notify();
  }
  return [
    list.items.length > 0 && [
      h("div.buttons.exports", {}, button(t("Export turns (CSV)"), () => download("csv")), button(t("Export whole sessions (JSONL)"), () => download("jsonl"))),
      tableView(columns, list.items, list.placeOf),
    ],
    list.isLoaded && !list.items.length && h("p.hint", {}, t("Nothing matches.")),
    progressOf(list),
    moreButton(list),
  ];
}

export const sessionBadges = ({ deleted_at, status, handler, needs_follow_up }) => [
  badge(statusName(deleted_at ? "deleted" : status), !deleted_at && status === "active" && "good"),
  handler === "human" && badge(t("with a person")),
  handler === "bot" && needs_follow_up && badge(t("to follow up"), "bad"),
];

export const turnBadges = (turn) => [
  turn.status !== "completed" && badge(statusName(turn.status), turn.error && "bad"),
  turn.finish_reason === "length" && badge(t("cut off")),
  turn.imported && badge(t("imported")),
  turn.superseded_by && badge(t("superseded by {superseded_by}", turn)),
  turn.feedback?.rating === "up" && badge(t("rated up"), "good"),
  turn.feedback?.rating === "down" && badge(t("rated down"), "bad"),
];

const sessionColumns = (timezone) => [
  [t("Title"), (it) => [titleOf(it), it.match && h("small.excerpt", {}, it.match.excerpt)], "text"],
  [t("User"), (it) => it.user],
  [t("Profile"), (it) => it.profile],
  [t("Status"), sessionBadges, "narrow"],
  [t("Turns"), (it) => count(it.turn_count)],
  [t("Created"), (it) => when(it.created_at, timezone), "time"],
  [t("Last active"), (it) => when(it.last_active_at, timezone), "time"],
];

const turnColumns = (timezone, search) => [
  [t("Message"), (it) => excerpt(it.message.trim(), search) || filesOf(it)[0]?.name || (isFromStaff(it) ? t("(from staff)") : t("(no message)")), "text"],
  [t("Reply"), (it) => excerpt(it.reply, search), "text"],
  [t("Comment"), (it) => it.feedback?.comment],
  [t("User"), (it) => it.user],
  [t("Status"), turnBadges, "narrow"],
  [t("Created"), (it) => when(it.created_at, timezone), "time"],
];

/** The part of a text around the first word of the search. */
function excerpt(text, search) {
  const found = text.toLowerCase().indexOf(search.toLowerCase().split(" ")[0]);
  const start = found > EXCERPT_CHARS / 4 ? found - 20 : 0;
  const end = start + EXCERPT_CHARS;
  return `${start ? "…" : ""}${text.slice(start, end)}${end < text.length ? "…" : ""}`;
}
