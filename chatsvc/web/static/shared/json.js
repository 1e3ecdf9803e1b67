// Reads and shows JSON without changing its numbers. As JavaScript numbers, 19.90 and 12345678901234567890 would change.

import { h } from "./dom.js";
import { t } from "./language.js";

const MAX_DEPTH = 6;
const MAX_COLUMNS = 8;
const MAX_READABLE_CHARS = 50_000;

/** Parses the service's answers. A whole number that is too large stays as it was written. */
export function parseAnswer(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  const isTooLarge = (value, source) => Math.abs(value) > Number.MAX_SAFE_INTEGER && /^-?\d+$/.test(source);
  return JSON.parse(text, (_, value, { source } = {}) => (typeof value === "number" && isTooLarge(value, source) ? JSON.rawJSON(source) : value));
}

/** The object or list that a reply consists of, or else null. So too in a browser that cannot keep its numbers. */
export function parseStructured(text) {
  if (!JSON.rawJSON || text.length > MAX_READABLE_CHARS || !/^\s*[{[]/.test(text)) return null;
  try {
    return JSON.parse(text, (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value));
  } catch {
    return null;
  }
}

export const indented = (value) => JSON.stringify(value, null, 2);

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON?.(value);

/** An object as names and values, and a list of like objects as a table. */
export function valueView(value, depth = 0) {
  const inner = (item) => valueView(item, depth + 1);
  if (typeof value === "string") return h("span.plain-text", { dir: "auto" }, value);
  if (depth === MAX_DEPTH || !(isRecord(value) || Array.isArray(value)) || !Object.keys(value).length) return JSON.stringify(value);
  if (isRecord(value)) return h("dl.fields", {}, Object.entries(value).map(([name, item]) => [h("dt", {}, name), h("dd", {}, inner(item))]));

  const names = value.every(isRecord) ? [...new Set(value.flatMap(Object.keys))] : [];
  if (!names.length || names.length > MAX_COLUMNS) return h("ul.items", {}, value.map((item) => h("li", {}, inner(item))));
  const row = (item) => h("tr", {}, names.map((name) => h("td", {}, Object.hasOwn(item, name) && inner(item[name]))));
  const head = h("thead", {}, h("tr", {}, names.map((name) => h("th", {}, name))));
  return h("table", { tabindex: 0, "aria-label": t("Table") }, head, h("tbody", {}, value.map(row)));
}
