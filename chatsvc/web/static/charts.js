// The console's statistics.

import { count, h, svg } from "./dom.js";

const MOST_BARS = 60;
const DAY_MS = 86_400_000;
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);
const milliseconds = (time) => (time === null ? "–" : `${count(time)} ms`);

const COLUMNS = {
  Turns: (it) => count(it.turns),
  Tokens: (it) => count(it.prompt_tokens + it.reply_tokens + it.summary_tokens),
  "Cached share": (it) => percent(it.cached_share),
  Failed: (it) => count(it.failed),
  "Cut off": (it) => count(it.cut_off),
  "First token": (it) => milliseconds(it.mean_first_token_ms),
  "Up / down": (it) => `${count(it.rated_up)} / ${count(it.rated_down)}`,
};

// Each series is a label, a colour and its value.
const CHARTS = {
  Turns: [
    ["whole", "window", (it) => it.turns - it.failed - it.cut_off],
    ["cut off", "recall", (it) => it.cut_off],
    ["failed", "bad", (it) => it.failed],
  ],
  Tokens: [
    ["cached", "message", (it) => it.cached_tokens],
    ["uncached prompt", "window", (it) => it.prompt_tokens - it.cached_tokens],
    ["reply", "recall", (it) => it.reply_tokens],
    ["summaries", "summary", (it) => it.summary_tokens],
  ],
  "Mean time to first token": [["ms", "window", (it) => it.mean_first_token_ms]],
  Ratings: [
    ["up", "message", (it) => it.rated_up],
    ["down", "bad", (it) => it.rated_down],
  ],
};

export function statsView({ by, total, items }) {
  const columns = Object.entries(COLUMNS);
  const bars = by === "day" ? lastDays(items) : items.slice(0, MOST_BARS);
  const row = (item) => h("tr", {}, h("td", {}, item.key), columns.map(([, show]) => h("td.align-right", {}, show(item))));
  return [
    h("dl.tiles", {}, columns.map(([name, show]) => h("div", {}, h("dt", {}, name), h("dd", {}, show(total))))),
    items.length > 0 && h("div.charts", {}, Object.entries(CHARTS).map(([title, series]) => chart(title, series, bars))),
    h(
      "table.results",
      {},
      h("thead", {}, h("tr", {}, h("th", {}, by), columns.map(([name]) => h("th.align-right", {}, name)))),
      h("tbody", {}, items.slice(by === "day" ? -1000 : 0).slice(0, 1000).map(row)),
    ),
  ];
}

/** A day with no turns keeps its place on the axis. */
function lastDays(items) {
  if (!items.length) return [];
  const [first, last] = [items[0], items.at(-1)].map((item) => Date.parse(item.key));
  const length = Math.min(MOST_BARS, (last - first) / DAY_MS + 1);
  return Array.from({ length }, (_, index) => {
    const key = new Date(last - (length - 1 - index) * DAY_MS).toISOString().slice(0, 10);
    return items.find((item) => item.key === key) ?? { key };
  });
}

function chart(title, series, items) {
  const stacks = items.map((item) => series.map(([, , value]) => Math.max(0, value(item) || 0)));
  const most = Math.max(1, ...stacks.map((stack) => stack.reduce((sum, value) => sum + value)));
  const slot = 100 / items.length;
  const width = Math.min(0.75 * slot, 12);
  const bars = stacks.flatMap((stack, index) => {
    let y = 100;
    return stack.map((value, layer) => {
      const height = (100 * value) / most;
      const place = { x: (index + 0.5) * slot - width / 2, y: (y -= height), width, height, class: `part-${series[layer][1]}` };
      return svg("rect", place, svg("title", {}, `${items[index].key}: ${count(value)} ${series[layer][0]}`));
    });
  });
  return h(
    "figure.chart",
    {},
    h("figcaption", {}, h("b", {}, title), series.map(([label, colour]) => h("span", {}, h(`i.part-${colour}`), label))),
    h("small", {}, count(most)),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title }, bars),
    h("div.axis", {}, h("small", {}, items[0].key), items.length > 1 && h("small", {}, items.at(-1).key)),
  );
}
