// One turn, as both pages show it.

import { h } from "./dom.js";
import { showReply } from "./markdown.js";

/** The reply is shown as Markdown if the turn has been through `renderReplies`. */
export function turnElement(turn, { head, messageTools, replyTools, retry } = {}) {
  const problem = problemOf(turn);
  return h(
    `article.turn.${turn.status}${turn.superseded_by ? ".superseded" : ""}`,
    { "data-number": turn.number, "aria-label": `Turn ${turn.number}`, "aria-busy": turn.status === "running" },
    head,
    turn.message !== "" && h("div.asked", {}, h("div.tools", {}, messageTools), h("div.message", { dir: "auto" }, turn.message)),
    showReply(h("div.reply", { dir: "auto" }), turn),
    problem &&
      h(`div.notice.${turn.error ? "bad" : "plain"}`, {}, h("span", {}, problem), retry && h("button", { onclick: retry }, "Retry")),
    h("div.tools", {}, replyTools),
  );
}

function problemOf(turn) {
  if (turn.error) return turn.error.message;
  if (turn.notice) return turn.notice;
  if (turn.status === "cancelled") return "Stopped.";
  if (turn.finish_reason === "length") return "This reply was cut off at its length limit.";
  if (turn.finish_reason === "content_filter") return "The model's content filter ended this reply.";
  return turn.status === "completed" && !turn.reply && !turn.imported ? "The model answered with nothing." : null;
}
