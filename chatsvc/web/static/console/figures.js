// Statistics over the stored turns, and the ledger's usage and cost. Both are totals, charts and a table.

import { address, go } from "../shared/address.js";
import { h } from "../shared/dom.js";
import { count, milliseconds, money, percent } from "../shared/format.js";
import { t } from "../shared/language.js";
import { Request, started } from "../shared/loading.js";
import { button, noticeBox, progressOf, select } from "../shared/widgets.js";
import { chartsView } from "./charts.js";
import { purposeNames } from "./filters.js";

const FIRST_ROWS = 200;

const tokenSeries = () => [
  [t("cached"), "message", (it) => it.cached_tokens],
  [t("uncached prompt"), "window", (it) => it.prompt_tokens - it.cached_tokens],
  [t("reply"), "recall", (it) => it.reply_tokens],
];

// A column is a title and a function that shows it. A chart is a title, its series and how to write its values.
const REPORTS = {
  stats: () => ({
    groupings: { day: t("Day"), profile: t("Profile"), user: t("User"), model: t("Model"), profile_version: t("Version") },
    columns: [
      [t("Turns"), (it) => count(it.turns)],
      [t("Tokens"), (it) => count(it.prompt_tokens + it.reply_tokens + it.summary_tokens)],
      [t("Cached share"), (it) => percent(it.cached_tokens, it.prompt_tokens)],
      [t("Failed"), (it) => count(it.failed)],
      [t("Cut off"), (it) => count(it.cut_off)],
      [t("First token"), (it) => milliseconds(it.mean_first_token_ms)],
      [t("Up / down"), (it) => `${count(it.rated_up)} / ${count(it.rated_down)}`],
    ],
    charts: [
      [t("Turns"), [[t("whole"), "window", (it) => it.turns - it.failed - it.cut_off], [t("cut off"), "recall", (it) => it.cut_off], [t("failed"), "bad", (it) => it.failed]], count],
      [t("Tokens"), [...tokenSeries(), [t("summaries"), "summary", (it) => it.summary_tokens]], count],
      [t("First token"), [[t("mean"), "window", (it) => it.mean_first_token_ms]], milliseconds],
      [t("Rating"), [[t("up"), "message", (it) => it.rated_up], [t("down"), "bad", (it) => it.rated_down]], count],
    ],
  }),
  usage: () => ({
    groupings: { day: t("Day"), user: t("User"), profile: t("Profile"), model: t("Model"), purpose: t("Purpose") },
    columns: [
      [t("Cost"), (it) => money(it.cost)],
      [t("Prompt tokens"), (it) => count(it.prompt_tokens)],
      [t("Cached share"), (it) => percent(it.cached_tokens, it.prompt_tokens)],
      [t("Reply tokens"), (it) => count(it.reply_tokens)],
      [t("Tokens with no price"), (it) => count(it.unpriced_tokens)],
    ],
    charts: [
      [t("Cost"), [[t("in the currency of your prices"), "summary", (it) => it.cost]], money],
      [t("Tokens"), tokenSeries(), count],
    ],
  }),
};

export function figuresFor({ client }, kind, query, by = "day") {
  const request = new Request((signal) => client.json("GET", `admin/${kind}`, { query: { ...query, by }, signal }));
  return started(Object.assign(request, { kind, by, shownRows: FIRST_ROWS }));
}

export function figuresView(figures) {
  const report = REPORTS[figures.kind]();
  const choose = (by) => go({ ...address(), by });
  return [
    h("label.grouping", {}, t("Group by"), select(report.groupings, figures.by, choose, { id: "by" })),
    progressOf(figures),
    figures.value && reportView(figures, report),
  ];
}

function reportView(figures, { groupings, columns, charts }) {
  const { by, total } = figures.value;
  const nameOf = (key) => (key === null ? t("(erased users)") : by === "purpose" ? purposeNames()[key] : key || "–");
  const items = figures.value.items.map((item) => ({ ...item, key: nameOf(item.key) }));
  const rows = (by === "day" ? items.toReversed() : items).slice(0, figures.shownRows);
  const row = (item) => h("tr", {}, h("td", {}, h("bdi", {}, item.key)), columns.map(([, show]) => h("td.align-right", {}, show(item))));
  const head = h("thead", {}, h("tr", {}, h("th", {}, groupings[by]), columns.map(([name]) => h("th.align-right", {}, name))));
  return [
    total.unpriced_tokens > 0 && noticeBox(t("The cost leaves out the tokens of models that had no price.")),
    h("dl.tiles", {}, columns.map(([name, show]) => h("div", {}, h("dt", {}, name), h("dd", {}, show(total))))),
    items.length > 0 && [
      chartsView(charts, items, { isByDay: by === "day" }),
      h("div.sideways", { tabindex: 0, role: "group", "aria-label": t("Table") }, h("table.results", {}, head, h("tbody", {}, rows.map(row)))),
      h("p.hint", { role: "status" }, t("Rows shown: {shown} of {all}.", { shown: count(rows.length), all: count(items.length) })),
      rows.length < items.length && button(t("Show all"), () => (figures.shownRows = Infinity)),
    ],
  ];
}
