// Bar charts. The table beside them has every figure, so a chart may show a part, as long as it says so.

import { h } from "../shared/dom.js";
import { count } from "../shared/format.js";
import { t } from "../shared/language.js";

const MOST_DAYS = 366;
const MOST_GROUPS = 40;
const DAY_MS = 86_400_000;

/** Each chart is a title, its series and a function that writes a value. Each series is a label, a colour and its value. */
export function chartsView(charts, items, { isByDay }) {
  const bars = isByDay ? lastDays(items) : items.slice(0, MOST_GROUPS);
  const isCut = isByDay ? bars[0].key !== items[0].key : bars.length < items.length;
  const shown = { count: count(bars.length) };
  return [
    h("div.charts", {}, charts.map((chart) => chartView(...chart, bars))),
    isCut && h("p.hint", {}, isByDay ? t("The charts show the last {count} days.", shown) : t("The charts show the first {count} rows of the table.", shown)),
  ];
}

/** A day with no turns keeps its place on the axis. */
function lastDays(items) {
  const [first, last] = [items[0], items.at(-1)].map((item) => Date.parse(item.key));
  const byDay = new Map(items.map((item) => [item.key, item]));
  const length = Math.min(MOST_DAYS, (last - first) / DAY_MS + 1);
  const keys = Array.from({ length }, (_, index) => new Date(last - (length - 1 - index) * DAY_MS).toISOString().slice(0, 10));
  return keys.map((key) => byDay.get(key) ?? { key });
}

function chartView(title, series, write, items) {
  const stacks = items.map((item) => series.map(([, , value]) => Math.max(0, value(item) || 0)));
  const most = Math.max(...stacks.map((stack) => stack.reduce((sum, value) => sum + value)));
  const slot = 100 / items.length;
  const width = Math.min(0.75 * slot, 12);
  const bars = stacks.map((stack, index) => {
    let y = 100;
    return stack.map((value, layer) => {
      if (!value) return null;
      const [[label, colour], height] = [series[layer], (100 * value) / most];
      const place = { x: (index + 0.5) * slot - width / 2, y: (y -= height), width, height };
      return h(`rect.part-${colour}`, place, h("title", {}, `${items[index].key}: ${write(value)} ${label}`));
    });
  });
  return h(
    "figure.chart",
    {},
    h("figcaption", {}, h("b", {}, title), series.map(([label, colour]) => h("span", {}, h(`i.part-${colour}`), label))),
    h("small", {}, write(most)),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title }, bars),
    h("div.axis", {}, h("small", {}, items[0].key), items.length > 1 && h("small", {}, items.at(-1).key)),
  );
}
