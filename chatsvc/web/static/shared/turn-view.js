// One turn, as both pages show it.

import { h } from "./dom.js";
import { describe, describeNotice } from "./errors.js";
import { t } from "./language.js";
import { replyView } from "./parts-view.js";
import { iconButton, noticeBox } from "./widgets.js";

export const filesOf = (turn) => turn.parts.filter((part) => part.type === "file" && part.role === "user");
export const hasCalls = (turn) => turn.parts.some((part) => part.type === "tool_call");
export const isFromStaff = (turn) => turn.parts.some((part) => part.role === "agent");
export const isNotice = (turn) => turn.parts.some((part) => part.role === "service");

/** Each page brings its own controls. `asked` takes the place of the message, and `remedies` go beside a problem. */
export function turnView(live, turn, { head, asked, messageTools, replyTools, remedies, problem = problemOf(turn), ...options }) {
  const { number, status } = turn;
  const state = `${status}${turn.superseded_by ? " superseded" : ""}`;
  return h(
    "article.turn",
    { key: number, id: `turn-${number}`, class: state, tabindex: -1, "aria-label": t("Turn {number}", { number }), "aria-busy": status === "running" },
    head,
    asked ?? messageView(live.files, turn.message, filesOf(turn), messageTools),
    replyView(live, turn, options),
    omittedView(live, turn),
    problem && noticeBox(problem, { isError: Boolean(turn.error) }, remedies),
    h("div.tools", {}, replyTools),
  );
}

export const messageView = (fileStore, text, files, tools) => [
  files.length > 0 && h("div.files", {}, files.map((file) => fileStore.view(file))),
  (text !== "" || files.length > 0) && h("div.asked", {}, h("div.tools", {}, tools), text !== "" && h("div.message", { dir: "auto" }, text)),
];

/** What the model did not get whole. A file is named if its turn is loaded. */
function omittedView(live, { omitted }) {
  if (!omitted?.turns && !omitted?.files.length) return null;
  const attached = live.list.items.flatMap(filesOf);
  const names = omitted.files.map((id) => attached.find((file) => file.file_id === id)?.name ?? t("an earlier file"));
  const sentences = [
    omitted.turns > 0 && t("Earlier turns that the assistant did not see in full: {count}.", { count: omitted.turns }),
    names.length > 0 && t("Read only in part, or not at all: {names}.", { names: [...new Set(names)].join(", ") }),
  ];
  return h("p.hint.omitted", {}, sentences.filter(Boolean).join(" "));
}

export function rawButton({ rawTurns }, { number }) {
  const toggle = () => rawTurns.delete(number) || rawTurns.add(number);
  return iconButton("raw", t("Show as stored"), toggle, { "aria-pressed": rawTurns.has(number) });
}

export function problemOf(turn) {
  if (turn.error) return [turn.notice_code?.startsWith("request_") && turn.notice, describe(turn.error)].filter(Boolean).join(" ");
  if (turn.status === "queued") return t("Queued. It will be answered in its turn.");
  if (["outside_hours", "request_approved", "request_denied"].includes(turn.notice_code)) return turn.notice;
  if (turn.status === "waiting" || turn.handed_over || turn.notice_code === "awaiting_staff") return null;
  if (turn.withdrawn && !turn.replaces) return t("Not sent.");
  if (turn.status === "cancelled") return turn.parts.some((part) => part.state === "unanswered") ? null : t("Stopped.");
  if (turn.notice) return describeNotice(turn);
  if (turn.finish_reason === "length") return t("This reply was cut off at its length limit.");
  if (turn.finish_reason === "content_filter") return t("The model's content filter ended this reply.");
  const isEmpty = turn.status === "completed" && !turn.reply && !turn.imported && !hasCalls(turn);
  return isEmpty ? t("The model answered with nothing.") : null;
}
